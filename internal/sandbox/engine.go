package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"

	"agentenv/internal/guest"
	"agentenv/internal/timing"
	"agentenv/snapshots"
	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

const (
	// vmmLimit bounds a call to a VMM or the store. It has to cover a full capture of the largest guest.
	vmmLimit = 10 * time.Minute
	// patchRest is how long no patch is tried after one has failed, as all do where the host forbids ptrace.
	patchRest = 10 * time.Minute
)

// Engine joins slots, the store and the agent into the two operations that everything is made of: restore and capture.
type Engine struct {
	// Adopt, if set before any operation, brings a snapshot that the store lacks from the bucket.
	Adopt func(ctx context.Context, snapshot string) error

	pool  *vmunit.Pool
	store *snapshots.Client
	// guestLimit is how long a guest gets to answer.
	guestLimit time.Duration
	// starting bounds the VMs that start at once, so that a burst queues instead of timing out together.
	starting *semaphore.Weighted
	standby  standby
	// patchFailed is when a VMM's memory last could not be patched.
	patchFailed atomic.Pointer[time.Time]
}

// NewEngine returns an engine that waits up to guestLimit for each answer from a guest.
func NewEngine(pool *vmunit.Pool, store *snapshots.Client, guestLimit time.Duration) *Engine {
	return &Engine{
		pool: pool, store: store, guestLimit: guestLimit, starting: semaphore.NewWeighted(int64(2 * runtime.NumCPU())),
		standby: standby{vms: map[string][]*VM{}, taken: make(chan struct{}, 1)},
	}
}

// Identity returns the VMM that this host runs.
func (e *Engine) Identity(ctx context.Context) (vmunit.Identity, error) {
	identity, err := e.pool.Probe(ctx)
	if err != nil {
		err = fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return identity, err
}

// ProbeAgain makes new VMs run on a VMM that has just been installed.
func (e *Engine) ProbeAgain(ctx context.Context) error { return e.pool.ProbeAgain(ctx) }

// Launch says how to start a VM.
type Launch struct {
	// Description is what the VM's unit is called.
	Description string
	// Sandbox is the ID of the sandbox that the VM is, if it is one.
	Sandbox  string
	Snapshot string
	// Env is added to the guest's variables.
	Env map[string]string
	// Egress is in force before the guest runs.
	Egress network.Egress

	behind *drives // for a blank snapshot
	frozen bool    // leaves the user's processes frozen
	silent bool    // the guest did not answer when it was captured
}

// drives is what to put behind a blank's drives.
type drives struct {
	image   string
	disk    string // a snapshot, or empty for a new disk
	diskMiB int
}

// Describe returns what a snapshot that the caller holds was taken of. Afterwards the store has it, and the image service its images.
func (e *Engine) Describe(ctx context.Context, snapshot string) (snapshots.Platform, error) {
	machine, err := e.store.Describe(ctx, snapshot)
	if !errors.Is(err, fs.ErrNotExist) || e.Adopt == nil {
		return machine, err
	}
	if err := e.Adopt(ctx, snapshot); err != nil {
		return machine, err
	}
	return e.store.Describe(ctx, snapshot)
}

// Restore starts a VM from a snapshot and returns it awake.
func (e *Engine) Restore(ctx context.Context, l Launch) (*VM, error) {
	machine, err := e.Describe(ctx, l.Snapshot)
	if err != nil {
		return nil, err
	}
	return e.restore(ctx, l, machine)
}

func (e *Engine) restore(ctx context.Context, l Launch, machine snapshots.Platform) (*VM, error) {
	identity, err := e.Identity(ctx)
	if err != nil {
		return nil, err
	}
	incompatible := func() error {
		return fmt.Errorf("%w: it was taken by %s %s, and this host has %s %s", ErrIncompatible, machine.VMM, machine.VMMVersion, identity.VMM, identity.Version)
	}
	if machine.VMM != identity.VMM {
		return nil, incompatible()
	} else if err := identity.CheckCPU(BootedOn(machine)); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrIncompatible, err)
	}
	attachment := snapshots.Attachment{Sandbox: l.Sandbox, Snapshot: l.Snapshot, Platform: machine, WriteOpens: identity.Emulated}
	if d := l.behind; d != nil {
		attachment.Disk, attachment.Platform.Image, attachment.Platform.DiskMiB = d.disk, d.image, d.diskMiB
	}
	attachment.Patchable = e.patchable(identity)
	vm, err := e.load(ctx, l, attachment)
	if errors.Is(err, vmunit.ErrPatch) && ctx.Err() == nil {
		slog.Warn("resumed sandboxes will not share their memory for a while", "error", err)
		e.patchFailed.Store(new(time.Now()))
		attachment.Patchable = false
		vm, err = e.load(ctx, l, attachment)
	}
	if errors.Is(err, vmunit.ErrNoVersion) {
		return nil, incompatible()
	}
	return vm, err
}

