package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"
)

const (
	// The host's memory is looked at more often once it is within four times the floor.
	calmPoll, tensePoll = time.Second, 100 * time.Millisecond
	// worthPausing is the least memory of its own that a sandbox is paused for.
	worthPausing = 32 << 20
)

// RelievePressure pauses the largest sandboxes while the host has under half its floor of memory available, before the OOM
// killer would act, and resumes them once it has twice the floor. Traffic resumes one sooner. It returns when ctx ends.
func (m *Manager) RelievePressure(ctx context.Context) {
	for waiting := true; ; {
		host := m.admission.memory()
		var err error
		var acted bool
		floor, wait := m.admission.floorMiB(host), calmPoll
		switch {
		case host.AvailableMiB < floor/2:
			acted, err = m.shed(ctx)
			waiting = true
		case host.AvailableMiB >= 2*floor && waiting:
			acted, err = m.takeBack(ctx)
			waiting = acted
		}
		if err != nil && !errors.Is(err, ErrNotFound) && !errors.Is(err, ErrFull) && ctx.Err() == nil {
			slog.Warn("cannot pause or resume a sandbox for the host's memory", "error", err)
		}
		if err == nil && (acted || host.AvailableMiB < 4*floor) {
			wait = tensePoll
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return
		}
	}
}

// shed pauses the sandbox that has the most memory of its own, of those that are not in another operation.
func (m *Manager) shed(ctx context.Context) (bool, error) {
	vms := map[string]machine{}
	m.mu.RLock()
	for e := range m.running {
		if len(e.turn) == 0 {
			vms[e.record.ID] = e.vm
		}
	}
	m.mu.RUnlock()
	victim, most := "", int64(worthPausing)
	for id, vm := range vms {
		if bytes := vm.PrivateBytes(); bytes > most {
			victim, most = id, bytes
		}
	}
	if victim == "" {
		return false, nil
	}
	// Only one that answers, since it could not be resumed otherwise.
	err := m.Pause(ctx, victim, PauseOptions{RequireAnswer: true, interrupt: true, pressure: true})
	if err == nil {
		<-vms[victim].Released()
	}
	return true, err
}

// takeBack resumes the sandbox that has waited longest, and reports whether there was one.
func (m *Manager) takeBack(ctx context.Context) (bool, error) {
	shed := func(s *Sandbox) bool { return s.Pause.Pressure && s.interrupted() }
	waiting := m.List(shed)
	if waiting == nil {
		return false, nil
	}
	first := slices.MinFunc(waiting, func(a, b Sandbox) int { return a.EndAt.Compare(b.EndAt) })
	return true, m.during(ctx, first.ID, func(ctx context.Context, e *entry) error {
		if !shed(&e.record) {
			return nil
		}
		err := m.resume(ctx, e, ConnectOptions{Timeout: e.record.Pause.Remaining})
		if err != nil && !errors.Is(err, ErrFull) { // it must not hold up the others
			err = errors.Join(err, m.commit(e, configure, nil, func(s *Sandbox) { s.Pause.Pressure = false }))
		}
		return err
	})
}

// HasSpareMemory reports whether the host can afford VMs that nobody has asked for yet.
func (m *Manager) HasSpareMemory() bool {
	host := m.admission.memory()
	return host.AvailableMiB >= 2*m.admission.floorMiB(host)
}
