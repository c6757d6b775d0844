package engine

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"agentenv/internal/byterange"
	"agentenv/internal/guest"
	"agentenv/snapshots"
	"agentenv/vmunit"
)

const (
	// Pages are dropped in whole free parts of aligned chunks, and in at most maxDrops calls while the guest is stopped once.
	dropChunk = 2 << 20
	maxDrops  = 1024
	// askLimit is how long work that nobody has asked for waits for the agent.
	askLimit = 5 * time.Second
)

// Resources is what a VM takes of the host, and the ways to make that less.
type Resources struct {
	vm *VM
	// report is the agent's latest, or nil if this process has not had one. Its memmap never changes.
	report atomic.Pointer[guest.Frozen]
	// fromBlank says that the VM's memory may still have what a boot has freed.
	fromBlank bool
}

// Cost is vmunit.Slot.Cost.
func (r *Resources) Cost() vmunit.Cost { return r.vm.slot.Cost() }

// SetCPUWeight is vmunit.Slot.SetCPUWeight.
func (r *Resources) SetCPUWeight(ctx context.Context, weight int) error {
	return r.vm.slot.SetCPUWeight(ctx, weight)
}

// Sleep is vmunit.Slot.Sleep.
func (r *Resources) Sleep(ctx context.Context) error { return r.vm.slot.Sleep(ctx) }

// freePages returns the pages that the guest has freed, or with onlyOwn those of them that take memory of the host.
func (r *Resources) freePages(onlyOwn bool) (byterange.Set, error) {
	report := r.report.Load()
	if report == nil || report.Memmap == nil {
		return nil, nil
	}
	memory, err := r.vm.slot.OpenMemory()
	if errors.Is(err, vmunit.ErrNotMapped) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer memory.Close()
	free, err := report.Memmap.Free(memory, memory.All().Bytes(), r.fromBlank)
	if err != nil || !onlyOwn {
		return free, err
	}
	return memory.Changed(free)
}

// Freed estimates which of the host's pages the guest has freed. It does not stop the guest.
func (r *Resources) Freed(ctx context.Context) (byterange.Set, error) {
	if r.report.Load() == nil {
		ctx, cancel := context.WithTimeout(ctx, askLimit)
		defer cancel()
		found, err := r.vm.agent.Memmap(ctx)
		if err != nil {
			return nil, err
		}
		r.report.Store(&guest.Frozen{Memmap: found})
	}
	return r.freePages(true)
}

// Release stops the guest's CPUs for a moment, and gives the host those of some pages that are really free.
// No capture may be under way meanwhile. If this process dies, the next one continues the VM as it would after a capture.
func (r *Resources) Release(ctx context.Context, pages byterange.Set) error {
	vm := r.vm
	ctx, cancel := context.WithTimeout(ctx, vmmLimit)
	defer cancel()
	err := vm.stopCPUs(ctx)
	var free byterange.Set
	if err == nil {
		free, err = r.freePages(false)
	}
	if err == nil {
		err = orFault(vm.slot.Drop(pages.Outer(dropChunk).Intersect(free).Largest(maxDrops)), atDropped)
	}
	return errors.Join(err, vm.startCPUs(ctx))
}

// CorrectClock makes up for a Release, during which the guest's clock may have stood still.
func (r *Resources) CorrectClock(ctx context.Context) error {
	return r.vm.callWithin(ctx, askLimit, r.vm.agent.SetClock)
}

// leaveOutFreePages is for a capture that has stopped the CPUs. If it fails, the capture only stores more.
func (r *Resources) leaveOutFreePages(ctx context.Context) {
	free, err := r.freePages(false)
	if err == nil && free != nil {
		err = r.vm.engine.Store.LeaveOut(ctx, snapshots.Free{Slot: r.vm.Name(), Memory: free.Largest(guest.MaxFreeRanges)})
	}
	if err != nil {
		slog.Warn("a capture includes the guest's free pages", "slot", r.vm.Name(), "error", err)
	}
}

// leaveOutFreeBlocks is for a capture whose guest still runs. If it fails, the capture only stores more.
func (r *Resources) leaveOutFreeBlocks(ctx context.Context) {
	vm := r.vm
	parts, err := vm.engine.Store.DiskParts(ctx, vm.Name())
	free := snapshots.Free{Slot: vm.Name()}
	if err == nil && parts != nil {
		err = vm.callWithin(ctx, vm.engine.GuestTimeout, func(ctx context.Context) (err error) {
			free.Disk, err = vm.agent.FreeBlocks(ctx, parts)
			return err
		})
	}
	if err == nil {
		err = vm.engine.Store.LeaveOut(ctx, free)
	}
	if err != nil {
		slog.Warn("a capture includes the guest's deleted files", "slot", vm.Name(), "error", err)
	}
}
