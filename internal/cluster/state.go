package cluster

import (
	"cmp"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/guest"
	"agentenv/internal/sandbox"
)

// State is the content of etcd, arranged for lookups. The lock of its View guards it, and its methods need that lock.
type State struct {
	// Self is the ID of this node.
	Self      string
	Format    Format
	Nodes     map[string]*Node
	Sandboxes map[string]*Entry
	// Index has a lock of its own.
	Index       sandbox.Index
	Uploads     map[string]Upload
	Builders    map[string]Builder
	SweepBlocks map[string]string
}

// NewState returns the state of an empty cluster.
func NewState(self string) *State {
	s := &State{
		Self: self, Nodes: map[string]*Node{}, Sandboxes: map[string]*Entry{},
		Uploads: map[string]Upload{}, Builders: map[string]Builder{}, SweepBlocks: map[string]string{},
	}
	s.Node(self)
	return s
}

// Node adds the node if need be, since what refers to a node can arrive before it.
func (s *State) Node(id string) *Node {
	if s.Nodes[id] == nil {
		s.Nodes[id] = &Node{ID: id, seed: Hash(id), LostAt: time.Now(), ByTeam: map[string]admission.Load{}, Uses: map[string]int{}, Held: map[string]bool{}}
	}
	return s.Nodes[id]
}

// SetPresence records that a node is alive, or with nil that it is lost.
func (s *State) SetPresence(id string, p *Presence) { s.Node(id).setPresence(p) }

// SetSandbox replaces an entry, or with nil removes it. It keeps only what lists and routing need, since every node has every entry.
func (s *State) SetSandbox(id string, e *Entry) {
	if old := s.Sandboxes[id]; old != nil {
		s.Node(old.Node).removeSandbox(&old.Sandbox)
	}
	if e == nil {
		delete(s.Sandboxes, id)
		s.Index.Remove(id)
		return
	}
	e.Sandbox.Env, e.Sandbox.History, e.Sandbox.Root = nil, nil, guest.Root{}
	s.Sandboxes[id] = e
	s.Index.Put(&e.Sandbox)
	s.Node(e.Node).addSandbox(&e.Sandbox)
}

// Uploaded reports whether a snapshot is whole in the bucket.
func (s *State) Uploaded(snapshot string) bool {
	_, found := s.Uploads[snapshot]
	return found
}

// FullyUploaded reports whether the bucket has a sandbox's snapshot, and any that it keeps to fall back on.
func (s *State) FullyUploaded(box *sandbox.Sandbox) bool {
	return s.Uploaded(box.Snapshot) && (box.Fallback.Snapshot == "" || s.Uploaded(box.Fallback.Snapshot))
}

// Owns reports whether a record of this node's is still the one that the cluster goes by.
func (s *State) Owns(box sandbox.Sandbox) bool {
	e := s.Sandboxes[box.ID]
	return e != nil && e.Node == s.Self && e.Sandbox.Epoch == box.Epoch
}

// Movable reports whether another node may take a sandbox. A live owner loses only what it has wholly uploaded.
// It finds out when it next writes the entry, which it does before any VM of the sandbox serves.
func (s *State) Movable(e *Entry) bool {
	box := &e.Sandbox
	return !s.Nodes[e.Node].Alive() || box.State != sandbox.Running && (box.Snapshot == "" || s.FullyUploaded(box))
}

// TeamLoad returns what a team runs on the live nodes other than except.
func (s *State) TeamLoad(team, except string) (load admission.Load) {
	for _, n := range s.Nodes {
		if n.Alive() && n.ID != except {
			load = load.Plus(n.ByTeam[team])
		}
	}
	return load
}

// Pick returns the eligible node that a name falls to, which is the same on all nodes, or nil.
func (s *State) Pick(name string, eligible func(*Node) bool) (best *Node) {
	hash := Hash(name)
	for _, n := range s.Nodes {
		if eligible(n) && (best == nil || n.Score(hash) < best.Score(hash)) {
			best = n
		}
	}
	return best
}

// Peer returns the address at which a node takes calls.
func (s *State) Peer(n *Node) Peer {
	return Peer{ID: n.ID, Name: n.Name, Address: n.Address, Self: n.ID == s.Self, life: n.life}
}

func (s *State) nameOf(id string) string { return cmp.Or(s.Nodes[id].Name, id) }

// Report returns a sandbox as users see it. A node's loss is derived here and never written,
// so all is as it was if the node comes back before anyone has acted on it.
func (s *State) Report(e *Entry) sandbox.Sandbox {
	box := e.Sandbox
	if !s.Nodes[e.Node].Alive() {
		box = s.WithoutOwner(e)
	}
	box.Node = s.nameOf(e.Node)
	return box
}

// WithoutOwner returns what is left of a sandbox if only the bucket can be used.
func (s *State) WithoutOwner(e *Entry) sandbox.Sandbox {
	box := e.Sandbox
	earlierUploaded := e.Earlier != nil && s.Uploaded(e.Earlier.Snapshot)
	if !s.Uploaded(box.Fallback.Snapshot) {
		box.Fallback = sandbox.Origin{}
		if box.Saved.Unresponsive && earlierUploaded && !e.Earlier.Unresponsive {
			box.Fallback = *e.Earlier
		}
	}
	if box.State == sandbox.Paused && s.Uploaded(box.Snapshot) {
		return box
	}
	if !s.Uploaded(box.Snapshot) {
		last := box.Fallback
		if last.Snapshot == "" && earlierUploaded {
			last = *e.Earlier
		}
		box.Snapshot, box.Saved, box.Shape = last.Snapshot, last.Saved, *cmp.Or(last.Shape, &e.Sandbox.Shape)
		box.Fallback = sandbox.Origin{}
	}
	if box.State == sandbox.Lost {
		return box
	}
	box.Reason = "its node " + s.nameOf(e.Node) + " was lost"
	if box.State == sandbox.Paused {
		box.Reason += " before its pause had been uploaded"
	}
	box.State = sandbox.Lost
	box.EndAt = s.Nodes[e.Node].LostAt.UTC()
	return box
}
