package sandbox

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"

	"agentenv/internal/guest"
)

// standby has VMs that are restored already, with their users' processes frozen, and wait to become sandboxes.
// They have no records, so a new server process kills them.
type standby struct {
	mu  sync.Mutex
	vms map[string][]*VM // by snapshot
	// taken is told when one has been used.
	taken chan struct{}
}

// StandbyTaken receives after a VM on standby has been used.
func (e *Engine) StandbyTaken() <-chan struct{} { return e.standby.taken }

// Standing counts the VMs on standby.
func (e *Engine) Standing() (n int) {
	e.standby.mu.Lock()
	defer e.standby.mu.Unlock()
	for _, vms := range e.standby.vms {
		n += len(vms)
	}
	return n
}

// TrimStandby kills the VMs on standby beyond the number wanted of each snapshot, and returns how many of each are missing.
func (e *Engine) TrimStandby(wanted map[string]int) (missing map[string]int) {
	s := &e.standby
	s.mu.Lock()
	defer s.mu.Unlock()
	for snapshot, vms := range s.vms {
		vms = slices.DeleteFunc(vms, func(vm *VM) bool { return vm.Life().Err() != nil })
		for ; len(vms) > wanted[snapshot]; vms = vms[1:] {
			vms[0].Kill()
		}
		if s.vms[snapshot] = vms; len(vms) == 0 {
			delete(s.vms, snapshot)
		}
	}
	missing = map[string]int{}
	for snapshot, n := range wanted {
		missing[snapshot] = n - len(s.vms[snapshot])
	}
	return missing
}

// AddStandby restores one more VM from a snapshot that the caller holds. warmUp, if set, gets it thawed, which suits only one without processes.
func (e *Engine) AddStandby(ctx context.Context, snapshot string, warmUp func(context.Context, *guest.Client) error) error {
	vm, err := e.Restore(ctx, Launch{Description: "agentenv standby", Snapshot: snapshot, frozen: warmUp == nil})
	if err != nil {
		return err
	}
	if warmUp != nil {
		if err := vm.Ask(ctx, warmUp); err != nil {
			vm.Kill()
			return err
		}
	}
	e.standby.mu.Lock()
	defer e.standby.mu.Unlock()
	e.standby.vms[snapshot] = append(e.standby.vms[snapshot], vm)
	return nil
}

// takeStandby returns a VM on standby made into the one that l asks for, or nil.
func (e *Engine) takeStandby(ctx context.Context, l Launch) *VM {
	s := &e.standby
	s.mu.Lock()
	vms := s.vms[l.Snapshot]
	if len(vms) == 0 {
		s.mu.Unlock()
		return nil
	}
	vm := vms[0]
	s.vms[l.Snapshot] = vms[1:]
	s.mu.Unlock()
	defer func() {
		select {
		case s.taken <- struct{}{}:
		default:
		}
	}()
	if err := vm.slot.Assign(ctx, l.Description, func() error {
		if err := cmp.Or(e.store.Label(ctx, vm.Name(), l.Sandbox), vm.restrict(l.Egress)); err != nil {
			return err
		}
		return vm.wake(ctx, l)
	}); err != nil {
		slog.Warn("a VM on standby has failed; restoring another", "error", err)
		vm.Kill()
		return nil
	}
	return vm
}
