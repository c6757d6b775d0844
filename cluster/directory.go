package cluster

import (
	"cmp"
	"slices"

	"agentenv/sandbox"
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
	if box.State == sandbox.Paused && s.uploaded(box.Snapshot) {
		return box
	} else if box.State == sandbox.Paused {
		reason += " before its pause had been uploaded"
	}
	if !s.uploaded(box.Snapshot) {
		if box.Snapshot, box.Saved = "", (sandbox.Saved{}); e.Earlier != nil && s.uploaded(e.Earlier.Snapshot) {
			box.Snapshot, box.Saved, box.Shape = e.Earlier.Snapshot, e.Earlier.Saved, *e.Earlier.Shape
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

func (c *Cluster) each(visit func(*sandbox.Sandbox)) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	var s sandbox.Sandbox
	for _, e := range c.state.sandboxes {
		s = c.state.view(e)
		visit(&s)
	}
}

// List returns the running and paused sandboxes that match, in no order.
func (c *Cluster) List(match func(*sandbox.Sandbox) bool) (list []sandbox.Sandbox) {
	c.each(func(s *sandbox.Sandbox) {
		if s.State != sandbox.Lost && match(s) {
			list = append(list, *s)
		}
	})
	return list
}

// Page returns up to limit sandboxes that match, in a direction of 1 or -1 from after or else from that end.
func (c *Cluster) Page(match func(*sandbox.Sandbox) bool, after *sandbox.Place, direction, limit int) (page []sandbox.Sandbox) {
	c.each(func(s *sandbox.Sandbox) {
		place := s.Place()
		if after != nil && direction*place.Compare(*after) <= 0 || len(page) == limit && direction*place.Compare(page[limit-1].Place()) > 0 || !match(s) {
			return
		}
		at, _ := slices.BinarySearchFunc(page, place, func(other sandbox.Sandbox, p sandbox.Place) int { return direction * other.Place().Compare(p) })
		page = slices.Insert(page[:min(len(page), limit-1)], at, *s)
	})
	return page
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
