package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"agentenv/internal/collector"
	"agentenv/internal/guest"
	"agentenv/internal/ids"
	"agentenv/internal/pace"
	"agentenv/internal/timing"
	"agentenv/snapshots"
)

// CaptureOptions says what to store of a VM.
type CaptureOptions struct {
	Snapshot string
	// DiskOnly leaves out the memory, after flushing the guest's cache.
	DiskOnly bool
	// AllowUnresponsive goes ahead with a capture of memory when the guest does not answer.
	AllowUnresponsive bool
	// Pausing says that the VM will not go on, which entitles the capture to the disk's reserve.
	Pausing bool
	// Answered, if set, is called once the guest has frozen its processes.
	Answered func()
	// Admit, if set, can refuse the bytes by which the capture makes the store grow. Otherwise its done is called after the commit.
	Admit func(ctx context.Context, bytes int64) (done func(), err error)
	// Replaces is snapshots.Growth.Replaces.
	Replaces string
}

// Capture stores the VM's changes as a snapshot that can be restored at once and is durable after Sync.
// Whether it succeeds or not, the VM is left stopped, for Continue or Kill.
func (vm *VM) Capture(ctx context.Context, o CaptureOptions) (unresponsive bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, vmmLimit)
	defer cancel()
	if err := vm.capture(ctx, o); err != nil {
		return false, fmt.Errorf("capture the VM: %w", vm.slot.Explain(err))
	}
	return vm.unresponsive, nil
}

func (vm *VM) capture(ctx context.Context, o CaptureOptions) error {
	store, slot := vm.engine.Store, vm.Name()
	full, err := store.BeginCapture(ctx, snapshots.Begin{Slot: slot, Pausing: o.Pausing, DiskOnly: o.DiskOnly})
	if err != nil {
		return err
	}
	err = vm.freezeAndSave(ctx, o, full)
	if err == nil && o.Admit != nil {
		var done func()
		if done, err = vm.engine.admit(ctx, slot, o); err == nil {
			defer done()
		}
	}
	if err != nil {
		// If a write has failed, the store's error says why, and the VMM's does not.
		return cmp.Or(store.AbortCapture(context.WithoutCancel(ctx), slot), err)
	}
	added, err := store.CommitCapture(ctx, snapshots.Commit{Slot: slot, Snapshot: o.Snapshot, DiskOnly: o.DiskOnly})
	slog.Debug("captured", "slot", slot, "snapshot", o.Snapshot, "full", full, "memory_bytes", added.MemoryBytes, "disk_bytes", added.DiskBytes)
	return orFault(err, atCommitted)
}

func (e *Engine) admit(ctx context.Context, slot string, o CaptureOptions) (done func(), err error) {
	bytes, err := e.Store.Growth(ctx, snapshots.Growth{Slot: slot, Replaces: o.Replaces})
	if err != nil {
		return nil, err
	}
	return o.Admit(ctx, bytes)
}

func (vm *VM) freezeAndSave(ctx context.Context, o CaptureOptions, full bool) error {
	report, err := vm.freeze(ctx)
	if err != nil && (o.DiskOnly || !o.AllowUnresponsive) {
		return err
	}
	if err == nil && o.Answered != nil {
		o.Answered()
	}
	if err := atFrozen.Reach(); err != nil {
		return err
	}
	if vm.engine.Reclaim && report.DiskFreed {
		vm.Resources.leaveOutFreeBlocks(ctx)
	}
	if o.DiskOnly {
		return vm.callWithin(ctx, vm.engine.slowTimeout(), vm.agent.Flush)
	}
	if err := orFault(vm.stopCPUs(ctx), atStopped); err != nil {
		return err
	}
	if vm.engine.Reclaim {
		vm.Resources.leaveOutFreePages(ctx)
	}
	defer timing.Begin(ctx, timing.VMM)()
	return orFault(vm.slot.Save(ctx, full), atSaved)
}

func (vm *VM) stopCPUs(ctx context.Context) error {
	defer timing.Begin(ctx, timing.VMM)()
	vm.reach.resumedAt.Store(stoppedNow)
	return vm.slot.Pause(ctx)
}

