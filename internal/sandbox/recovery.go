package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"time"

	"agentenv/internal/collector"
	"agentenv/internal/records"
	"agentenv/vmunit"
)

var errHostRestarted = errors.New("the host went down while it was running")

// AnyOnRecord reports whether there are sandboxes, whose deadlines need a server.
func AnyOnRecord(db *records.DB) (bool, error) {
	all, err := Table(db).All()
	return len(all) > 0, err
}

// RunningSlots returns the slots that the records say are in use, which a new pool must keep.
func RunningSlots(db *records.DB) ([]string, error) {
	all, err := Table(db).All()
	var slots []string
	for _, s := range all {
		if s.State == Running {
			slots = append(slots, s.Slot)
		}
	}
	return slots, err
}

// recover takes up a record that an earlier process wrote. One that says "running" is believed only if its VM is found.
func (m *Manager) recover(record Sandbox) {
	r, e := m.Registry, newLockedEntry(record)
	if record.State != Running {
		defer e.unlock()
		r.apply(e, record, nil)
		return
	}
	vm, err := m.adopt(record)
	r.apply(e, record, vm)
	if err != nil {
		defer e.unlock()
		r.markLost(e, err)
		return
	}
	if vm.Life().Err() != nil {
		defer e.unlock()
		r.noticeLoss(e)
		return
	}
	// The earlier process may have died in a capture or a change of rules. Operations wait for this repair; traffic does not.
	r.work.Go(func() {
		defer e.unlock()
		// A node of a cluster does not know yet which volumes there are.
		if err := errors.Join(vm.SetEgress(m.EgressOf(record)), vm.ServeVolumes(m.linksOf(record, true)), vm.Continue(context.Background())); err != nil {
			slog.Warn("cannot adopt a VM", "sandbox_id", record.ID, "error", err)
			return
		}
		slog.Info("sandbox adopted by a new server process", "sandbox_id", record.ID)
	})
}

func (m *Manager) adopt(record Sandbox) (*runningVM, error) {
	vm, err := m.Launcher.Engine.Adopt(record.Slot)
	if record.Boot != m.BootID {
		if err == nil { // only its folder is left
			vm.Kill()
		}
		return nil, errHostRestarted
	}
	if err != nil {
		return nil, err
	}
	return &runningVM{VM: vm, grant: m.Admission.Adopt(record.Team, record.Load())}, nil
}

// watch records the loss of a VM that ends by itself, and wakes the collector after any VM has ended.
func (r *Registry) watch(id string, vm *runningVM) {
	select {
	case <-vm.Life().Done():
	case <-r.stopping:
		return
	}
	if _, _, current := r.lookUp(id); current == vm {
		// Any operation notices the loss. An empty one fails only if the sandbox or the server is going anyway.
		_ = r.withSandbox(context.Background(), id, func(context.Context, *entry) error { return nil })
	}
	select {
	case <-vm.Released():
		r.holds.Wake()
	case <-r.stopping:
	}
}

// noticeLoss marks a sandbox as lost if its VM has died, and reports whether it has.
func (r *Registry) noticeLoss(e *entry) bool {
	if e.vm == nil || e.vm.Life().Err() == nil {
		return false
	}
	r.markLost(e, context.Cause(e.vm.Life()))
	return true
}

// markLost records the loss, with the VM's disk if the store still has that.
func (r *Registry) markLost(e *entry, cause error) {
	var disk *collector.Hold
	if e.vm != nil {
		var err error
		if disk, err = e.vm.SalvageDisk(context.Background()); err != nil {
			slog.Info("the disk of a lost sandbox cannot be kept", "sandbox_id", e.record.ID, "error", err)
		}
	}
	defer disk.Close()
	_ = r.commit(e, lose, nil, func(s *Sandbox) { // a loss always commits
		s.Reason = strings.TrimPrefix(cause.Error(), vmunit.ErrStopped.Error()+": ")
		s.EndAt = time.Now().UTC()
		if disk != nil {
			s.Fallback = s.RollbackTarget()
			s.Snapshot, s.Saved = disk.ID(), Saved{At: s.EndAt, Salvaged: true}
		}
	})
}
