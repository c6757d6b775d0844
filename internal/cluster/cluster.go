// Package cluster has what the nodes of a cluster share: the keys in etcd, each node's view of them,
// and the calls between nodes. The packages below it act on that view.
package cluster

import (
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/bucket"
	"agentenv/internal/sandbox"
)

// FormatVersion covers the keys in etcd, their values, and the calls between nodes.
const FormatVersion = 1

// The tables in etcd. A key is the prefix, a table, a slash and a name.
const (
	metaTable      = "meta"
	MembersTable   = "nodes"
	PresenceTable  = "alive" // on each node's lease
	DrainingTable  = "draining"
	SandboxesTable = "sandboxes"
	SnapshotsTable = "snapshots"
	HoldsTable     = "holds" // SNAPSHOT/NODE
	// SweepBlocksTable has the uploads that sweeps of the bucket must wait for.
	SweepBlocksTable = "insisting"
	BuildersTable    = "builders"
	// LoadsTable has no values. A start under a team's quota rewrites its key, so that two cannot both take the last place.
	LoadsTable = "loads"
)

// The single keys in etcd.
const (
	FormatKey = metaTable + "/format"
	// SweptKey is written as a sweep begins, and SweepingKey exists until it ends.
	SweptKey    = metaTable + "/swept"
	SweepingKey = metaTable + "/sweeping"
)

// Format is the value that founds a cluster. Its ID is also the owner of the bucket.
type Format struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
}

// Member is a node's lasting entry.
type Member struct {
	Name    string        `json:"name"`
	Address string        `json:"address"`
	Lease   time.Duration `json:"lease"`
	// Witnesses are the nodes that it asks about its lease when it cannot reach etcd.
	Witnesses []Witness `json:"jury,omitempty"`
	// Removed says that an operator has given it up for good.
	Removed bool `json:"removed,omitempty"`
}

// Witness is a node that is asked about another's lease.
type Witness struct {
	ID      string `json:"id"`
	Address string `json:"address"`
}

// Presence is a node's entry on its lease.
type Presence struct {
	Session int64 `json:"session"`
	// VMM is empty until the node can start sandboxes.
	VMM string `json:"vmm,omitempty"`
	admission.Room
}

// Entry is a sandbox in etcd. Only its owner writes it, or a node that becomes its owner with a higher epoch.
type Entry struct {
	// Node is empty for a sandbox that waits for any node.
	Node    string          `json:"node"`
	Sandbox sandbox.Sandbox `json:"sandbox"`
	// Earlier is what it can go back to if its node is lost before its snapshot is uploaded.
	Earlier *sandbox.Origin `json:"earlier,omitempty"`
	// Sum is a hash of the owner's record.
	Sum uint64 `json:"sum"`
}

// Upload is a snapshot that is whole in the bucket.
type Upload struct {
	Document bucket.File `json:"document"`
	// VMM is what can run its memory, or empty if it has none.
	VMM string `json:"vmm,omitempty"`
}

// Builder is the node that has a template's builds, with their uploads, logs and cached steps.
type Builder struct {
	Node string    `json:"node"`
	At   time.Time `json:"at"`
}

// BuilderLife is how long a template stays with its Builder after its last build.
const BuilderLife = 14 * 24 * time.Hour
