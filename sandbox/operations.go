package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"agentenv/internal/ids"
)

// killPatience is how long a kill waits for another operation before it ends the VM under that one.
const killPatience = 10 * time.Second

// Create starts a new sandbox from a snapshot, which the caller must hold.
// If ctx has ended by the time it runs, it is killed again, since nobody would learn its ID.
func (m *Manager) Create(ctx context.Context, snapshot string, spec Spec, timeout time.Duration) (Sandbox, error) {
	return m.create(ctx, snapshot, Sandbox{Spec: spec}, timeout)
}

func (m *Manager) create(ctx context.Context, snapshot string, record Sandbox, timeout time.Duration) (Sandbox, error) {
	if err := m.begin(); err != nil {
		return Sandbox{}, err
	}
	defer m.work.Done()
	record.ID, record.AccessToken = ids.New(), ids.Hex(32)
	e := newEntry(record)
	defer func() { <-e.turn }()
	if err := m.start(ctx, e, create, snapshot, timeout); err != nil {
		return Sandbox{}, err
	}
	if ctx.Err() != nil {
		return Sandbox{}, errors.Join(context.Cause(ctx), m.commit(e, kill, nil, nil))
	}
	return e.record, nil
}

// start gives a sandbox a VM. A crash before the commit leaves a slot that no record names, which the next start kills.
func (m *Manager) start(ctx context.Context, e *entry, ev event, snapshot string, timeout time.Duration) error {
	if err := m.admission.admit(); err != nil {
		return err
	}
	s := e.record
	env := map[string]string{"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": s.ID, "E2B_TEMPLATE_ID": s.TemplateID}
	maps.Copy(env, s.Env)
	vm, err := m.engine.restore(ctx, Launch{Description: "agentenv sandbox " + s.ID, Snapshot: snapshot, Env: env})
	if err == nil {
		now := time.Now().UTC()
		if err = m.commit(e, ev, vm, func(s *Sandbox) { s.StartedAt, s.EndAt = now, now.Add(timeout) }); err != nil {
			vm.Kill()
		}
	}
	if err != nil {
		m.admission.add(-1)
	}
	return err
}

// Connect resumes a paused sandbox, or extends the deadline of a running one to at least timeout from now.
func (m *Manager) Connect(ctx context.Context, id string, timeout time.Duration) (s Sandbox, resumed bool, err error) {
	err = m.on(ctx, id, connect, func(ctx context.Context, e *entry) (err error) {
		if resumed = e.record.State == Paused; resumed {
			err = m.start(ctx, e, connect, e.record.Snapshot, timeout)
		} else if end := time.Now().UTC().Add(timeout); end.After(e.record.EndAt) {
			err = m.commit(e, connect, e.vm, func(s *Sandbox) { s.EndAt = end })
		}
		s = e.record
		return err
	})
	return s, resumed, err
}

// Pause stores a sandbox and ends its VM. It returns once the sandbox is on disk. If it fails, the sandbox runs on.
func (m *Manager) Pause(ctx context.Context, id string) error { return m.on(ctx, id, pause, m.pause) }

func (m *Manager) pause(ctx context.Context, e *entry) error {
	snapshot := ids.New()
	m.collector.Hold(snapshot)
	defer m.collector.Release(snapshot)
	err := e.vm.Capture(ctx, Capture{Snapshot: snapshot})
	if err == nil {
		err = m.engine.Sync(ctx, snapshot)
	}
	if err == nil {
		err = m.commit(e, pause, nil, func(s *Sandbox) { s.Snapshot, s.EndAt = snapshot, time.Now().UTC() })
	}
	if err != nil && e.vm.Continue(ctx) == nil {
		return fmt.Errorf("%w; the sandbox is still running", err)
	}
	return err
}

// PauseAll pauses every running sandbox, a few at a time.
func (m *Manager) PauseAll(ctx context.Context) error {
	running := m.List(func(s *Sandbox) bool { return s.State == Running })
	errs, turns := make([]error, len(running)), make(chan struct{}, 4)
	var wg sync.WaitGroup
	for i, s := range running {
		turns <- struct{}{}
		wg.Go(func() {
			defer func() { <-turns }()
			if err := m.Pause(ctx, s.ID); err != nil {
				if now, _ := m.Get(s.ID); now.State == Running {
					errs[i] = fmt.Errorf("pause sandbox %s: %w", s.ID, err)
				}
			}
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

// Kill ends a sandbox and deletes what it has stored.
func (m *Manager) Kill(ctx context.Context, id string) error {
	defer time.AfterFunc(killPatience, func() {
		if _, _, vm := m.lookUp(id); vm != nil {
			vm.Kill()
		}
	}).Stop()
	return m.on(context.WithoutCancel(ctx), id, kill, func(_ context.Context, e *entry) error { return m.commit(e, kill, nil, nil) })
}

// branch captures a running sandbox, which goes on. The caller must release the snapshot, even after an error.
func (m *Manager) branch(ctx context.Context, id string) (source Sandbox, snapshot string, err error) {
	snapshot = ids.New()
	m.collector.Hold(snapshot)
	err = m.on(ctx, id, capture, func(ctx context.Context, e *entry) error {
		source = e.record
		return errors.Join(e.vm.Capture(ctx, Capture{Snapshot: snapshot}), e.vm.Continue(ctx))
	})
	return source, snapshot, err
}

// Snapshot captures a running sandbox durably, then calls keep, which must hold the snapshot if it is to last.
func (m *Manager) Snapshot(ctx context.Context, id string, keep func(source Sandbox, snapshot string) error) error {
	if err := m.begin(); err != nil {
		return err
	}
	defer m.work.Done()
	source, snapshot, err := m.branch(ctx, id)
	defer m.collector.Release(snapshot)
	if err == nil {
		err = m.engine.Sync(context.WithoutCancel(ctx), snapshot)
	}
	if err != nil {
		return err
	}
	return keep(source, snapshot)
}

// Forked is the outcome for one child of a fork.
type Forked struct {
	Sandbox Sandbox
	Err     error
}

// Fork captures a running sandbox once and starts count children from that moment. Nothing waits
// for the disk, since the children are running VMs like any other.
func (m *Manager) Fork(ctx context.Context, id string, count int, timeout time.Duration) ([]Forked, error) {
	source, snapshot, err := m.branch(ctx, id)
	defer m.collector.Release(snapshot)
	if err != nil {
		return nil, err
	}
	children := make([]Forked, count)
	var wg sync.WaitGroup
	for i := range children {
		wg.Go(func() {
			children[i].Sandbox, children[i].Err = m.create(ctx, snapshot, Sandbox{Spec: source.Spec, ParentID: id}, timeout)
		})
	}
	wg.Wait()
	if ctx.Err() != nil { // nobody will learn their IDs
		for _, child := range children {
			if child.Err == nil {
				err = errors.Join(err, m.Kill(ctx, child.Sandbox.ID))
			}
		}
		return nil, errors.Join(context.Cause(ctx), err)
	}
	return children, nil
}
