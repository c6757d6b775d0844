package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync/atomic"
	"time"

	"agentenv/internal/guest"
	"agentenv/internal/ids"
	"agentenv/internal/timing"
	"agentenv/snapshots"
	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

// slowCall is how many times the usual limit a boot, a mount or a flush of the disk may take.
const slowCall = 6

// VM is a running guest. Only one capture may be under way at a time.
type VM struct {
	engine *Engine
	slot   *vmunit.Slot
	agent  *guest.Client
	// freeze is the token of the latest capture's freeze.
	freeze atomic.Pointer[string]
	silent bool // the guest did not answer that freeze
}

// Name is the name of the VM's slot.
func (vm *VM) Name() string { return vm.slot.Name }

// Life ends when the VM does, with the reason as its cause.
func (vm *VM) Life() context.Context { return vm.slot.Life() }

// Kill ends the VM without waiting for it to be cleared away.
func (vm *VM) Kill() { vm.slot.Kill() }

// Released is closed once a VM that has ended holds nothing any more.
func (vm *VM) Released() <-chan struct{} { return vm.slot.Released() }

// PrivateBytes is the memory that the VM shares with no other.
func (vm *VM) PrivateBytes() int64 { return vm.slot.PrivateBytes() }

// Dial connects to a port of the guest.
func (vm *VM) Dial(ctx context.Context, port int) (net.Conn, error) { return vm.slot.Dial(ctx, port) }

// SetEgress replaces the policy on where the guest may send.
func (vm *VM) SetEgress(e network.Egress) error { return vm.slot.SetEgress(e) }

// Activity asks the guest for its metrics or its log.
func (vm *VM) Activity(ctx context.Context, q guest.ActivityQuery) (a guest.Activity, err error) {
	err = vm.ask(ctx, 1, func(ctx context.Context) (err error) { a, err = vm.agent.Activity(ctx, q); return err })
	return a, err
}

// Console returns what the VM has printed lately, or nothing if the store cannot tell.
func (vm *VM) Console(ctx context.Context) (log []guest.LogLine) {
	lines, _ := vm.engine.store.ConsoleLines(ctx, vm.slot.Name)
	for _, line := range lines {
		log = append(log, guest.LogLine{Time: line.Time, Message: "console: " + line.Text})
	}
	return log
}

// DiskPath is where the host can open the VM's writable drive.
func (vm *VM) DiskPath() string { return vm.engine.store.DiskPath(vm.slot.Name) }

// Ask makes a call to the agent that may be slow.
func (vm *VM) Ask(ctx context.Context, call func(context.Context, *guest.Client) error) error {
	err := vm.ask(ctx, slowCall, func(ctx context.Context) error { return call(ctx, vm.agent) })
	if err != nil {
		return vm.slot.Explain(err)
	}
	return nil
}

// Work makes a call to the agent that only ctx limits.
func (vm *VM) Work(ctx context.Context, call func(context.Context, *guest.Client) error) error {
	err := call(ctx, vm.agent)
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err != nil && vm.Life().Err() != nil {
		return vm.slot.Explain(err)
	}
	return err
}

func (vm *VM) ask(ctx context.Context, patience time.Duration, call func(context.Context) error) error {
	defer timing.Begin(ctx, timing.Guest)()
	limit := patience * vm.engine.guestLimit
	timed, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	err := call(timed)
	if err != nil && timed.Err() != nil && ctx.Err() == nil {
		return fmt.Errorf("%w: it was given %s", ErrUnresponsive, limit)
	}
	return err
}

// Capture says what to store of a VM.
type Capture struct {
	Snapshot string
	// DiskOnly leaves out the memory, after flushing the guest's cache.
	DiskOnly bool
	// EvenIfSilent goes ahead with a capture of memory when the guest does not answer.
	EvenIfSilent bool
	// Pausing says that the VM will not go on, which entitles the capture to the disk's reserve.
	Pausing bool

	answered func() // if set, is called once the guest has frozen its processes
}

