package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/history"
	"agentenv/internal/ids"
	"agentenv/internal/timing"
)

// CaptureOptions says how to fork a sandbox or make a snapshot of it.
type CaptureOptions struct {
	DiskOnly bool
	// AllowPaused takes a paused sandbox as it is stored, and leaves it paused.
	AllowPaused bool
}

// captured is a sandbox at one moment.
type captured struct {
	source   Sandbox
	snapshot *collector.Hold
	branch   history.Branch
}

// capture returns a sandbox's present state, with its snapshot held. The sandbox goes on.
func (m *Manager) capture(ctx context.Context, id string, o CaptureOptions) (c captured, err error) {
	err = m.Registry.withSandbox(ctx, id, func(ctx context.Context, e *entry) (err error) {
		paused := o.AllowPaused && e.record.State == Paused
		if _, err := e.record.next(capture); err != nil && !paused {
			return err
		}
		if err := m.Admission.CheckStored(ctx, e.record.Team, 0); err != nil {
			return err
		}
		c.source = e.record
		log := m.History.Log(id, e.record.Epoch)
		if paused {
			c.branch = log.Branch()
			c.snapshot, err = m.ofPause(ctx, e, o.DiskOnly)
			return err
		}
		defer timing.Begin(ctx, timing.Frozen)()
		c.source.Saved, c.snapshot = Saved{At: time.Now().UTC()}, m.Holds.Hold(ids.New())
		_, err = e.vm.Capture(ctx, engine.CaptureOptions{Snapshot: c.snapshot.ID(), DiskOnly: o.DiskOnly, Admit: m.Admission.CaptureGate(c.source.Team)})
		c.branch = log.Branch()
		return errors.Join(err, e.vm.Continue(ctx))
	})
	if err != nil {
		c.snapshot.Close()
		return captured{}, err
	}
	return c, nil
}

// ForkOptions says how to fork.
type ForkOptions struct {
	Count       int
	Timeout     time.Duration
	AllowPaused bool
	// Labels change the metadata that the children inherit.
	Labels Labels
}

// Child is the outcome for one child of a fork.
type Child struct {
	Sandbox Sandbox
	Err     error
}

// Fork captures a sandbox once and starts children from that moment. Nothing waits
// for the disk, since the children are running VMs like any other.
func (m *Manager) Fork(ctx context.Context, id string, o ForkOptions) (_ []Child, err error) {
	defer observe("fork", id, time.Now(), &err)
	c, err := m.capture(ctx, id, CaptureOptions{AllowPaused: o.AllowPaused})
	if err != nil {
		return nil, err
	}
	defer c.snapshot.Close()
	slog.Info("sandbox captured for a fork", "sandbox_id", id, "children", o.Count)
	lineage := append(slices.Clone(c.source.Lineage), c.branch.Part)
	child := Sandbox{Spec: c.source.Spec, ParentID: id, Lineage: lineage[max(0, len(lineage)-history.MaxLineage):]}
	child.Request = ""
	if child.Metadata, err = o.Labels.Apply(child.Metadata); err != nil {
		return nil, err
	}
	children := make([]Child, o.Count)
	var wg sync.WaitGroup
	var slowest atomic.Pointer[timing.Timings]
	for i := range children {
		wg.Go(func() {
			ctx, timings := timing.With(ctx)
			defer slowest.Store(timings)
			children[i].Sandbox, children[i].Err = m.startChild(ctx, c.snapshot.ID(), child, StartOptions{Timeout: o.Timeout, branch: c.branch})
		})
	}
	wg.Wait()
	slowest.Load().AddTo(ctx)
	if ctx.Err() == nil {
		return children, nil
	}
	// The client has left, so nobody would learn their IDs.
	for _, child := range children {
		if child.Sandbox.Node != "" {
			err = errors.Join(err, m.Peers.KillElsewhere(context.WithoutCancel(ctx), child.Sandbox.ID))
		} else if child.Err == nil {
			err = errors.Join(err, m.Kill(ctx, child.Sandbox.ID))
		}
	}
	return nil, errors.Join(context.Cause(ctx), err)
}

// startChild starts a child beside its source if there is room now, or else on another node, or else here after waiting.
func (m *Manager) startChild(ctx context.Context, snapshot string, child Sandbox, o StartOptions) (s Sandbox, err error) {
	defer observe("fork_child", child.ParentID, time.Now(), &err)
	atOnce := o
	atOnce.noWait = true
	s, err = m.create(ctx, snapshot, child, atOnce)
	if errors.Is(err, admission.ErrFull) {
		s, err = m.Peers.StartElsewhere(ctx, snapshot, child, o.Timeout)
	}
	if errors.Is(err, admission.ErrFull) {
		return m.create(ctx, snapshot, child, o)
	}
	return s, err
}

// CreateChild starts the child of a fork whose source is on another node.
func (m *Manager) CreateChild(ctx context.Context, snapshot string, child Sandbox, timeout time.Duration) (_ Sandbox, err error) {
	defer observe("fork_child", child.ParentID, time.Now(), &err)
	defer m.Holds.Revive(snapshot).Close()
	return m.create(ctx, snapshot, Sandbox{Spec: child.Spec, ParentID: child.ParentID, Lineage: child.Lineage}, StartOptions{Timeout: timeout})
}
