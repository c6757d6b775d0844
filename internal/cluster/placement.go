package cluster

import (
	"cmp"
	"hash/fnv"
	"slices"
	"time"

	"agentenv/internal/sandbox"
	"agentenv/vmunit"
)

const (
	// tiers is how finely free capacity is told apart. Within a tier, what a node has cached decides.
	tiers = 32
	// shunTime is how long a node that has not answered is passed over.
	shunTime = 3 * time.Second
)

// Need is what is to be placed.
type Need struct {
	sandbox.Load
	// Snapshot is what it starts from, and Template the name of its template or image.
	Snapshot, Template string
	// VMM, if set, is what it needs in place of the snapshot's. AnyVMM is set if it needs none.
	VMM    string
	AnyVMM bool
	// Not has the IDs of nodes to leave out.
	Not []string
}

// rank orders nodes, the best first.
type rank struct {
	// unfit has a bit for each reason against a node, the gravest highest. Such a node is still the one to say why it refuses.
	unfit int
	tier  int
	cold  bool
	// running counts only among nodes that have the template. Of the others, every gateway picks the same, so that only one has to fetch it.
	running int
	draw    uint64
}

const (
	noRoom = 1 << iota
	otherVMM
	unreached
)

func (a rank) compare(b rank) int {
	if a.cold != b.cold && a.unfit == b.unfit && a.tier == b.tier {
		return map[bool]int{true: 1, false: -1}[a.cold]
	}
	return cmp.Or(cmp.Compare(a.unfit, b.unfit), cmp.Compare(a.tier, b.tier), cmp.Compare(a.running, b.running), cmp.Compare(a.draw, b.draw))
}

func hashOf(text string) uint64 {
	h := fnv.New64a()
	_, _ = h.Write([]byte(text))
	return h.Sum64()
}

// draw is a node's lot for a name. The lowest wins, and a change of nodes moves few names.
func (n *node) draw(name uint64) uint64 {
	x := (name ^ n.seed) * 0x9e3779b97f4a7c15
	x = (x ^ x>>32) * 0xd6e8feb86659fd93
	return x ^ x>>32
}

func (n *node) open() bool { return n.alive() && n.presence.VMM != "" && !n.draining }

// rank needs state.placing.
func (n *node) rank(need *Need, vmm string, name uint64, now time.Time) (r rank) {
	p, load := n.presence, n.running.Plus(1, n.starting)
	after := load.Plus(1, need.Load)
	for _, part := range [...]struct{ now, after, limit int }{
		{load.Sandboxes, after.Sandboxes, p.Capacity.Sandboxes}, {load.VCPUs, after.VCPUs, p.Capacity.VCPUs},
		{load.MemoryMiB, after.MemoryMiB, p.Capacity.MemoryMiB}, {p.TotalMiB - p.AvailableMiB, 0, p.TotalMiB},
	} {
		if part.limit > 0 {
			if r.tier = max(r.tier, part.now*tiers/part.limit); part.after > part.limit || p.Full != "" {
				r.unfit |= noRoom
			}
		}
	}
	if vmm != "" && p.VMM != vmm && !vmunit.ParseIdentity(p.VMM).Runs(vmunit.ParseIdentity(vmm)) {
		r.unfit |= otherVMM
	}
	if now.Sub(n.unreachedAt) < shunTime {
		r.unfit |= unreached
	}
	if r.draw, r.cold = n.draw(name), !n.held[need.Snapshot] && (need.Template == "" || n.uses[need.Template] == 0); !r.cold {
		r.running = load.Sandboxes
	}
	return r
}

// place returns the best node, or nil, and whether nothing speaks against it. It keeps to prefer if that is so of it.
// The need counts against the node until done is called, by when its own record should.
func (s *state) place(need Need, prefer *node) (best *node, fits bool, done func()) {
	vmm := need.VMM
	if vmm == "" && !need.AnyVMM {
		vmm = s.snapshots[need.Snapshot].VMM
	}
	name, now := hashOf(cmp.Or(need.Template, need.Snapshot)), time.Now()
	s.placing.Lock()
	defer s.placing.Unlock()
	var top rank
	if prefer != nil && prefer.open() && prefer.rank(&need, vmm, name, now).unfit == 0 {
		best = prefer
	} else {
		for _, n := range s.nodes {
			if n.open() && !slices.Contains(need.Not, n.id) {
				if r := n.rank(&need, vmm, name, now); best == nil || r.compare(top) < 0 {
					best, top = n, r
				}
			}
		}
	}
	if best == nil {
		return nil, false, func() {}
	}
	best.starting = best.starting.Plus(1, need.Load)
	return best, top.unfit == 0, func() {
		s.placing.Lock()
		defer s.placing.Unlock()
		best.starting = best.starting.Plus(-1, need.Load)
	}
}

// keeperOf returns the node that a name falls to, or nil.
func (s *state) keeperOf(name string, eligible func(*node) bool) (best *node) {
	hash := hashOf(name)
	for _, n := range s.nodes {
		if eligible(n) && (best == nil || n.draw(hash) < best.draw(hash)) {
			best = n
		}
	}
	return best
}
