package ownership

import (
	"iter"
	"slices"

	"agentenv/internal/admission"
	"agentenv/internal/cluster"
	"agentenv/internal/sandbox"
)

// Directory answers for the sandboxes of all nodes together. Those of other nodes lack their variables and logs.
type Directory struct {
	View      *cluster.View
	Manager   *sandbox.Manager
	Publisher *Publisher
	// Name is this node's.
	Name string
}

// Get returns a sandbox, or why it is missing.
func (d Directory) Get(id string) (sandbox.Sandbox, error) {
	s := d.latest(id)
	return s, s.Missing()
}

// latest prefers this node's own records and kills, which are ahead of etcd during an outage.
func (d Directory) latest(id string) sandbox.Sandbox {
	s, here := d.Manager.Registry.Record(id)
	if !here && d.Publisher.kills.has(id) {
		return sandbox.Sandbox{ID: id}
	}
	d.View.RLock()
	defer d.View.RUnlock()
	if here && (!d.View.LoadedLocked() || d.View.State.Owns(s)) {
		s.Node = d.Name
		return s
	}
	return d.reportLocked(id)
}

func (d Directory) reportLocked(id string) sandbox.Sandbox {
	if e := d.View.State.Sandboxes[id]; e != nil {
		return d.View.State.Report(e)
	}
	return sandbox.Sandbox{ID: id}
}

// Uploaded reports whether a sandbox's last pause or snapshot would outlast its node.
func (d Directory) Uploaded(s sandbox.Sandbox) *bool {
	d.View.RLock()
	defer d.View.RUnlock()
	return new(d.View.State.Uploaded(s.Snapshot) && d.reportLocked(s.ID).Snapshot == s.Snapshot)
}

// hasOrphans reports whether any sandbox is without a live node, and so may be reported in another state than it is indexed by.
func (d Directory) hasOrphans() bool {
	d.View.RLock()
	defer d.View.RUnlock()
	for _, n := range d.View.State.Nodes {
		if !n.Alive() && n.Running.Sandboxes+n.Paused > 0 {
			return true
		}
	}
	return false
}

// Select yields the sandboxes that a query matches, in its order.
func (d Directory) Select(q sandbox.Query) iter.Seq[*sandbox.Sandbox] {
	return func(yield func(*sandbox.Sandbox) bool) {
		stored := q
		// While etcd is away, the index has this node's sandboxes under the states that they last published.
		if d.View.CheckUp() != nil || slices.Contains(q.States, sandbox.Lost) && d.hasOrphans() {
			stored.States = nil
		}
		for indexed := range d.View.State.Index.Select(stored) {
			s := d.latest(indexed.ID)
			s.StartedAt = indexed.StartedAt // one that has just been resumed keeps its place in this list
			if !s.Gone() && q.Matches(&s) && !yield(&s) {
				return
			}
		}
	}
}

// CountExisting returns how many running and paused sandboxes a team has of a template.
func (d Directory) CountExisting(team, templateID string) (n int) {
	if !d.hasOrphans() {
		return d.View.State.Index.CountExisting(team, templateID)
	}
	for range d.Select(sandbox.Query{States: sandbox.Existing, Team: team, TemplateID: templateID}) {
		n++
	}
	return n
}

// Load returns what a team runs.
func (d Directory) Load(team string) admission.Load {
	return d.View.LoadElsewhere(team).Plus(d.Manager.Admission.Load(team))
}