// patchable leaves out QEMU, which would take every patched page for one that its guest has changed.
func (e *Engine) patchable(identity vmunit.Identity) bool {
	failed := e.patchFailed.Load()
	return !identity.Emulated && (failed == nil || time.Since(*failed) > patchRest)
}

func (e *Engine) load(ctx context.Context, l Launch, a snapshots.Attachment) (*VM, error) {
	return e.start(ctx, l.Description, a, func(ctx context.Context, vm *VM, attached snapshots.Attached) error {
		warmed := make(chan error, 1)
		go func() { warmed <- e.store.Warm(ctx, vm.Name(), attached) }()
		err := vm.restrict(l.Egress)
		if err == nil {
			err = then(vm.loadSnapshot(ctx, sizeOf(a.Platform), attached.Patch), atLoaded)
		}
		// The store knows best what is wrong with a snapshot.
		if err := <-warmed; err != nil {
			return err
		}
		if err == nil {
			err = vm.wake(ctx, l)
		}
		return vm.slot.Explain(err)
	})
}

func (vm *VM) loadSnapshot(ctx context.Context, size vmunit.Size, parts []snapshots.Range) error {
	defer timing.Begin(ctx, timing.VMM)()
	if len(parts) == 0 {
		return vm.slot.Load(ctx, size)
	}
	patch := vmunit.Patch{Path: vm.engine.store.PatchPath(vm.Name())}
	for _, part := range parts {
		patch.Parts = append(patch.Parts, vmunit.Range(part))
	}
	ours, err := vm.slot.LoadPatched(ctx, size, patch)
	timing.Add(ctx, timing.VMM, -ours)
	return err
}

// restrict is SetEgress for a slot that still has its first, open rules.
func (vm *VM) restrict(policy network.Egress) error {
	if !policy.Restricts() {
		return nil
	}
	return vm.SetEgress(policy)
}

func (vm *VM) wake(ctx context.Context, l Launch) error {
	patience := time.Duration(1)
	// A guest that was too busy to answer still is, so it gets longer. Unlike a halted one, its kernel accepts connections.
	if l.silent {
		if err := vm.ask(ctx, 1, vm.probeKernel); err != nil {
			return err
		}
		patience = slowCall
	}
	return vm.ask(ctx, patience, func(ctx context.Context) error {
		return then(vm.agent.Wake(ctx, guest.Wake{Env: l.Env, StayFrozen: l.frozen}), atWoken)
	})
}

func (vm *VM) probeKernel(ctx context.Context) error {
	conn, err := vm.Dial(ctx, guest.ControlPort)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrUnresponsive, err)
	}
	return conn.Close()
}

// Boot starts a kernel in an empty VM, which takes seconds, and returns it awake.
func (e *Engine) Boot(ctx context.Context, description string, machine snapshots.Platform, kernel vmunit.Kernel) (*VM, error) {
	identity, err := e.Identity(ctx)
	if err != nil {
		return nil, err
	}
	machine.VMM, machine.VMMVersion, machine.CPU = identity.VMM, identity.Version, identity.CPU
	machine.CPUFeatures, machine.CPUTemplate = uint64(identity.Features), identity.Template
	kernel.Params = kernelParams()
	return e.start(ctx, description, snapshots.Attachment{Platform: machine, WriteOpens: identity.Emulated}, func(ctx context.Context, vm *VM, _ snapshots.Attached) error {
		err := vm.slot.Boot(ctx, sizeOf(machine), kernel)
		if err == nil {
			err = vm.ask(ctx, slowCall, vm.awaitBoot)
		}
		return vm.slot.Explain(err)
	})
}

