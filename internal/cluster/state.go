package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"strings"
	"sync"
	"time"

	"agentenv/internal/cluster/archive"
	"agentenv/internal/guest"
	"agentenv/internal/sandbox"
)

// format is the value that founds a cluster. Its ID is also the owner of the bucket.
type format struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
}

// member is a node's lasting entry.
type member struct {
	Name    string        `json:"name"`
	Address string        `json:"address"`
	Lease   time.Duration `json:"lease"`
	Jury    []Juror       `json:"jury,omitempty"`
	// Removed is an operator's word that it will not come back.
	Removed bool `json:"removed,omitempty"`
}

// presence is a node's entry on its lease.
type presence struct {
	Session int64 `json:"session"`
	// VMM is empty until the node can start sandboxes.
	VMM string `json:"vmm,omitempty"`
	sandbox.Room
}

// entry is a sandbox in etcd. Only its owner writes it, or a node that becomes its owner with a higher epoch.
type entry struct {
	// Node is empty for a sandbox that waits for any node.
	Node    string          `json:"node"`
	Sandbox sandbox.Sandbox `json:"sandbox"`
	// Earlier is what it can go back to if its node is lost before its snapshot is uploaded.
	Earlier *sandbox.Origin `json:"earlier,omitempty"`
	// Sum identifies the owner's record.
	Sum uint64 `json:"sum"`
}

// builder is the node that has a template's builds, with their uploads, logs and cached steps.
type builder struct {
	Node string    `json:"node"`
	At   time.Time `json:"at"`
}

type node struct {
	id   string
	seed uint64
	member
	presence *presence // nil while it is lost
	lostAt   time.Time
	draining bool
	// life ends when it is lost.
	life context.Context
	end  context.CancelFunc

	running sandbox.Load
	byTeam  map[string]sandbox.Load
	paused  int
	// uses counts its sandboxes by the name of their template or image.
	uses map[string]int
	held map[string]bool
	// These two are this node's own knowledge of it, and are guarded by state.placing.
	starting    sandbox.Load
	unreachedAt time.Time
}

// state is what the mirror has, guarded by its lock.
type state struct {
	format    format
	nodes     map[string]*node
	sandboxes map[string]*entry
	index     sandbox.Index
	snapshots map[string]archive.Entry
	builders  map[string]builder
	insisting map[string]string
	placing   sync.Mutex
}

func newState() state {
	return state{nodes: map[string]*node{}, sandboxes: map[string]*entry{}, snapshots: map[string]archive.Entry{}, builders: map[string]builder{}, insisting: map[string]string{}}
}

// node makes one if need be, since what refers to a node can arrive before it.
func (s *state) node(id string) *node {
	if s.nodes[id] == nil {
		s.nodes[id] = &node{id: id, seed: hashOf(id), lostAt: time.Now(), byTeam: map[string]sandbox.Load{}, uses: map[string]int{}, held: map[string]bool{}}
	}
	return s.nodes[id]
}

func (n *node) alive() bool { return n != nil && n.presence != nil }

// listed leaves out the placeholder for sandboxes without an owner.
func (n *node) listed() bool { return n != nil && n.Address != "" && !n.Removed }

func (s *state) uploaded(snapshot string) bool {
	_, found := s.snapshots[snapshot]
	return found
}

// whole reports whether the bucket has the sandbox's snapshot, and any that it keeps to fall back on.
func (s *state) whole(box *sandbox.Sandbox) bool {
	return s.uploaded(box.Snapshot) && (box.Fallback.Snapshot == "" || s.uploaded(box.Fallback.Snapshot))
}

func (s *state) setPresence(id string, p *presence) {
	n := s.node(id)
	if n.alive() && p == nil {
		n.end()
		n.lostAt = time.Now()
	} else if !n.alive() && p != nil {
		n.life, n.end = context.WithCancel(context.Background())
	}
	n.presence = p
}

// setSandbox keeps only what lists and routing need, since a node has this of every sandbox.
func (s *state) setSandbox(id string, e *entry) {
	s.count(s.sandboxes[id], -1)
	if delete(s.sandboxes, id); e != nil {
		e.Sandbox.Env, e.Sandbox.History, e.Sandbox.Root = nil, nil, guest.Root{}
		s.sandboxes[id] = e
		s.index.Put(&e.Sandbox)
	} else {
		s.index.Remove(id)
	}
	s.count(e, 1)
}

func (s *state) count(e *entry, sign int) {
	if e == nil {
		return
	}
	n, box := s.node(e.Node), &e.Sandbox
	if n.uses[box.Alias] += sign; n.uses[box.Alias] == 0 {
		delete(n.uses, box.Alias)
	}
	switch box.State {
	case sandbox.Running:
		n.running, n.byTeam[box.Team] = n.running.Plus(sign, box.Load()), n.byTeam[box.Team].Plus(sign, box.Load())
	case sandbox.Paused:
		n.paused += sign
	}
}

func set[T any](values map[string]T, name string, value *T) {
	if delete(values, name); value != nil {
		values[name] = *value
	}
}

func (c *Cluster) followAll() {
	c.state = newState()
	m, s := &c.mirror, &c.state
	s.node(c.id)
	follow(m, metaTable, func(name string, value *json.RawMessage) {
		if key(metaTable, name) == formatKey {
			if s.format = (format{}); value != nil {
				_ = json.Unmarshal(*value, &s.format) // its version then tells
			}
		}
	})
	follow(m, membersTable, func(id string, value *member) { s.node(id).member = *cmp.Or(value, new(member)) })
	follow(m, presenceTable, s.setPresence)
	follow(m, drainingTable, func(id string, value *bool) { s.node(id).draining = value != nil })
	follow(m, snapshotsTable, func(id string, value *archive.Entry) { set(s.snapshots, id, value) })
	follow(m, buildersTable, func(id string, value *builder) { set(s.builders, id, value) })
	follow(m, insistingTable, func(id string, value *string) { set(s.insisting, id, value) })
	follow(m, holdsTable, func(name string, value *bool) {
		snapshot, holder, _ := strings.Cut(name, "/")
		set(s.node(holder).held, snapshot, value)
	})
	follow(m, sandboxesTable, func(id string, e *entry) {
		// Also after our own writes, since one that seemed to fail can arrive late.
		if old := s.sandboxes[id]; old != nil && old.Node == c.id || e != nil && e.Node == c.id {
			c.pending.add(id)
		}
		s.setSandbox(id, e)
	})
}