// startCPUs kills a VM that cannot be started again.
func (vm *VM) startCPUs(ctx context.Context) error {
	// A VMM takes one call at a time, so this also waits for a save that is still being written.
	if err := timing.Of(ctx, timing.VMM, func() error { return vm.slot.Resume(ctx) }); err != nil {
		err = vm.slot.Explain(err)
		vm.slot.KillBecause(fmt.Sprintf("its CPUs could not be started again: %v", err))
		return err
	}
	vm.reach.resumedAt.Store(time.Now().UnixNano())
	return nil
}

// freeze stops the user's processes. Any failure counts as ErrUnresponsive.
func (vm *VM) freeze(ctx context.Context) (report guest.Frozen, err error) {
	token := ids.New()
	vm.freezeToken.Store(&token)
	err = vm.callWithin(ctx, vm.engine.GuestTimeout, func(ctx context.Context) (err error) {
		report, err = vm.agent.Freeze(ctx, token)
		return err
	})
	vm.unresponsive = err != nil
	if err == nil {
		vm.Resources.report.Store(&report)
	} else if !errors.Is(err, ErrUnresponsive) {
		err = fmt.Errorf("%w: %w", ErrUnresponsive, err)
	}
	return report, err
}

// Save captures the VM as a new, durable snapshot, and returns that held. The VM is left stopped.
func (vm *VM) Save(ctx context.Context, diskOnly bool) (*collector.Hold, error) {
	return vm.engine.newSnapshot(ctx, func(id string) error {
		_, err := vm.Capture(ctx, CaptureOptions{Snapshot: id, DiskOnly: diskOnly})
		return err
	})
}

// SalvageDisk makes a durable snapshot of the disk of a VM that has ended and lingers, and returns that held.
func (vm *VM) SalvageDisk(ctx context.Context) (*collector.Hold, error) {
	ctx, cancel := context.WithTimeout(ctx, vmmLimit)
	defer cancel()
	return vm.engine.newSnapshot(ctx, func(id string) error {
		_, err := vm.engine.Store.CommitCapture(ctx, snapshots.Commit{Slot: vm.Name(), Snapshot: id, DiskOnly: true})
		return err
	})
}

// newSnapshot has capture make a snapshot under a new ID, and returns that durable and held.
func (e *Engine) newSnapshot(ctx context.Context, capture func(id string) error) (*collector.Hold, error) {
	snapshot := e.Holds.Hold(ids.New())
	err := capture(snapshot.ID())
	if err == nil {
		err = e.Sync(ctx, snapshot.ID())
	}
	if err != nil {
		snapshot.Close()
		return nil, err
	}
	return snapshot, nil
}

// Continue lets the VM run on after a capture, however far that got and whichever process began it.
// A VM that cannot be started again is killed.
func (vm *VM) Continue(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, vmmLimit)
	defer cancel()
	if err := vm.startCPUs(ctx); err != nil {
		return err
	}
	token := vm.freezeToken.Load()
	if token == nil { // the VM is adopted, and an earlier process may have left a capture open
		_ = vm.engine.Store.AbortCapture(ctx, vm.Name()) // any error belongs to that capture
	}
	defer timing.Begin(ctx, timing.Guest)()
	if vm.unresponsive || vm.thaw(token) != nil {
		go vm.keepThawing(token)
	}
	return nil
}

func (vm *VM) thaw(token *string) error {
	name := *cmp.Or(token, new(string))
	return vm.callWithin(vm.Life(), vm.engine.GuestTimeout, func(ctx context.Context) error { return vm.agent.Thaw(ctx, name) })
}

// keepThawing makes sure that a guest which was too busy to answer does not stay frozen.
// It ends with the VM or at its next capture.
func (vm *VM) keepThawing(token *string) {
	for pace.Sleep(vm.Life(), time.Second) {
		if vm.freezeToken.Load() != token || vm.thaw(token) == nil {
			return
		}
	}
}
