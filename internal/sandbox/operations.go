package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"agentenv/internal/guest"
	"agentenv/internal/ids"
	"agentenv/internal/timing"
	"agentenv/vmunit"
)

// killPatience is how long a kill waits for another operation before it ends the VM under that one.
const killPatience = 10 * time.Second

// Create starts a new sandbox from a snapshot, which the caller must hold.
// If ctx has ended by the time it runs, it is killed again, since nobody would learn its ID.
func (m *Manager) Create(ctx context.Context, snapshot string, spec Spec, timeout time.Duration) (_ Sandbox, err error) {
	defer observe("create", "", time.Now(), &err)
	if err := m.admission.checkStored(ctx, spec.Team, 0); err != nil {
		return Sandbox{}, err
	}
	return m.create(ctx, snapshot, Sandbox{Spec: spec}, ConnectOptions{Timeout: timeout})
}

func (m *Manager) create(ctx context.Context, snapshot string, record Sandbox, o ConnectOptions) (Sandbox, error) {
	if err := m.begin(); err != nil {
		return Sandbox{}, err
	}
	defer m.work.Done()
	if err := m.checkWeight(&record.Spec); err != nil {
		return Sandbox{}, err
	}
	record.ID, record.AccessToken = ids.New(), ids.Hex(32)
	if record.Ingress.Private {
		record.TrafficToken = ids.Hex(32)
	}
	e := newEntry(record)
	defer func() { <-e.turn }()
	if err := m.start(ctx, e, create, Origin{Snapshot: snapshot}, o); err != nil {
		return Sandbox{}, err
	}
	if ctx.Err() != nil {
		return Sandbox{}, errors.Join(context.Cause(ctx), m.kill(e, "killed, because its client had left"))
	}
	return e.record, nil
}

// Origin is a snapshot to start from.
type Origin struct {
	Snapshot string
	Saved
	// Shape is nil if it is the sandbox's own.
	Shape *Shape
}

func (s Sandbox) lastSaved() Origin { return Origin{Snapshot: s.Snapshot, Saved: s.Saved} }

// RollbackTarget is the sandbox's last save whose guest answered, or else its last save.
func (s Sandbox) RollbackTarget() Origin {
	if s.Fallback.Snapshot != "" {
		return s.Fallback
	}
	return s.lastSaved()
}

// start gives a sandbox a VM, in place of any that it has. A crash before the commit leaves a slot that no record names, which the next start kills.
func (m *Manager) start(ctx context.Context, e *entry, ev event, from Origin, o ConnectOptions) error {
	s := e.record
	shape := *cmp.Or(from.Shape, &s.Shape)
	var replaced Load
	if e.vm != nil {
		replaced = s.Load()
	}
	queue := m.admission.Queue
	if o.impatient {
		queue = 0
	}
	if err := m.admission.Peers.MayStart(s); err != nil {
		return err
	}
	if err := m.admission.admit(ctx, s.Team, shape.Load(), replaced, queue); err != nil {
		return err
	}
	env := map[string]string{}
	maps.Copy(env, s.Env)
	env["E2B_SANDBOX"], env[guest.IDVariable], env["E2B_TEMPLATE_ID"] = "true", s.ID, s.TemplateID
	vm, err := m.engine.launch(ctx, launch{
		Launch: Launch{Description: "agentenv sandbox " + s.ID, Sandbox: s.ID, Snapshot: from.Snapshot, Env: env, Egress: s.Egress, silent: from.Silent},
		shape:  shape, fromDisk: o.FromDisk,
	})
	if err == nil {
		defer timing.Begin(ctx, timing.Fsync)()
		now := time.Now().UTC()
		if err = m.commit(e, ev, vm, func(s *Sandbox) {
			if s.StartedAt, s.EndAt, s.Pause, s.Reason = now, now.Add(o.Timeout), (PauseInfo{}), ""; ev == rollBack {
				s.Snapshot, s.Saved, s.Shape = from.Snapshot, from.Saved, shape
			}
			if !o.FromDisk { // its guest has just answered
				s.Saved.Silent = false
			}
		}); err != nil {
			vm.Kill()
		}
	}
	if err != nil {
		m.admission.add(-1, s.Team, shape.Load())
	}
	return err
}

// ConnectOptions says how to connect.
type ConnectOptions struct {
	Timeout time.Duration
	// FromDisk starts a paused sandbox afresh from its disk, without its memory and processes.
	FromDisk bool
	// impatient does not wait for room.
	impatient bool
}

