package engine

import (
	"context"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"agentenv/internal/guest"
	"agentenv/internal/timing"
	"agentenv/vmunit/network"
)

// VM is a running guest. Only one capture may be under way at a time.
type VM struct {
	Resources *Resources

	engine *Engine
	slot   Slot
	agent  *guest.Client
	// freezeToken names the freeze of the latest capture. It is nil if this process has made none.
	freezeToken atomic.Pointer[string]
	// unresponsive says that the guest did not answer that freeze.
	unresponsive bool
	reach        reachability
}

// Name is the name of the VM's slot.
func (vm *VM) Name() string { return vm.slot.Name() }

// Life ends when the VM does, with the reason as its cause.
func (vm *VM) Life() context.Context { return vm.slot.Life() }

// Kill ends the VM without waiting for it to be cleared away.
func (vm *VM) Kill() { vm.slot.Kill() }

// Linger keeps the VM's disk after an end that nobody asked for, for SalvageDisk. The caller must Kill the VM even then.
func (vm *VM) Linger() { vm.slot.Linger() }

// Released is closed once a VM that has ended holds no memory or files any more.
func (vm *VM) Released() <-chan struct{} { return vm.slot.Released() }

// Dial connects to a port of the guest.
func (vm *VM) Dial(ctx context.Context, port int) (net.Conn, error) { return vm.slot.Dial(ctx, port) }

// Agent returns the client of its guest's agent, for calls that the caller bounds itself.
func (vm *VM) Agent() *guest.Client { return vm.agent }

// Listen is guest.Client.Listen, within the limit of VM.Call.
func Listen(ctx context.Context, vm *VM, port int) (l net.Listener, err error) {
	err = vm.Call(ctx, func(ctx context.Context, agent *guest.Client) (err error) {
		l, err = agent.Listen(ctx, port)
		return err
	})
	return l, err
}

// SetEgress replaces the policy on where the guest may send.
func (vm *VM) SetEgress(e network.Egress) error { return vm.slot.SetEgress(e) }

// Activity asks the guest for its metrics or its log.
func (vm *VM) Activity(ctx context.Context, q guest.ActivityQuery) (a guest.Activity, err error) {
	err = vm.callWithin(ctx, vm.engine.GuestTimeout, func(ctx context.Context) (err error) {
		a, err = vm.agent.Activity(ctx, q)
		return err
	})
	return a, err
}

// Console returns what the VM has printed lately, or nothing if the store cannot tell.
func (vm *VM) Console(ctx context.Context) (log []guest.LogLine) {
	lines, _ := vm.engine.Store.ConsoleLines(ctx, vm.Name())
	for _, line := range lines {
		log = append(log, guest.LogLine{Time: line.Time, Message: "console: " + line.Text})
	}
	return log
}

// slowTimeout is how long a boot, a mount or a flush of the disk may take.
func (e *Engine) slowTimeout() time.Duration { return 6 * e.GuestTimeout }

// Call makes a call to the agent that may be slow, such as a mount.
func (vm *VM) Call(ctx context.Context, call func(context.Context, *guest.Client) error) error {
	return vm.slot.Explain(vm.callWithin(ctx, vm.engine.slowTimeout(), func(ctx context.Context) error { return call(ctx, vm.agent) }))
}

// CallUnbounded makes a call to the agent that only ctx limits, such as a step of a build.
func (vm *VM) CallUnbounded(ctx context.Context, call func(context.Context, *guest.Client) error) error {
	err := call(ctx, vm.agent)
	switch {
	case err != nil && ctx.Err() != nil:
		return context.Cause(ctx)
	case err != nil && vm.Life().Err() != nil:
		return vm.slot.Explain(err)
	}
	return err
}

// callWithin fails with ErrUnresponsive if the guest takes longer than limit.
func (vm *VM) callWithin(ctx context.Context, limit time.Duration, call func(context.Context) error) error {
	defer timing.Begin(ctx, timing.Guest)()
	timed, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	err := call(timed)
	if err != nil && timed.Err() != nil && ctx.Err() == nil {
		return fmt.Errorf("%w: it was given %s", ErrUnresponsive, limit)
	}
	return err
}
