package cluster

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"agentenv/internal/cluster/archive"
	"agentenv/internal/sandbox"
)

var small = sandbox.Shape{VCPUs: 2, MemoryMiB: 512}

// simulation is a cluster's state without etcd, fed through the same functions.
type simulation struct {
	state
	made int
}

func simulate(nodes, capacity int) *simulation {
	s := &simulation{state: newState()}
	for i := range nodes {
		id := fmt.Sprint("node", i)
		s.node(id).member = member{Name: id, Address: id}
		s.setPresence(id, &presence{VMM: "usual", Room: sandbox.Room{
			Capacity: sandbox.Load{Sandboxes: capacity, MemoryMiB: 4 << 20}, Memory: sandbox.Memory{TotalMiB: 256 << 10, AvailableMiB: 256 << 10},
		}})
	}
	return s
}

// start places a sandbox of a template, and records it as its node would.
func (s *simulation) start(template string) (n *node, fits bool) {
	n, fits, done := s.place(Need{Load: small.Load(), Snapshot: template, Template: template}, nil)
	defer done()
	if fits {
		s.made++
		id := fmt.Sprint(s.made)
		s.setSandbox(id, &entry{Node: n.id, Sandbox: sandbox.Sandbox{ID: id, State: sandbox.Running, Spec: sandbox.Spec{Team: "t", Alias: template, Shape: small}}})
		n.held[template] = true
	}
	return n, fits
}

func TestPlacementFillsEveryPlaceThatItMayAndNoOther(t *testing.T) {
	for seed := range uint64(30) {
		r := rand.New(rand.NewPCG(seed, 0))
		capacity := 1 + r.IntN(100)
		s, open := simulate(2+r.IntN(12), capacity), map[*node]bool{}
		s.snapshots["t0"], s.snapshots["t1"] = archive.Entry{VMM: "usual"}, archive.Entry{VMM: "usual"}
		for i := range len(s.nodes) {
			switch n := s.nodes[fmt.Sprint("node", i)]; r.IntN(8) {
			case 0:
				n.draining = true
			case 1:
				s.setPresence(n.id, nil)
			case 2:
				n.presence.VMM = "other"
			case 3:
				n.presence.Full = "its disk is full"
			default:
				open[n] = true
			}
		}
		for range len(open) * capacity {
			n, fits := s.start(fmt.Sprint("t", r.IntN(2)))
			if !fits || !open[n] {
				t.Fatalf("seed %d: after %d it chose %+v, %v", seed, s.made, n, fits)
			}
			for other := range open {
				if lead := n.running.Sandboxes - other.running.Sandboxes; lead > 1+capacity/tiers {
					t.Fatalf("seed %d: %s is %d ahead of %s", seed, n.id, lead, other.id)
				}
			}
		}
		if n, fits := s.start("t0"); fits {
			t.Fatalf("seed %d: %s took one too many", seed, n.id)
		}
	}
}

func TestAmongEqualsTheNodeWithTheTemplateWins(t *testing.T) {
	s := simulate(50, 1024)
	first, _ := s.start("task")
	for range 1024/tiers - 1 {
		if n, _ := s.start("task"); n != first {
			t.Fatalf("%s was chosen over %s", n.id, first.id)
		}
	}
	if n, _ := s.start("task"); n == first {
		t.Error("it goes on filling one node while the others are empty")
	}
}

func TestStartsUnderWayCountAgainstTheirNodes(t *testing.T) {
	s, taken := simulate(3, 1), map[*node]bool{}
	for range 3 {
		n, _, _ := s.place(Need{Load: small.Load()}, nil)
		taken[n] = true
	}
	if _, fits, _ := s.place(Need{Load: small.Load()}, nil); fits || len(taken) != 3 {
		t.Errorf("three went to %d nodes, and a fourth fits: %v", len(taken), fits)
	}
}

