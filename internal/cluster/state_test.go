package cluster

import (
	"testing"

	"agentenv/internal/engine"
	"agentenv/internal/sandbox"
)

var small = engine.Shape{VCPUs: 2, MemoryMiB: 512}

func TestWhatALostNodeLeaves(t *testing.T) {
	earlier := &sandbox.Origin{Snapshot: "earlier", Saved: sandbox.Saved{Shape: &small}}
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
		s := NewState("self")
		s.SetPresence("node0", new(Presence))
		s.Uploads["uploaded"], s.Uploads["earlier"] = Upload{}, Upload{}
		e := &Entry{Node: "node0", Sandbox: sandbox.Sandbox{State: c.was, Snapshot: c.snapshot}, Earlier: c.earlier}
		if seen := s.Report(e); seen.State != c.was || seen.Snapshot != c.snapshot {
			t.Errorf("%+v is %s, %q while its node lives", c, seen.State, seen.Snapshot)
		}
		s.SetPresence("node0", nil)
		if seen := s.Report(e); seen.State != c.is || seen.Snapshot != c.goes {
			t.Errorf("%+v is %s, %q", c, seen.State, seen.Snapshot)
		}
	}
}

func TestALostNodeLeavesAGoodPauseBehindAnUnresponsiveOne(t *testing.T) {
	for _, c := range []struct{ unresponsive, fallback, snapshot, rollback string }{
		{"uploaded", "good", "uploaded", "good"},
		{"uploaded", "local", "uploaded", "earlier"},
		{"local", "good", "good", "good"},
		{"local", "local", "earlier", "earlier"},
	} {
		s := NewState("self")
		s.SetPresence("node0", new(Presence))
		s.Uploads["uploaded"], s.Uploads["good"], s.Uploads["earlier"] = Upload{}, Upload{}, Upload{}
		s.SetPresence("node0", nil)
		box := sandbox.Sandbox{State: sandbox.Paused, Snapshot: c.unresponsive, Saved: sandbox.Saved{Unresponsive: true}, Fallback: sandbox.Origin{Snapshot: c.fallback}}
		seen := s.Report(&Entry{Node: "node0", Sandbox: box, Earlier: &sandbox.Origin{Snapshot: "earlier", Saved: sandbox.Saved{Shape: &small}}})
		if seen.Snapshot != c.snapshot || seen.RollbackTarget().Snapshot != c.rollback {
			t.Errorf("%+v has %q, and goes back to %q", c, seen.Snapshot, seen.RollbackTarget().Snapshot)
		}
	}
}
