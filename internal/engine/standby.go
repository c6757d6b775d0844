package engine

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"

	"agentenv/internal/guest"
	"agentenv/internal/pace"
	"agentenv/snapshots"
)

// Standby has the VMs of the pools. They are restored already, with their users' processes frozen, and wait to become sandboxes.
// They have no records, so a new server process kills them.
type Standby struct {
	engine *Engine
	taken  pace.Signal

	mu  sync.Mutex
	vms map[string][]*VM // by snapshot
}

// NewStandby returns an empty one.
func NewStandby(engine *Engine) *Standby {
	return &Standby{engine: engine, taken: pace.NewSignal(), vms: map[string][]*VM{}}
}

// Taken receives after a VM has been used.
func (s *Standby) Taken() <-chan struct{} { return s.taken }

// Count returns the number of VMs on standby.
func (s *Standby) Count() (n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, vms := range s.vms {
		n += len(vms)
	}
	return n
}

// Trim kills the VMs beyond the number wanted of each snapshot, and returns how many of each are missing.
func (s *Standby) Trim(wanted map[string]int) (missing map[string]int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for snapshot, vms := range s.vms {
		vms = slices.DeleteFunc(vms, func(vm *VM) bool { return vm.Life().Err() != nil })
		for ; len(vms) > wanted[snapshot]; vms = vms[1:] {
			vms[0].Kill()
		}
		s.vms[snapshot] = vms
		if len(vms) == 0 {
			delete(s.vms, snapshot)
		}
	}
	missing = map[string]int{}
	for snapshot, n := range wanted {
		missing[snapshot] = n - len(s.vms[snapshot])
	}
	return missing
}

// Add restores one more VM from a snapshot that the caller holds. If warmUp is set, the guest
// is thawed and passed to it, which suits only a snapshot without processes of the user's.
func (s *Standby) Add(ctx context.Context, snapshot string, warmUp func(context.Context, *guest.Client) error) error {
	vm, err := s.engine.Restore(ctx, RestoreOptions{Description: "agentenv standby", Snapshot: snapshot, stayFrozen: warmUp == nil})
	if err != nil {
		return err
	}
	if warmUp != nil {
		if err := vm.Call(ctx, warmUp); err != nil {
			vm.Kill()
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.vms[snapshot] = append(s.vms[snapshot], vm)
	return nil
}

// take makes a VM on standby into the one that o asks for. It returns nil if there is none.
func (s *Standby) take(ctx context.Context, o RestoreOptions) *VM {
	vm := s.pop(o.Snapshot)
	if vm == nil {
		return nil
	}
	defer s.taken.Notify()
	if o.shape.Resizable() {
		vm.slot.Resize(o.shape.size())
	}
	err := vm.slot.Assign(ctx, o.Description, func() error {
		if err := cmp.Or(s.engine.Store.Label(ctx, snapshots.Attachment{Slot: vm.Name(), Sandbox: o.Sandbox, Team: o.Team}), vm.connect(o)); err != nil {
			return err
		}
		return vm.wake(ctx, o)
	})
	if err != nil {
		slog.Warn("a VM on standby has failed; restoring another", "error", err)
		vm.Kill()
		return nil
	}
	return vm
}

func (s *Standby) pop(snapshot string) *VM {
	s.mu.Lock()
	defer s.mu.Unlock()
	vms := s.vms[snapshot]
	if len(vms) == 0 {
		return nil
	}
	s.vms[snapshot] = vms[1:]
	return vms[0]
}
