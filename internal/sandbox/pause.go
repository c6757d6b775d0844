package sandbox

import (
	"context"
	"fmt"
	"time"

	"agentenv/internal/engine"
	"agentenv/internal/guest"
	"agentenv/internal/ids"
	"agentenv/internal/timing"
)

// PauseOptions says how to pause.
type PauseOptions struct {
	// DiskOnly drops the memory and processes. It needs the guest to answer.
	DiskOnly bool
	// RequireAnswer refuses to pause a guest that does not answer.
	RequireAnswer bool

	// interrupt marks a pause that the user did not ask for. pressure or moving may give its reason.
	interrupt, pressure, moving bool
	// asked marks a pause that the team's quota of disk space may refuse. Refusing any other could lose the sandbox.
	asked bool
	// noWarming is for a pause that is not followed by a resume soon.
	noWarming bool
	// answered, if set, is called once the guest has answered.
	answered func()
}

// Pause stores a sandbox and ends its VM. It returns once the sandbox is on disk. If it fails, the sandbox runs on.
func (m *Manager) Pause(ctx context.Context, id string, o PauseOptions) error {
	o.asked = true
	return m.Registry.withTransition(ctx, id, pause, func(ctx context.Context, e *entry) error { return m.pause(ctx, e, o) })
}

func (m *Manager) pause(ctx context.Context, e *entry, o PauseOptions) (err error) {
	defer observe("pause", e.record.ID, time.Now(), &err)
	e.pausing.Store(true)
	defer e.pausing.Store(false)
	vm := e.vm
	if !o.pressure {
		vm.settle(ctx, m.History, e.record, settleLimit)
	}
	first := e.record.Snapshot == ""
	if err := m.storePause(ctx, e, o); err != nil {
		if vm.Continue(ctx) != nil {
			return err
		}
		return fmt.Errorf("%w; the sandbox is still running", err)
	}
	if s := e.record; first && s.ParentID != "" { // a fork does not sync its snapshot, of which only the manifest is left to write by now
		m.Registry.work.Go(func() { _ = m.Launcher.Engine.Sync(ctx, s.Start) })
	}
	if !o.DiskOnly && !o.interrupt && !o.noWarming {
		m.Warmer.warmAfter(vm.Released(), e.record)
	}
	return nil
}

// storePause captures the VM, syncs the snapshot and commits the record. After a failure the VM may be stopped.
func (m *Manager) storePause(ctx context.Context, e *entry, o PauseOptions) error {
	vm, snapshot := e.vm, m.Holds.Hold(ids.New())
	defer snapshot.Close()
	capture := engine.CaptureOptions{Snapshot: snapshot.ID(), DiskOnly: o.DiskOnly, AllowUnresponsive: !o.RequireAnswer, Pausing: true, Answered: o.answered}
	if o.asked {
		capture.Admit = m.Admission.CaptureGate(e.record.Team)
	}
	if capture.Admit != nil && m.Holds.Count(e.record.Snapshot) == 1 { // only the record has it
		capture.Replaces = e.record.Snapshot
	}
	unresponsive, err := vm.Capture(ctx, capture)
	if err != nil {
		return err
	}
	printed := make(chan []guest.LogLine, 1)
	go func() { printed <- vm.Console(ctx) }()
	if err := m.Launcher.Engine.Sync(ctx, snapshot.ID()); err != nil {
		return err
	}
	now, console := time.Now().UTC(), <-printed
	defer timing.Begin(ctx, timing.Fsync)()
	return m.Registry.commit(e, pause, nil, func(s *Sandbox) {
		s.Pause = PauseInfo{DiskOnly: o.DiskOnly, Pressure: o.pressure, Moving: o.moving, RetainedFrom: now}
		if o.interrupt {
			s.Pause.Remaining = max(s.EndAt.Sub(now), time.Second)
		}
		// This snapshot may never resume, so the last one that can is kept.
		if unresponsive && !s.Saved.Unresponsive {
			s.Fallback = s.lastSaved()
		}
		s.Snapshot, s.Saved = snapshot.ID(), Saved{At: now, Unresponsive: unresponsive}
		s.EndAt = now
		s.remember(console[max(0, len(console)-maxKeptConsole):]...)
	})
}