func TestWhatALostNodeLeaves(t *testing.T) {
	earlier := &sandbox.Origin{Snapshot: "earlier", Shape: &small}
	for _, c := range []struct {
		was, is        sandbox.State
		snapshot, goes string
		earlier        *sandbox.Origin
	}{
		{sandbox.Running, sandbox.Lost, "", "", nil},
		{sandbox.Running, sandbox.Lost, "uploaded", "uploaded", earlier},
		{sandbox.Running, sandbox.Lost, "local", "earlier", earlier},
		{sandbox.Paused, sandbox.Paused, "uploaded", "uploaded", earlier},
		{sandbox.Paused, sandbox.Lost, "local", "earlier", earlier},
		{sandbox.Paused, sandbox.Lost, "local", "", &sandbox.Origin{Snapshot: "swept"}},
	} {
		s := simulate(1, 1)
		s.snapshots["uploaded"], s.snapshots["earlier"] = archive.Entry{}, archive.Entry{}
		e := &entry{Node: "node0", Sandbox: sandbox.Sandbox{State: c.was, Snapshot: c.snapshot}, Earlier: c.earlier}
		if seen := s.view(e); seen.State != c.was || seen.Snapshot != c.snapshot {
			t.Errorf("%+v is %s, %q while its node lives", c, seen.State, seen.Snapshot)
		}
		s.setPresence("node0", nil)
		if seen := s.view(e); seen.State != c.is || seen.Snapshot != c.goes {
			t.Errorf("%+v is %s, %q", c, seen.State, seen.Snapshot)
		}
	}
}

func TestALostNodeLeavesAGoodPauseBehindASilentOne(t *testing.T) {
	for _, c := range []struct{ silent, fallback, snapshot, rollback string }{
		{"uploaded", "good", "uploaded", "good"},
		{"uploaded", "local", "uploaded", "earlier"},
		{"local", "good", "good", "good"},
		{"local", "local", "earlier", "earlier"},
	} {
		s := simulate(1, 1)
		s.snapshots["uploaded"], s.snapshots["good"], s.snapshots["earlier"] = archive.Entry{}, archive.Entry{}, archive.Entry{}
		s.setPresence("node0", nil)
		box := sandbox.Sandbox{State: sandbox.Paused, Snapshot: c.silent, Saved: sandbox.Saved{Silent: true}, Fallback: sandbox.Origin{Snapshot: c.fallback}}
		seen := s.view(&entry{Node: "node0", Sandbox: box, Earlier: &sandbox.Origin{Snapshot: "earlier", Shape: &small}})
		if seen.Snapshot != c.snapshot || seen.RollbackTarget().Snapshot != c.rollback {
			t.Errorf("%+v has %q, and goes back to %q", c, seen.Snapshot, seen.RollbackTarget().Snapshot)
		}
	}
}

func TestTheSandboxesOfALostNodeAreListedAndCountedAsLost(t *testing.T) {
	c := &Cluster{state: newState()}
	for i := range 6 {
		node, id := fmt.Sprint("node", i%2), fmt.Sprint(i)
		c.state.setPresence(node, &presence{})
		c.state.setSandbox(id, &entry{Node: node, Sandbox: sandbox.Sandbox{ID: id, State: sandbox.Running, StartedAt: time.Unix(int64(i), 0)}})
	}
	check := func(running, lost string) {
		t.Helper()
		for state, want := range map[sandbox.State]string{sandbox.Running: running, sandbox.Lost: lost} {
			var got string
			for s := range c.Select(sandbox.Query{States: []sandbox.State{state}, NewestFirst: true}) {
				got += s.ID
			}
			if got != want || c.CountOf("", "") != len(running) {
				t.Errorf("%s are %q, want %q; %d are counted", state, got, want, c.CountOf("", ""))
			}
		}
	}
	check("543210", "")
	c.state.setPresence("node1", nil)
	check("420", "531")
	c.state.setPresence("node1", &presence{})
	c.state.setSandbox("3", nil)
	check("54210", "")
}

// BenchmarkPlacement decides among 1,000 nodes that run 100,000 sandboxes of 2,000 templates, all of which it has placed itself.
func BenchmarkPlacement(b *testing.B) {
	s, r := simulate(1000, 1024), rand.New(rand.NewPCG(1, 0))
	for s.made < 100000 {
		s.start(fmt.Sprint("template", r.IntN(2000)))
	}
	var times []time.Duration
	for b.Loop() {
		name, began := fmt.Sprint("template", r.IntN(2000)), time.Now()
		_, fits, done := s.place(Need{Load: small.Load(), Snapshot: name, Template: name}, nil)
		if done(); !fits {
			b.Fatal("there was no room")
		}
		times = append(times, time.Since(began))
	}
	var heap runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&heap)
	b.ReportMetric(float64(heap.HeapAlloc>>20), "heap-MiB")
	runtime.KeepAlive(s)
	slices.Sort(times)
	b.ReportMetric(float64(times[len(times)*99/100]), "p99-ns")
}
