package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/ids"
	"agentenv/internal/timing"
)

// captureRunning captures a sandbox, which goes on. It returns the record as of that moment, and the snapshot held.
func (m *Manager) captureRunning(ctx context.Context, id string, diskOnly bool) (source Sandbox, snapshot *collector.Hold, err error) {
	snapshot = m.Holds.Hold(ids.New())
	err = m.Registry.withTransition(ctx, id, capture, func(ctx context.Context, e *entry) error {
		if err := m.Admission.CheckStored(ctx, e.record.Team, 0); err != nil {
			return err
		}
		defer timing.Begin(ctx, timing.Frozen)()
		source = e.record
		source.Saved = Saved{At: time.Now().UTC()}
		_, err := e.vm.Capture(ctx, engine.CaptureOptions{Snapshot: snapshot.ID(), DiskOnly: diskOnly, Admit: m.Admission.CaptureGate(source.Team)})
		return errors.Join(err, e.vm.Continue(ctx))
	})
	if err != nil {
		snapshot.Close()
		return source, nil, err
	}
	return source, snapshot, nil
}

// Child is the outcome for one child of a fork.
type Child struct {
	Sandbox Sandbox
	Err     error
}

// Fork captures a running sandbox once and starts count children from that moment. Nothing waits
// for the disk, since the children are running VMs like any other.
func (m *Manager) Fork(ctx context.Context, id string, count int, timeout time.Duration) (_ []Child, err error) {
	defer observe("fork", id, time.Now(), &err)
	source, snapshot, err := m.captureRunning(ctx, id, false)
	if err != nil {
		return nil, err
	}
	defer snapshot.Close()
	slog.Info("sandbox captured for a fork", "sandbox_id", id, "children", count)
	source.Request = ""
	children := make([]Child, count)
	var wg sync.WaitGroup
	var slowest atomic.Pointer[timing.Timings]
	for i := range children {
		wg.Go(func() {
			ctx, timings := timing.With(ctx)
			defer slowest.Store(timings)
			children[i].Sandbox, children[i].Err = m.startChild(ctx, snapshot.ID(), Sandbox{Spec: source.Spec, ParentID: id}, timeout)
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
func (m *Manager) startChild(ctx context.Context, snapshot string, child Sandbox, timeout time.Duration) (s Sandbox, err error) {
	defer observe("fork_child", child.ParentID, time.Now(), &err)
	s, err = m.create(ctx, snapshot, child, StartOptions{Timeout: timeout, noWait: true})
	if errors.Is(err, admission.ErrFull) {
		s, err = m.Peers.StartElsewhere(ctx, snapshot, child, timeout)
	}
	if errors.Is(err, admission.ErrFull) {
		return m.create(ctx, snapshot, child, StartOptions{Timeout: timeout})
	}
	return s, err
}

// CreateChild starts the child of a fork whose source is on another node.
func (m *Manager) CreateChild(ctx context.Context, snapshot string, child Sandbox, timeout time.Duration) (_ Sandbox, err error) {
	defer observe("fork_child", child.ParentID, time.Now(), &err)
	defer m.Holds.Revive(snapshot).Close()
	return m.create(ctx, snapshot, Sandbox{Spec: child.Spec, ParentID: child.ParentID}, StartOptions{Timeout: timeout})
}