// Connect resumes a paused sandbox, or extends the deadline of a running one to at least the timeout from now.
func (m *Manager) Connect(ctx context.Context, id string, o ConnectOptions) (s Sandbox, resumed bool, err error) {
	err = m.on(ctx, id, connect, func(ctx context.Context, e *entry) (err error) {
		if resumed = e.record.State == Paused; resumed {
			err = m.resume(ctx, e, o)
		} else if end := time.Now().UTC().Add(o.Timeout); end.After(e.record.EndAt) {
			err = m.commit(e, connect, e.vm, func(s *Sandbox) { s.EndAt = end })
		}
		s = e.record
		return err
	})
	return s, resumed, err
}

func (m *Manager) resume(ctx context.Context, e *entry, o ConnectOptions) (err error) {
	defer observe("resume", e.record.ID, time.Now(), &err)
	return m.startAgain(ctx, e, connect, e.record.lastSaved(), o)
}

func (m *Manager) startAgain(ctx context.Context, e *entry, ev event, from Origin, o ConnectOptions) error {
	err := m.start(ctx, e, ev, from, o)
	if err == nil || o.FromDisk {
		return err
	}
	s, remedy := e.record, "it can start from its disk alone, if you set memory to false"
	if from.Silent && (errors.Is(err, ErrUnresponsive) || errors.Is(err, vmunit.ErrStopped)) {
		err, remedy = ErrPausedSilent, remedy+", with only what it had synced"
		if s.Fallback.Snapshot != "" {
			remedy += fmt.Sprintf(", or go back to its state of %s, with POST /sandboxes/%s/rollback", s.Fallback.At.Format(time.RFC3339), s.ID)
		}
	} else if !errors.Is(err, ErrIncompatible) {
		return err
	}
	return fmt.Errorf("sandbox %s cannot be resumed: %w; %s", s.ID, err, remedy)
}

// PauseOptions says how to pause.
type PauseOptions struct {
	// DiskOnly drops the memory and processes. It needs the guest to answer.
	DiskOnly bool
	// RequireAnswer refuses to pause a guest that does not answer.
	RequireAnswer bool

	// interrupt is for a pause that nobody asked for, and the other two give its reason.
	interrupt, pressure, moving bool
	// answered, if set, is called once the guest has answered.
	answered func()
}

// Pause stores a sandbox and ends its VM. It returns once the sandbox is on disk. If it fails, the sandbox runs on.
func (m *Manager) Pause(ctx context.Context, id string, o PauseOptions) error {
	return m.on(ctx, id, pause, func(ctx context.Context, e *entry) error {
		return m.pauseAndWarm(ctx, e, o)
	})
}

func (m *Manager) pause(ctx context.Context, e *entry, o PauseOptions) (err error) {
	defer observe("pause", e.record.ID, time.Now(), &err)
	e.pausing.Store(true)
	defer e.pausing.Store(false)
	snapshot := ids.New()
	m.collector.Hold(snapshot)
	defer m.collector.Release(snapshot)
	silent, err := e.vm.Capture(ctx, Capture{Snapshot: snapshot, DiskOnly: o.DiskOnly, EvenIfSilent: !o.RequireAnswer, Pausing: true, answered: o.answered})
	printed := make(chan []guest.LogLine, 1)
	if vm := e.vm; err == nil {
		go func() { printed <- vm.Console(ctx) }()
		err = m.engine.Sync(ctx, snapshot)
	}
	if now := time.Now().UTC(); err == nil {
		console := <-printed
		defer timing.Begin(ctx, timing.Fsync)()
		err = m.commit(e, pause, nil, func(s *Sandbox) {
			s.Pause = PauseInfo{DiskOnly: o.DiskOnly, Pressure: o.pressure, Moving: o.moving, RetainedFrom: now}
			if o.interrupt {
				s.Pause.Remaining = max(s.EndAt.Sub(now), time.Second)
			}
			if silent && !s.Saved.Silent {
				s.Fallback = s.lastSaved()
			}
			s.Snapshot, s.Saved, s.EndAt = snapshot, Saved{now, silent}, now
			s.remember(console[max(0, len(console)-maxKeptConsole):]...)
		})
	}
	if err != nil && e.vm.Continue(ctx) == nil {
		return fmt.Errorf("%w; the sandbox is still running", err)
	}
	return err
}

// Kill ends a sandbox and deletes what it has stored.
func (m *Manager) Kill(ctx context.Context, id string) (err error) {
	defer observe("kill", id, time.Now(), &err)
	defer time.AfterFunc(killPatience, func() {
		if _, _, vm := m.lookUp(id); vm != nil {
			vm.Kill()
		}
	}).Stop()
	return m.on(context.WithoutCancel(ctx), id, kill, func(_ context.Context, e *entry) error { return m.kill(e, "killed") })
}

func (m *Manager) kill(e *entry, how string) error {
	return m.commit(e, kill, nil, func(s *Sandbox) { s.Reason = how })
}
