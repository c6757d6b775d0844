package sandbox

import (
	"context"
	"errors"
	"slices"

	"agentenv/internal/admission"
)

// evictor implements admission.Evictor.
type evictor struct{ manager *Manager }

// NewEvictor returns what pauses a manager's sandboxes when the host is short of memory.
func NewEvictor(m *Manager) admission.Evictor { return evictor{m} }

func (v evictor) waiting(s *Sandbox) bool { return s.Pause.Pressure && s.interrupted(v.manager.BootID) }

// Candidates leaves out the sandboxes that are in another operation.
func (v evictor) Candidates() (list []admission.Candidate) {
	for s := range v.manager.Index.Select(Query{States: []State{Running}}) {
		if e, _, vm := v.manager.Registry.lookUp(s.ID); vm != nil && len(e.lock) == 0 {
			list = append(list, admission.Candidate{ID: s.ID, PrivateBytes: vm.Resources.Cost().PrivateBytes})
		}
	}
	return list
}

// Evict skips a guest that does not answer: its memory snapshot might never be resumed.
func (v evictor) Evict(ctx context.Context, id string, answered func()) error {
	var vm *runningVM
	err := v.manager.Registry.withTransition(ctx, id, pause, func(ctx context.Context, e *entry) error {
		vm = e.vm
		return v.manager.pause(ctx, e, PauseOptions{RequireAnswer: true, interrupt: true, pressure: true, answered: answered})
	})
	if err == nil {
		<-vm.Released()
	}
	return err
}

func (v evictor) Evicted() (list []string) {
	waiting := v.manager.Index.List(Query{States: []State{Paused}}, v.waiting)
	slices.SortFunc(waiting, func(a, b Sandbox) int { return a.EndAt.Compare(b.EndAt) })
	for _, s := range waiting {
		list = append(list, s.ID)
	}
	return list
}

func (v evictor) Readmit(ctx context.Context, id string) error {
	m := v.manager
	err := m.Registry.withSandbox(ctx, id, func(ctx context.Context, e *entry) error {
		if !v.waiting(&e.record) {
			return nil
		}
		err := m.resume(ctx, e, StartOptions{Timeout: e.record.Pause.Remaining, noWait: true})
		if err == nil || errors.Is(err, admission.ErrFull) {
			return err
		}
		// From now on only its user or its traffic tries again.
		return errors.Join(err, m.Registry.commit(e, configure, nil, func(s *Sandbox) { s.Pause.Pressure = false }))
	})
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	return err
}
