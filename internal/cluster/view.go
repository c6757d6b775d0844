package cluster

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"sync"

	"agentenv/internal/admission"
	"agentenv/internal/cluster/mirror"
	"agentenv/internal/pace"
)

// View is one node's copy of the cluster's state. Every node has all of it, and so can answer for any other.
type View struct {
	*mirror.Mirror
	State *State
	// Dirty has the sandboxes whose entries may differ from this node's records.
	Dirty *Set
}

// NewView has a mirror keep the state of the node self up to date.
func NewView(m *mirror.Mirror, self string) *View {
	s := NewState(self)
	v := &View{Mirror: m, State: s, Dirty: &Set{ids: map[string]bool{}, added: pace.NewSignal()}}
	mirror.Follow(m, metaTable, func(name string, value *json.RawMessage) {
		if mirror.Key(metaTable, name) != FormatKey {
			return
		}
		s.Format = Format{}
		if value != nil {
			_ = json.Unmarshal(*value, &s.Format) // one that cannot be read has version 0, which is refused
		}
	})
	mirror.Follow(m, MembersTable, func(id string, value *Member) { s.Node(id).Member = *cmp.Or(value, new(Member)) })
	mirror.Follow(m, PresenceTable, s.SetPresence)
	mirror.Follow(m, DrainingTable, func(id string, value *bool) { s.Node(id).Draining = value != nil })
	mirror.Follow(m, SnapshotsTable, func(id string, value *Upload) { put(s.Uploads, id, value) })
	mirror.Follow(m, BuildersTable, func(id string, value *Builder) { put(s.Builders, id, value) })
	mirror.Follow(m, SweepBlocksTable, func(id string, value *string) { put(s.SweepBlocks, id, value) })
	mirror.Follow(m, HoldsTable, func(name string, value *bool) {
		snapshot, holder, _ := strings.Cut(name, "/")
		put(s.Node(holder).Held, snapshot, value)
	})
	mirror.Follow(m, SandboxesTable, func(id string, e *Entry) {
		// This node's own writes count too, since one that seemed to fail can arrive late.
		if old := s.Sandboxes[id]; old != nil && old.Node == self || e != nil && e.Node == self {
			v.Dirty.Add(id)
		}
		s.SetSandbox(id, e)
	})
	return v
}

func put[T any](values map[string]T, name string, value *T) {
	if value == nil {
		delete(values, name)
		return
	}
	values[name] = *value
}

// LoadElsewhere returns what a team runs on the other nodes.
func (v *View) LoadElsewhere(team string) admission.Load {
	v.RLock()
	defer v.RUnlock()
	return v.State.TeamLoad(team, v.State.Self)
}

// Others returns the other nodes that are alive, and whether that is all of them.
func (v *View) Others() (peers []Peer, all bool) {
	v.RLock()
	defer v.RUnlock()
	all = true
	for _, n := range v.State.Nodes {
		if n.ID != v.State.Self && n.Alive() {
			peers = append(peers, v.State.Peer(n))
		} else if n.ID != v.State.Self && n.Listed() {
			all = false
		}
	}
	return peers, all
}

// Leads reports whether the cluster's housekeeping falls to this node. For a moment two may think so, which does no harm.
func (v *View) Leads() bool {
	v.RLock()
	defer v.RUnlock()
	return v.State.Pick("", (*Node).Alive) == v.State.Nodes[v.State.Self]
}

// Set is a set of IDs that one loop works off.
type Set struct {
	added pace.Signal
	mu    sync.Mutex
	ids   map[string]bool
}

// Add puts an ID in the set.
func (s *Set) Add(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ids[id] = true
	s.added.Notify()
}

// Added receives after an Add.
func (s *Set) Added() <-chan struct{} { return s.added }

// Take empties the set, and returns what it had.
func (s *Set) Take() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer clear(s.ids)
	return slices.Collect(maps.Keys(s.ids))
}
