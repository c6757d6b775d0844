package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"agentenv/internal/admission"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/guest"
)

// Present returns a sandbox as it is now, for reading its files: either its VM, or a snapshot that the caller must close.
// With still it is always a snapshot, whose files do not change while they are read.
func (m *Manager) Present(ctx context.Context, id string, still bool) (s Sandbox, vm *engine.VM, saved *collector.Hold, err error) {
	err = m.Registry.withSandbox(ctx, id, func(_ context.Context, e *entry) error {
		switch s = e.record; {
		case e.vm != nil:
			vm = e.vm.VM
		case s.Snapshot == "":
			return s.missing(id)
		default:
			saved, s.Shape = m.Holds.Hold(s.Snapshot), *cmp.Or(s.Saved.Shape, &s.Shape)
		}
		return nil
	})
	if vm == nil {
		return s, nil, saved, err
	}
	err = vm.Call(ctx, guest.CanInspect)
	old := errors.Is(err, guest.ErrOldAgent)
	if !old && (err != nil || !still) {
		return s, vm, nil, err
	}
	c, err := m.capture(ctx, id, CaptureOptions{DiskOnly: old, AllowPaused: true})
	return c.source, nil, c.snapshot, err
}

// ofPause is capture for a paused sandbox, which has its snapshot already.
func (m *Manager) ofPause(ctx context.Context, e *entry, diskOnly bool) (*collector.Hold, error) {
	s := e.record
	switch {
	case s.Saved.Unresponsive:
		return nil, fmt.Errorf("sandbox %s cannot be copied: %w; resume it first", s.ID, ErrPausedUnresponsive)
	case !diskOnly || s.Pause.DiskOnly:
		return m.Holds.Hold(s.Snapshot), nil
	}
	grant, err := m.Admission.Admit(ctx, admission.Request{Team: s.Team, Load: s.Load()})
	if err != nil {
		return nil, err
	}
	defer grant.Close()
	return m.Launcher.FlushedDisk(ctx, engine.RestoreOptions{Team: s.Team, Snapshot: s.Snapshot})
}
