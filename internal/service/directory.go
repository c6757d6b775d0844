package service

import (
	"iter"

	"agentenv/internal/admission"
	"agentenv/internal/cluster/archive"
	"agentenv/internal/sandbox"
)

// Directory answers for the sandboxes of this host, or of its whole cluster.
type Directory interface {
	// Get is like sandbox.Registry.Get.
	Get(id string) (sandbox.Sandbox, error)
	Select(sandbox.Query) iter.Seq[*sandbox.Sandbox]
	CountExisting(team, templateID string) int
	// Load returns what a team runs.
	Load(team string) admission.Load
	// Uploaded reports whether a sandbox's last pause or snapshot is whole in the bucket. It is nil without a bucket.
	Uploaded(sandbox.Sandbox) *bool
}

// HostDirectory is the Directory of a host that is not in a cluster.
type HostDirectory struct {
	*sandbox.Index
	Manager *sandbox.Manager
	// Archive is nil without a bucket.
	Archive *archive.Archive
}

// Get implements Directory.
func (d HostDirectory) Get(id string) (sandbox.Sandbox, error) { return d.Manager.Registry.Get(id) }

// Load implements Directory.
func (d HostDirectory) Load(team string) admission.Load { return d.Manager.Admission.Load(team) }

// Uploaded implements Directory.
func (d HostDirectory) Uploaded(s sandbox.Sandbox) *bool {
	if d.Archive == nil {
		return nil
	}
	return new(d.Archive.Has(s.Snapshot))
}