// Capture stores the VM's changes as a snapshot that can be restored at once and is durable after Sync.
// Whether it succeeds or not, the VM is left stopped, for Continue or Kill.
func (vm *VM) Capture(ctx context.Context, c Capture) (silent bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, vmmLimit)
	defer cancel()
	store, name := vm.engine.store, vm.slot.Name
	full, err := store.BeginCapture(ctx, snapshots.Begin{Slot: name, Pausing: c.Pausing, DiskOnly: c.DiskOnly})
	if err == nil {
		if silent, err = vm.freezeAndSave(ctx, c, full); err != nil {
			// The store knows best why a write failed.
			err = cmp.Or(store.AbortCapture(context.WithoutCancel(ctx), name), err)
		}
	}
	if err == nil {
		var added snapshots.Captured
		added, err = store.CommitCapture(ctx, snapshots.Commit{Slot: name, Snapshot: c.Snapshot, DiskOnly: c.DiskOnly})
		slog.Debug("captured", "slot", name, "snapshot", c.Snapshot, "full", full, "memory_bytes", added.MemoryBytes, "disk_bytes", added.DiskBytes)
	}
	if err = then(err, atCommitted); err != nil {
		return silent, fmt.Errorf("capture the VM: %w", vm.slot.Explain(err))
	}
	return silent, nil
}

func (vm *VM) freezeAndSave(ctx context.Context, c Capture, full bool) (silent bool, err error) {
	token := ids.New()
	vm.freeze.Store(&token)
	err = vm.ask(ctx, 1, func(ctx context.Context) error { return vm.agent.Freeze(ctx, token) })
	if silent = err != nil; silent && !errors.Is(err, ErrUnresponsive) {
		err = fmt.Errorf("%w: %w", ErrUnresponsive, err)
	}
	if vm.silent = silent; silent && (c.DiskOnly || !c.EvenIfSilent) {
		return true, err
	}
	if !silent && c.answered != nil {
		c.answered()
	}
	if err := atFrozen.Reach(); err != nil {
		return silent, err
	}
	if c.DiskOnly {
		return false, vm.ask(ctx, slowCall, vm.agent.Flush)
	}
	defer timing.Begin(ctx, timing.VMM)()
	if err := then(vm.slot.Pause(ctx), atStopped); err != nil {
		return silent, err
	}
	return silent, then(vm.slot.Save(ctx, full), atSaved)
}

// Continue lets the VM run on after a capture, however far that got and whichever process began it.
// A VM that cannot be started again is killed.
func (vm *VM) Continue(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, vmmLimit)
	defer cancel()
	// A VMM takes one call at a time, so this also waits for a save that is still being written.
	if err := timing.Of(ctx, timing.VMM, func() error { return vm.slot.Resume(ctx) }); err != nil {
		err = vm.slot.Explain(err)
		vm.slot.KillBecause(fmt.Sprintf("it could not be resumed after a capture: %v", err))
		return err
	}
	token := vm.freeze.Load()
	if token == nil { // adopted: an earlier process may have left a capture open
		_ = vm.engine.store.AbortCapture(ctx, vm.slot.Name) // its error is that capture's
	}
	defer timing.Begin(ctx, timing.Guest)()
	if vm.silent || vm.thaw(token) != nil {
		go vm.keepThawing(token)
	}
	return nil
}

func (vm *VM) thaw(token *string) error {
	var name string
	if token != nil {
		name = *token
	}
	return vm.ask(vm.Life(), 1, func(ctx context.Context) error { return vm.agent.Thaw(ctx, name) })
}

// keepThawing makes sure that a guest which was too busy to answer does not stay frozen.
// It ends with the VM or at its next capture.
func (vm *VM) keepThawing(token *string) {
	for {
		select {
		case <-vm.Life().Done():
			return
		case <-time.After(time.Second):
		}
		if vm.freeze.Load() != token || vm.thaw(token) == nil {
			return
		}
	}
}
