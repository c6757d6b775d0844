// Package engine joins slots, the store and the guest agent into the two operations that everything
// else is made of: restoring a VM from a snapshot, and capturing a VM as one.
package engine

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"agentenv/internal/collector"
	"agentenv/internal/guest"
	"agentenv/internal/keyed"
	"agentenv/snapshots"
	"agentenv/vmunit"
)

const (
	// vmmLimit bounds a call to a VMM or the store. It has to cover a full capture of the largest guest.
	vmmLimit = 10 * time.Minute
	// patchBackoff is how long no patch is tried after one has failed, as all do where the host forbids ptrace.
	patchBackoff = 10 * time.Minute
)

// The failures that callers tell apart. The errors that wrap them say more.
var (
	ErrIncompatible = errors.New("the snapshot cannot run on this host")
	ErrUnresponsive = errors.New("the guest does not answer")
	ErrUnavailable  = errors.New("the server is not ready")
)

var errEndedUnseen = errors.New("its VM ended while the server was not running")

// Config is what an Engine works with.
type Config struct {
	Slots Slots
	Store Store
	Holds *collector.Holds
	// Fetch brings a snapshot that the store lacks from the bucket. It is nil without a bucket.
	Fetch func(ctx context.Context, snapshot string) error
	// GuestTimeout is how long a guest gets to answer.
	GuestTimeout time.Duration
	// Reclaim leaves free pages and deleted files out of captures.
	Reclaim bool
}

// Engine restores and boots VMs.
type Engine struct {
	Config
	// starting bounds the VMs that start at once, so that a burst queues instead of timing out together.
	starting *semaphore.Weighted
	// teamTurns lets only as many of one team's starts wait for that, so that its burst delays no other team for long.
	teamTurns keyed.Locks
	// patchFailedAt is when a VMM's memory last could not be patched.
	patchFailedAt atomic.Pointer[time.Time]
}

// New returns an engine.
func New(config Config) *Engine {
	return &Engine{Config: config, starting: semaphore.NewWeighted(maxStarting())}
}

func maxStarting() int64 { return int64(2 * runtime.NumCPU()) }

// Identity returns the VMM and the CPU that this host runs.
func (e *Engine) Identity(ctx context.Context) (vmunit.Identity, error) {
	identity, err := e.Slots.Probe(ctx)
	if err != nil {
		return identity, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return identity, nil
}

// Describe returns the platform of a snapshot that the caller holds. Afterwards the store has the snapshot, and the image service its images.
func (e *Engine) Describe(ctx context.Context, snapshot string) (snapshots.Platform, error) {
	platform, err := e.Store.Describe(ctx, snapshot)
	if !errors.Is(err, fs.ErrNotExist) || e.Fetch == nil {
		return platform, err
	}
	if err := e.Fetch(ctx, snapshot); err != nil {
		return platform, err
	}
	return e.Store.Describe(ctx, snapshot)
}

// ImageOf returns the image below a slot's VM, or if slot is empty below a snapshot.
func (e *Engine) ImageOf(ctx context.Context, slot, snapshot string) (string, error) {
	if slot == "" {
		platform, err := e.Describe(ctx, snapshot)
		return platform.Image, err
	}
	platform, err := e.Store.DescribeSlot(ctx, slot)
	return platform.Image, err
}

// IdentityOf returns the VMM and the CPU on which a snapshot's guest was booted.
func IdentityOf(p snapshots.Platform) vmunit.Identity {
	return vmunit.Identity{VMM: p.VMM, Version: p.VMMVersion, CPU: p.CPU, Features: vmunit.Features(p.CPUFeatures), Template: p.CPUTemplate}
}

func sizeOf(p snapshots.Platform) vmunit.Size {
	return vmunit.Size{VCPUs: p.VCPUs, MemoryMiB: p.MemoryMiB}
}

// start claims a slot, gives it its files and calls run, which starts the guest. After a failure the slot is killed.
// size is what the guest may use of its VM.
func (e *Engine) start(ctx context.Context, description string, size vmunit.Size, a snapshots.Attachment, run func(context.Context, *VM, snapshots.Attached) error) (*VM, error) {
	leave, err := e.teamTurns.Enter(ctx, a.Team, maxStarting())
	if err != nil {
		return nil, err
	}
	defer leave()
	if err := e.starting.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer e.starting.Release(1)
	ctx, cancel := context.WithTimeout(ctx, vmmLimit)
	defer cancel()
	slot, err := e.Slots.Claim(ctx, size, a.Platform.VMMVersion)
	if err != nil {
		return nil, err
	}
	claimed := time.Now()
	defer func() { e.Slots.Refill(time.Since(claimed)) }()
	vm := e.newVM(slot)
	a.Slot = slot.Name()
	err = slot.Assign(ctx, description, func() error {
		attached, err := e.Store.Attach(ctx, a)
		if err := orFault(err, atAttached); err != nil {
			return err
		}
		return run(ctx, vm, attached)
	})
	if err != nil {
		slot.Kill()
		return nil, fmt.Errorf("start the VM: %w", err)
	}
	return vm, nil
}

func (e *Engine) newVM(slot Slot) *VM {
	vm := &VM{engine: e, slot: slot, agent: guest.NewClient(slot.Dial)}
	vm.Resources = &Resources{vm: vm}
	return vm
}

// Adopt returns the VM that an earlier process left in a slot. It may have ended since, and must be killed even then.
func (e *Engine) Adopt(name string) (*VM, error) {
	if slot := e.Slots.Find(name); slot != nil {
		return e.newVM(slot), nil
	}
	return nil, errEndedUnseen
}

// CloseStraySlots drops the store's files of the slots that have no VMM any more.
func (e *Engine) CloseStraySlots(ctx context.Context) error {
	inventory, err := e.Store.Inventory(ctx)
	if err != nil {
		return err
	}
	for name := range inventory.Slots {
		if e.Slots.Find(name) == nil {
			err = errors.Join(err, e.Store.CloseSlot(ctx, name))
		}
	}
	return err
}

// Sync returns once a captured snapshot would survive a power cut.
func (e *Engine) Sync(ctx context.Context, snapshot string) error {
	ctx, cancel := context.WithTimeout(ctx, vmmLimit)
	defer cancel()
	return orFault(e.Store.Sync(ctx, snapshot), atSynced)
}
