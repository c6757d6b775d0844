package cluster

import (
	"cmp"
	"iter"
	"slices"

	"agentenv/internal/sandbox"
)

// The methods here mean what sandbox.Manager's do, for all nodes together. The sandboxes lack their variables and logs.

func (s *state) nameOf(id string) string { return cmp.Or(s.nodes[id].Name, id) }

// view is a sandbox as it is reported. A node's loss writes nothing, so all is as it was if the node comes back before anyone has acted on it.
func (s *state) view(e *entry) sandbox.Sandbox {
	box, name := e.Sandbox, s.nameOf(e.Node)
	if !s.nodes[e.Node].alive() {
		box = s.orphaned(e, name)
	}
	box.Node = name
	return box
}

// orphaned is what is left of a sandbox without its node.
func (s *state) orphaned(e *entry, node string) sandbox.Sandbox {
	box, reason := e.Sandbox, "its node "+node+" was lost"
	if !s.uploaded(box.Fallback.Snapshot) {
		if box.Fallback = (sandbox.Origin{}); box.Saved.Silent && e.Earlier != nil && !e.Earlier.Silent && s.uploaded(e.Earlier.Snapshot) {
			box.Fallback = *e.Earlier
		}
	}
	if box.State == sandbox.Paused && s.uploaded(box.Snapshot) {
		return box
	} else if box.State == sandbox.Paused {
		reason += " before its pause had been uploaded"
	}
	if !s.uploaded(box.Snapshot) {
		if box.Snapshot, box.Saved = "", (sandbox.Saved{}); e.Earlier != nil && s.uploaded(e.Earlier.Snapshot) {
			box.Snapshot, box.Saved, box.Shape = e.Earlier.Snapshot, e.Earlier.Saved, *e.Earlier.Shape
		}
		if f := box.Fallback; f.Snapshot != "" {
			box.Snapshot, box.Saved, box.Shape, box.Fallback = f.Snapshot, f.Saved, *cmp.Or(f.Shape, &e.Sandbox.Shape), sandbox.Origin{}
		}
	}
	if box.State != sandbox.Lost {
		box.State, box.Reason, box.EndAt = sandbox.Lost, reason, s.nodes[e.Node].lostAt.UTC()
	}
	return box
}

// Get prefers this node's own record, which is ahead of etcd during an outage.
func (c *Cluster) Get(id string) (sandbox.Sandbox, error) {
	s, here := c.Sandboxes.Record(id)
	c.mu.RLock()
	defer c.mu.RUnlock()
	if e := c.state.sandboxes[id]; here && (c.revision == 0 || c.ownsLocked(s)) {
		s.Node = c.Name
	} else if s = (sandbox.Sandbox{ID: id}); e != nil {
		s = c.state.view(e)
	}
	return s, s.Missing()
}

// Uploaded reports whether a sandbox's last pause or snapshot would outlast its node.
func (c *Cluster) Uploaded(s sandbox.Sandbox) bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	e := c.state.sandboxes[s.ID]
	return e != nil && c.state.uploaded(s.Snapshot) && c.state.view(e).Snapshot == s.Snapshot
}

// TeamOf returns whose a sandbox is, even a lost one.
func (c *Cluster) TeamOf(id string) string {
	s, _ := c.Get(id)
	return s.Team
}

// hasOrphans reports whether any sandbox is without a live node, and so may be reported in another state than it is indexed by.
func (c *Cluster) hasOrphans() bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, n := range c.state.nodes {
		if !n.alive() && n.running.Sandboxes+n.paused > 0 {
			return true
		}
	}
	return false
}

// viewOf returns a sandbox as it is reported now, which is gone if it has just been killed.
func (c *Cluster) viewOf(id string) (s sandbox.Sandbox) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if e := c.state.sandboxes[id]; e != nil {
		s = c.state.view(e)
	}
	return s
}

// Select yields the sandboxes that a query matches, in its order.
func (c *Cluster) Select(q sandbox.Query) iter.Seq[*sandbox.Sandbox] {
	return func(yield func(*sandbox.Sandbox) bool) {
		stored := q
		if slices.Contains(q.States, sandbox.Lost) && c.hasOrphans() {
			stored.States = nil
		}
		for indexed := range c.state.index.Select(stored) {
			s := c.viewOf(indexed.ID)
			s.StartedAt = indexed.StartedAt // one that has just been resumed keeps its place in this list
			if !s.Gone() && q.Matches(&s) && !yield(&s) {
				return
			}
		}
	}
}

// CountOf returns how many running and paused sandboxes a team has of a template.
func (c *Cluster) CountOf(team, templateID string) (n int) {
	if !c.hasOrphans() {
		return c.state.index.Count(sandbox.Running, team, templateID) + c.state.index.Count(sandbox.Paused, team, templateID)
	}
	for range c.Select(sandbox.Query{States: sandbox.Existing, Team: team, TemplateID: templateID}) {
		n++
	}
	return n
}

func (c *Cluster) loadLocked(team, except string) (load sandbox.Load) {
	for _, n := range c.state.nodes {
		if n.alive() && n.id != except {
			load = load.Plus(1, n.byTeam[team])
		}
	}
	return load
}

// Load returns what a team runs.
func (c *Cluster) Load(team string) sandbox.Load {
	return c.LoadElsewhere(team).Plus(1, c.Sandboxes.Load(team))
}

// LoadElsewhere is that of sandbox.Peers.
func (c *Cluster) LoadElsewhere(team string) sandbox.Load {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.loadLocked(team, c.id)
}
