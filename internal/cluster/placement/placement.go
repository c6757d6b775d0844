// Package placement chooses the node for a new sandbox, for a request about an existing one, and for a template's builds.
package placement

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"agentenv/internal/admission"
	"agentenv/internal/cluster"
	"agentenv/internal/localrpc"
	"agentenv/internal/sandbox"
	"agentenv/vmunit"
)

// tiers is how finely free capacity is told apart. Within a tier, what a node has cached decides.
const tiers = 32

var errNoNode = localrpc.Outage("no node can start a sandbox: all are lost, draining or not set up")

// Need is what is to be placed.
type Need struct {
	admission.Load
	// Snapshot is what it starts from, and Template the name of its template or image.
	Snapshot, Template string
	// VMM, if set, is what it needs in place of the snapshot's. AnyVMM is set if it needs none.
	VMM    string
	AnyVMM bool
	// NotHere leaves this node out.
	NotHere bool
}

// Target is the node that has been chosen.
type Target struct {
	cluster.Peer
	// Fits is false if no node is suitable. The target is then the one that should queue the start, or say why it refuses.
	Fits bool
	done func()
}

// Here is the Target for what this node does itself.
var Here = Target{Peer: cluster.Peer{Self: true}}

// Done must be called once the node has answered. Until then, the start counts against it.
func (t Target) Done() {
	if t.done != nil {
		t.done()
	}
}

// Placer chooses nodes.
type Placer struct {
	View  *cluster.View
	Peers *cluster.Client
	// VMM returns what this node runs.
	VMM func(context.Context) (string, error)

	mu sync.Mutex
	// starting has, by node, what this node has placed and etcd may not show yet.
	starting map[string]admission.Load
}

// rank orders nodes, the best first.
type rank struct {
	// objections has a bit for each reason against a node, the gravest highest.
	objections int
	tier       int
	// cold is 1 if the node would have to fetch the template.
	cold int
	// running counts only among nodes that have the template. Of the others every gateway picks the same, so that only one has to fetch it.
	running int
	score   uint64
}

const (
	noRoom = 1 << iota
	otherVMM
	unreached
)

func (a rank) compare(b rank) int {
	return cmp.Or(cmp.Compare(a.objections, b.objections), cmp.Compare(a.tier, b.tier), cmp.Compare(a.cold, b.cold),
		cmp.Compare(a.running, b.running), cmp.Compare(a.score, b.score))
}

// ranking is what one placement compares the nodes by.
type ranking struct {
	Need
	name      uint64
	starting  map[string]admission.Load
	unreached []string
}

func (k *ranking) of(n *cluster.Node) (r rank) {
	p, load := n.Presence, n.Running.Plus(k.starting[n.ID])
	after := load.Plus(k.Load)
	for _, part := range [...]struct{ now, after, limit int }{
		{load.Sandboxes, after.Sandboxes, p.Capacity.Sandboxes}, {load.VCPUs, after.VCPUs, p.Capacity.VCPUs},
		{load.MemoryMiB, after.MemoryMiB, p.Capacity.MemoryMiB}, {p.TotalMiB - p.AvailableMiB, 0, p.TotalMiB},
	} {
		if part.limit <= 0 {
			continue
		}
		r.tier = max(r.tier, part.now*tiers/part.limit)
		if part.after > part.limit || p.Full != "" {
			r.objections |= noRoom
		}
	}
	if k.VMM != "" && p.VMM != k.VMM && !vmunit.ParseIdentity(p.VMM).Runs(vmunit.ParseIdentity(k.VMM)) {
		r.objections |= otherVMM
	}
	if slices.Contains(k.unreached, n.ID) {
		r.objections |= unreached
	}
	r.score = n.Score(k.name)
	if n.Held[k.Snapshot] || k.Template != "" && n.Uses[k.Template] > 0 {
		r.running = load.Sandboxes
	} else {
		r.cold = 1
	}
	return r
}

// Place chooses the node for a new sandbox.
func (p *Placer) Place(need Need) (Target, error) {
	p.View.RLock()
	defer p.View.RUnlock()
	return p.placeLocked(need, nil)
}

// PlaceElsewhere chooses another node that can run a snapshot taken on this one. If there is none, the Target does not fit.
func (p *Placer) PlaceElsewhere(ctx context.Context, s sandbox.Sandbox, snapshot string) (Target, error) {
	vmm, err := p.VMM(ctx)
	if err != nil {
		return Target{}, err
	}
	target, _ := p.Place(Need{Load: s.Load(), Snapshot: snapshot, Template: s.Alias, VMM: vmm, NotHere: true})
	return target, nil
}

// placeLocked keeps to the preferred node, which may be nil, if nothing speaks against it.
func (p *Placer) placeLocked(need Need, preferred *cluster.Node) (Target, error) {
	state := p.View.State
	if need.VMM == "" && !need.AnyVMM {
		need.VMM = state.Uploads[need.Snapshot].VMM
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	k := &ranking{Need: need, name: cluster.Hash(cmp.Or(need.Template, need.Snapshot)), starting: p.starting, unreached: p.Peers.Unreached()}
	if preferred.Open() && k.of(preferred).objections == 0 {
		return p.reserveLocked(preferred, need.Load, true), nil
	}
	var best *cluster.Node
	var top rank
	for _, n := range state.Nodes {
		if !n.Open() || need.NotHere && n.ID == state.Self {
			continue
		}
		if r := k.of(n); best == nil || r.compare(top) < 0 {
			best, top = n, r
		}
	}
	if best == nil {
		return Target{}, errNoNode
	}
	return p.reserveLocked(best, need.Load, top.objections == 0), nil
}

func (p *Placer) reserveLocked(n *cluster.Node, load admission.Load, fits bool) Target {
	if p.starting == nil {
		p.starting = map[string]admission.Load{}
	}
	p.starting[n.ID] = p.starting[n.ID].Plus(load)
	return Target{Peer: p.View.State.Peer(n), Fits: fits, done: func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.starting[n.ID] = p.starting[n.ID].Minus(load)
		if p.starting[n.ID] == (admission.Load{}) {
			delete(p.starting, n.ID)
		}
	}}
}
