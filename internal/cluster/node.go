package cluster

import (
	"context"
	"hash/fnv"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/sandbox"
)

// Node is what a View knows of one node. Its methods accept nil, which is a node that is unknown.
type Node struct {
	ID string
	Member
	Presence *Presence // nil while it is lost
	LostAt   time.Time
	Draining bool

	Running admission.Load
	ByTeam  map[string]admission.Load
	Paused  int
	// Uses counts its sandboxes by the name of their template or image.
	Uses map[string]int
	// Held has the snapshots in the bucket that it depends on.
	Held map[string]bool

	seed uint64
	// life ends when the node is lost.
	life context.Context
	end  context.CancelFunc
}

// Alive reports whether the node has its lease.
func (n *Node) Alive() bool { return n != nil && n.Presence != nil }

// Open reports whether the node takes new sandboxes.
func (n *Node) Open() bool { return n.Alive() && n.Presence.VMM != "" && !n.Draining }

// Listed is false for a node that has been removed, and for the placeholder that has the sandboxes without an owner.
func (n *Node) Listed() bool { return n != nil && n.Address != "" && !n.Removed }

// Hash turns a name into the input of Score.
func Hash(name string) uint64 {
	h := fnv.New64a()
	_, _ = h.Write([]byte(name))
	return h.Sum64()
}

// Score is for rendezvous hashing: a name goes to the node with the lowest, so a change of nodes moves few names.
func (n *Node) Score(name uint64) uint64 {
	x := (name ^ n.seed) * 0x9e3779b97f4a7c15
	x = (x ^ x>>32) * 0xd6e8feb86659fd93
	return x ^ x>>32
}

func (n *Node) setPresence(p *Presence) {
	switch {
	case n.Alive() && p == nil:
		n.end()
		n.LostAt = time.Now()
	case !n.Alive() && p != nil:
		n.life, n.end = context.WithCancel(context.Background())
	}
	n.Presence = p
}

func (n *Node) addSandbox(s *sandbox.Sandbox) {
	n.Uses[s.Alias]++
	switch s.State {
	case sandbox.Running:
		n.Running = n.Running.Plus(s.Load())
		n.ByTeam[s.Team] = n.ByTeam[s.Team].Plus(s.Load())
	case sandbox.Paused:
		n.Paused++
	}
}

func (n *Node) removeSandbox(s *sandbox.Sandbox) {
	n.Uses[s.Alias]--
	if n.Uses[s.Alias] == 0 {
		delete(n.Uses, s.Alias)
	}
	switch s.State {
	case sandbox.Running:
		n.Running = n.Running.Minus(s.Load())
		n.ByTeam[s.Team] = n.ByTeam[s.Team].Minus(s.Load())
	case sandbox.Paused:
		n.Paused--
	}
}
