package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"agentenv/internal/byterange"
	"agentenv/internal/guest"
	"agentenv/internal/timing"
	"agentenv/snapshots"
	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

// RestoreOptions says how to start a VM.
type RestoreOptions struct {
	// Description is what the VM's unit is called.
	Description string
	// Sandbox and Team are set if the VM is a sandbox.
	Sandbox, Team string
	Snapshot      string
	// Env is added to the guest's variables.
	Env map[string]string
	// Egress is in force before the guest runs.
	Egress network.Egress
	Links  Links
	// WasUnresponsive says that the guest did not answer when it was captured.
	WasUnresponsive bool

	// shape is the size to go on with. If it is zero, the guest keeps the size that it has.
	shape      Shape
	drives     *drives // set if the snapshot is a blank
	stayFrozen bool    // leaves the user's processes frozen
}

// drives is the content to put behind a blank's drives.
type drives struct {
	image   string
	disk    string // a snapshot, or empty for a new disk
	diskMiB int
	// grown says that the filesystem on that disk is smaller than diskMiB.
	grown bool
}

// Restore starts a VM from a snapshot, and returns once its guest has answered.
func (e *Engine) Restore(ctx context.Context, o RestoreOptions) (*VM, error) {
	platform, err := e.Describe(ctx, o.Snapshot)
	if err != nil {
		return nil, err
	}
	return e.restore(ctx, o, platform)
}

func (e *Engine) restore(ctx context.Context, o RestoreOptions, platform snapshots.Platform) (*VM, error) {
	identity, err := e.Identity(ctx)
	if err != nil {
		return nil, err
	}
	if platform.VMM != identity.VMM {
		return nil, otherVMMError(platform, identity)
	}
	if err := identity.CheckCPU(IdentityOf(platform)); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrIncompatible, err)
	}
	a := snapshots.Attachment{Sandbox: o.Sandbox, Team: o.Team, Snapshot: o.Snapshot, Platform: platform, WriteOpens: identity.Emulated, Patchable: e.canPatch(identity)}
	if d := o.drives; d != nil {
		a.Disk = d.disk
		a.Platform.Image = d.image
		a.Platform.DiskMiB = d.diskMiB
	}
	vm, err := e.load(ctx, o, a)
	if errors.Is(err, vmunit.ErrPatch) && ctx.Err() == nil {
		slog.Warn("resumed sandboxes will not share their memory for a while", "error", err)
		e.patchFailedAt.Store(new(time.Now()))
		a.Patchable = false
		vm, err = e.load(ctx, o, a)
	}
	if errors.Is(err, vmunit.ErrNoVersion) {
		return nil, otherVMMError(platform, identity)
	}
	return vm, err
}

func otherVMMError(p snapshots.Platform, host vmunit.Identity) error {
	return fmt.Errorf("%w: it was taken by %s %s, and this host has %s %s", ErrIncompatible, p.VMM, p.VMMVersion, host.VMM, host.Version)
}

// canPatch is false for QEMU, which would take every patched page for one that its guest has changed.
func (e *Engine) canPatch(identity vmunit.Identity) bool {
	failedAt := e.patchFailedAt.Load()
	return !identity.Emulated && (failedAt == nil || time.Since(*failedAt) > patchBackoff)
}

// load has the store push the working set into the page cache while the VMM loads the snapshot.
func (e *Engine) load(ctx context.Context, o RestoreOptions, a snapshots.Attachment) (*VM, error) {
	size := sizeOf(a.Platform)
	if o.shape.Resizable() {
		size = o.shape.size()
	}
	return e.start(ctx, o.Description, size, a, func(ctx context.Context, vm *VM, attached snapshots.Attached) error {
		vm.Resources.fromBlank = o.drives != nil
		warmed := sync.OnceValue(func() error { return e.Store.Warm(ctx, vm.Name(), attached) })
		go func() { _ = warmed() }()
		err := vm.connect(o)
		if err == nil {
			err = orFault(vm.loadSnapshot(ctx, sizeOf(a.Platform), attached.Patch, warmed), atLoaded)
		}
		// If both fail, the store's error says more about what is wrong with the snapshot.
		if err := warmed(); err != nil {
			return err
		}
		if err == nil {
			err = vm.wake(ctx, o)
		}
		return vm.slot.Explain(err)
	})
}

// Warm puts a paused snapshot's working set in the page cache, ahead of its resume.
func (e *Engine) Warm(ctx context.Context, snapshot string) error {
	identity, err := e.Identity(ctx)
	if err != nil {
		return err
	}
	return e.Store.Prepare(ctx, snapshots.Attachment{Snapshot: snapshot, WriteOpens: identity.Emulated, Patchable: e.canPatch(identity)})
}

func (vm *VM) loadSnapshot(ctx context.Context, size vmunit.Size, parts []byterange.Range, warmed func() error) error {
	defer timing.Begin(ctx, timing.VMM)()
	if len(parts) == 0 {
		return vm.slot.Load(ctx, size)
	}
	// The kernel reads a page before it is written over. If the cache lacks them, the store would read each one twice.
	patch := vmunit.Patch{Path: vm.engine.Store.PatchPath(vm.Name()), Parts: parts, Wait: func() { _ = warmed() }}
	patching, err := vm.slot.LoadPatched(ctx, size, patch)
	timing.Add(ctx, timing.VMM, -patching) // that time is the server's own
	return err
}

// connect readies the network of a new slot, before the guest's processes run.
func (vm *VM) connect(o RestoreOptions) error {
	if err := vm.ServeVolumes(o.Links); err != nil || o.Egress.IsDefault() {
		return err
	}
	return vm.SetEgress(o.Egress)
}

func (vm *VM) wake(ctx context.Context, o RestoreOptions) error {
	limit := vm.engine.GuestTimeout
	// A guest that was too busy to answer still is, so it gets longer. Unlike a halted one, its kernel accepts connections.
	if o.WasUnresponsive {
		if err := vm.callWithin(ctx, limit, vm.probeKernel); err != nil {
			return err
		}
		limit = vm.engine.slowTimeout()
	}
	wake := guest.Wake{Env: o.Env, Volumes: o.Links.Volumes, StayFrozen: o.stayFrozen}
	if o.shape.Resizable() {
		limit = vm.engine.slowTimeout()
		wake.Spare = &guest.Spare{CPUs: o.shape.Machine().VCPUs - o.shape.VCPUs, MemoryMiB: o.shape.Machine().MemoryMiB - o.shape.MemoryMiB}
	}
	err := vm.callWithin(ctx, limit, func(ctx context.Context) error { return orFault(vm.agent.Wake(ctx, wake), atWoken) })
	if err != nil || o.drives != nil { // a blank has no root yet
		return err
	}
	return o.Links.attach(ctx, vm)
}

func (vm *VM) probeKernel(ctx context.Context) error {
	conn, err := vm.Dial(ctx, guest.ControlPort)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrUnresponsive, err)
	}
	return conn.Close()
}
