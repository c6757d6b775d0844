package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/ids"
	"agentenv/internal/timing"
)

// branch captures a running sandbox, which goes on, and returns it as saved now. The caller must release the snapshot, even after an error.
func (m *Manager) branch(ctx context.Context, id string, diskOnly bool) (source Sandbox, snapshot string, err error) {
	snapshot = ids.New()
	m.collector.Hold(snapshot)
	err = m.on(ctx, id, capture, func(ctx context.Context, e *entry) error {
		if err := m.admission.checkStored(ctx, e.record.Team, 0); err != nil {
			return err
		}
		defer timing.Begin(ctx, timing.Frozen)()
		source = e.record
		source.Saved = Saved{At: time.Now().UTC()}
		_, err := e.vm.Capture(ctx, Capture{Snapshot: snapshot, DiskOnly: diskOnly})
		return errors.Join(err, e.vm.Continue(ctx))
	})
	return source, snapshot, err
}

// Snapshot captures a running sandbox durably, then calls keep, which must hold the snapshot if it is to last.
func (m *Manager) Snapshot(ctx context.Context, id string, diskOnly bool, keep func(source Sandbox, snapshot string) error) (err error) {
	defer observe("snapshot", id, time.Now(), &err)
	if err := m.begin(); err != nil {
		return err
	}
	defer m.work.Done()
	source, snapshot, err := m.branch(ctx, id, diskOnly)
	defer m.collector.Release(snapshot)
	if ctx = context.WithoutCancel(ctx); err == nil {
		err = m.engine.Sync(ctx, snapshot)
	}
	if err == nil {
		err = timing.Of(ctx, timing.Fsync, func() error { return keep(source, snapshot) })
	}
	if err != nil {
		return err
	}
	slog.Info("sandbox captured as a snapshot", "sandbox_id", id)
	m.noteSaved(ctx, source, snapshot)
	return nil
}

// Forked is the outcome for one child of a fork.
type Forked struct {
	Sandbox Sandbox
	Err     error
}

// Fork captures a running sandbox once and starts count children from that moment. Nothing waits
// for the disk, since the children are running VMs like any other.
func (m *Manager) Fork(ctx context.Context, id string, count int, timeout time.Duration) (_ []Forked, err error) {
	defer observe("fork", id, time.Now(), &err)
	source, snapshot, err := m.branch(ctx, id, false)
	defer m.collector.Release(snapshot)
	if err != nil {
		return nil, err
	}
	slog.Info("sandbox captured for a fork", "sandbox_id", id, "children", count)
	source.Request = ""
	children := make([]Forked, count)
	var wg sync.WaitGroup
	var slowest atomic.Pointer[timing.Sheet]
	for i := range children {
		wg.Go(func() {
			ctx, sheet := timing.With(ctx)
			defer slowest.Store(sheet)
			defer observe("fork_child", id, time.Now(), &children[i].Err)
			children[i].Sandbox, children[i].Err = m.forkChild(ctx, snapshot, Sandbox{Spec: source.Spec, ParentID: id}, timeout)
		})
	}
	wg.Wait()
	slowest.Load().AddTo(ctx)
	if ctx.Err() != nil { // nobody will learn their IDs
		for _, child := range children {
			if child.Sandbox.Node != "" {
				err = errors.Join(err, m.admission.Peers.Recall(context.WithoutCancel(ctx), child.Sandbox.ID))
			} else if child.Err == nil {
				err = errors.Join(err, m.Kill(ctx, child.Sandbox.ID))
			}
		}
		return nil, errors.Join(context.Cause(ctx), err)
	}
	return children, nil
}
