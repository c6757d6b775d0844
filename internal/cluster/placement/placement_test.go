package placement

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/mirror"
	"agentenv/internal/engine"
	"agentenv/internal/sandbox"
)

var small = engine.Shape{VCPUs: 2, MemoryMiB: 512}

// simulation is a cluster's state without etcd, fed through the same functions.
type simulation struct {
	*cluster.State
	placer *Placer
	made   int
}

func simulate(nodes, capacity int) *simulation {
	view := cluster.NewView(mirror.New(nil, ""), "node0")
	s := &simulation{State: view.State, placer: &Placer{View: view, Peers: cluster.NewClient(nil)}}
	for i := range nodes {
		id := fmt.Sprint("node", i)
		s.Node(id).Member = cluster.Member{Name: id, Address: id}
		s.SetPresence(id, &cluster.Presence{VMM: "usual", Room: admission.Room{
			Capacity: admission.Load{Sandboxes: capacity, MemoryMiB: 4 << 20}, Memory: admission.Memory{TotalMiB: 256 << 10, AvailableMiB: 256 << 10},
		}})
	}
	return s
}

func (s *simulation) place(need Need) (n *cluster.Node, fits bool, done func()) {
	target, _ := s.placer.Place(need)
	return s.Nodes[target.ID], target.Fits, target.Done
}

// start places a sandbox of a template, and records it as its node would.
func (s *simulation) start(template string) (n *cluster.Node, fits bool) {
	n, fits, done := s.place(Need{Load: small.Load(), Snapshot: template, Template: template})
	defer done()
	if fits {
		s.made++
		id := fmt.Sprint(s.made)
		s.SetSandbox(id, &cluster.Entry{Node: n.ID, Sandbox: sandbox.Sandbox{ID: id, State: sandbox.Running, Spec: sandbox.Spec{Team: "t", Alias: template, Shape: small}}})
		n.Held[template] = true
	}
	return n, fits
}

func TestPlacementFillsEveryPlaceThatItMayAndNoOther(t *testing.T) {
	for seed := range uint64(30) {
		r := rand.New(rand.NewPCG(seed, 0))
		capacity := 1 + r.IntN(100)
		s, open := simulate(2+r.IntN(12), capacity), map[*cluster.Node]bool{}
		s.Uploads["t0"], s.Uploads["t1"] = cluster.Upload{VMM: "usual"}, cluster.Upload{VMM: "usual"}
		for i := range len(s.Nodes) {
			switch n := s.Nodes[fmt.Sprint("node", i)]; r.IntN(8) {
			case 0:
				n.Draining = true
			case 1:
				s.SetPresence(n.ID, nil)
			case 2:
				n.Presence.VMM = "other"
			case 3:
				n.Presence.Full = "its disk is full"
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
				if lead := n.Running.Sandboxes - other.Running.Sandboxes; lead > 1+capacity/tiers {
					t.Fatalf("seed %d: %s is %d ahead of %s", seed, n.ID, lead, other.ID)
				}
			}
		}
		if n, fits := s.start("t0"); fits {
			t.Fatalf("seed %d: %s took one too many", seed, n.ID)
		}
	}
}

func TestAmongEqualsTheNodeWithTheTemplateWins(t *testing.T) {
	s := simulate(50, 1024)
	first, _ := s.start("task")
	for range 1024/tiers - 1 {
		if n, _ := s.start("task"); n != first {
			t.Fatalf("%s was chosen over %s", n.ID, first.ID)
		}
	}
	if n, _ := s.start("task"); n == first {
		t.Error("it goes on filling one node while the others are empty")
	}
}

func TestStartsUnderWayCountAgainstTheirNodes(t *testing.T) {
	s, taken := simulate(3, 1), map[*cluster.Node]bool{}
	for range 3 {
		n, _, _ := s.place(Need{Load: small.Load()})
		taken[n] = true
	}
	if _, fits, _ := s.place(Need{Load: small.Load()}); fits || len(taken) != 3 {
		t.Errorf("three went to %d nodes, and a fourth fits: %v", len(taken), fits)
	}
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
		_, fits, done := s.place(Need{Load: small.Load(), Snapshot: name, Template: name})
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