func kernelParams() []string {
	return []string{
		"console=ttyS0", "quiet", "panic=-1",
		// Watchdogs would only wake an idle guest, and cry out after every pause.
		"nowatchdog", "rcupdate.rcu_cpu_stall_suppress=1",
		guest.ParamAddress + "=" + network.Guest.String(),
		guest.ParamGateway + "=" + network.Gateway.String(),
		guest.ParamGatewayMAC + "=" + network.GatewayMAC,
		guest.ParamResolvers + "=" + network.Resolvers[0].String() + "," + network.Resolvers[1].String(),
	}
}

func (vm *VM) awaitBoot(ctx context.Context) error {
	for {
		// The guest's network is up a moment before its agent listens.
		if err := vm.agent.Wake(ctx, guest.Wake{}); !errors.Is(err, syscall.ECONNREFUSED) {
			return err
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// BootedOn returns the host on which a snapshot's guest first ran.
func BootedOn(m snapshots.Platform) vmunit.Identity {
	return vmunit.Identity{VMM: m.VMM, Version: m.VMMVersion, CPU: m.CPU, Features: vmunit.Features(m.CPUFeatures), Template: m.CPUTemplate}
}

func sizeOf(m snapshots.Platform) vmunit.Size {
	return vmunit.Size{VCPUs: m.VCPUs, MemoryMiB: m.MemoryMiB}
}

func (e *Engine) start(ctx context.Context, description string, a snapshots.Attachment, run func(context.Context, *VM, snapshots.Attached) error) (*VM, error) {
	if err := e.starting.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer e.starting.Release(1)
	ctx, cancel := context.WithTimeout(ctx, vmmLimit)
	defer cancel()
	slot, err := e.pool.Claim(ctx, sizeOf(a.Platform), a.Platform.VMMVersion)
	if err != nil {
		return nil, err
	}
	claimed := time.Now()
	defer func() { e.pool.Refill(time.Since(claimed)) }()
	vm := e.newVM(slot)
	a.Slot = slot.Name
	if err := slot.Assign(ctx, description, func() error {
		attached, err := e.store.Attach(ctx, a)
		if err = then(err, atAttached); err != nil {
			return err
		}
		return run(ctx, vm, attached)
	}); err != nil {
		slot.Kill()
		return nil, fmt.Errorf("start the VM: %w", err)
	}
	return vm, nil
}

func (e *Engine) newVM(slot *vmunit.Slot) *VM {
	return &VM{engine: e, slot: slot, agent: guest.NewClient(slot.Dial)}
}

// Reconcile drops the store's files of the slots that the pool has not adopted.
func (e *Engine) Reconcile(ctx context.Context) error {
	inventory, err := e.store.Inventory(ctx)
	if err != nil {
		return err
	}
	for name := range inventory.Slots {
		if e.pool.Find(name) == nil {
			err = errors.Join(err, e.store.CloseSlot(ctx, name))
		}
	}
	return err
}

// Sync returns once a captured snapshot would survive a power cut.
func (e *Engine) Sync(ctx context.Context, snapshot string) error {
	ctx, cancel := context.WithTimeout(ctx, vmmLimit)
	defer cancel()
	return then(e.store.Sync(ctx, snapshot), atSynced)
}

func (e *Engine) warm(ctx context.Context, snapshot string) error {
	identity, err := e.Identity(ctx)
	if err != nil {
		return err
	}
	return e.store.Prepare(ctx, snapshots.Attachment{Snapshot: snapshot, WriteOpens: identity.Emulated, Patchable: e.patchable(identity)})
}

// Shares measures the disk space of snapshots.
func (e *Engine) Shares(ctx context.Context, list []string) ([]snapshots.Share, error) {
	return e.store.Shares(ctx, list)
}

// ImageOf returns the image below a slot's VM, or if slot is empty below a snapshot.
func (e *Engine) ImageOf(ctx context.Context, slot, snapshot string) (string, error) {
	if slot == "" {
		machine, err := e.Describe(ctx, snapshot)
		return machine.Image, err
	}
	machine, err := e.store.DescribeSlot(ctx, slot)
	return machine.Image, err
}

func (e *Engine) adopt(name string) (machine, error) {
	if slot := e.pool.Find(name); slot != nil {
		return e.newVM(slot), nil
	}
	return nil, cmp.Or(e.pool.Ended(name), errEndedUnseen)
}
