package engine

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"agentenv/internal/pace"
	"agentenv/vmunit"
)

// haltProbe is how long a guest that has announced its halt gets to show that it still runs.
const haltProbe = 2 * time.Second

// ErrUnreachable means that the guest's kernel takes packets and answers none.
var ErrUnreachable = fmt.Errorf("%w: its network device is down, has no address or drops packets, or its kernel has stopped", ErrUnresponsive)

// WatchHalts ends the VMs whose guests have halted, which no VMM does by itself, until ctx ends.
func (e *Engine) WatchHalts(ctx context.Context) {
	var probes sync.WaitGroup
	defer probes.Wait()
	for {
		halted, err := e.Store.AwaitHalts(ctx)
		for _, name := range halted {
			if slot := e.Slots.Find(name); slot != nil {
				probes.Go(func() { endIfHalted(ctx, e.newVM(slot)) })
			}
		}
		// The pause bounds what a guest can cost by printing such lines. After an error the store is restarting, or is an old one.
		pause := haltProbe / 4
		if err != nil {
			pause = haltProbe
		}
		if !pace.Sleep(ctx, pause) {
			return
		}
	}
}

func endIfHalted(ctx context.Context, vm *VM) {
	var console strings.Builder
	for _, line := range vm.Console(ctx) {
		console.WriteString(line.Message + "\n")
	}
	reason := vmunit.ShutdownReason(console.String())
	if reason == "" {
		return
	}
	probe, cancel := context.WithTimeout(ctx, haltProbe)
	defer cancel()
	if vm.probeKernel(probe) != nil && errors.Is(probe.Err(), context.DeadlineExceeded) {
		vm.slot.KillBecause(reason)
	}
}

// stoppedNow is the resumedAt of a VM whose CPUs are stopped.
const stoppedNow = math.MaxInt64

// reachability is what the requests that wait for one guest know about it together.
type reachability struct {
	probes singleflight.Group
	// resumedAt is when the VM last went on after a capture, and answeredAt when it last answered a probe, in Unix nanoseconds.
	resumedAt, answeredAt atomic.Int64
	unreachable           atomic.Bool
}

// Guard returns a context for a request to the guest, which ends with the cause ErrUnreachable if the guest stops answering.
// A request that is over quickly costs no probe.
func (vm *VM) Guard(ctx context.Context) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	patience := vm.engine.GuestTimeout / 2
	first := patience / 2
	if vm.reach.unreachable.Load() {
		first = 0
	}
	timer := time.AfterFunc(first, func() {
		for ctx.Err() == nil {
			if _, err, _ := vm.reach.probes.Do("", func() (any, error) { return nil, vm.reach.check(vm, patience) }); err != nil {
				cancel(err)
			}
			pace.Sleep(ctx, patience)
		}
	})
	return ctx, func() { timer.Stop(); cancel(nil) }
}

// check blames the guest only if its CPUs ran and its VMM took the packets. Otherwise it is waiting for the host, and will go on.
func (r *reachability) check(vm *VM, patience time.Duration) error {
	began := time.Now()
	if began.Sub(time.Unix(0, r.answeredAt.Load())) < patience/2 {
		return nil
	}
	if r.unreachable.Load() {
		patience = min(patience, haltProbe)
	}
	probe, cancel := context.WithTimeout(vm.Life(), patience)
	defer cancel()
	before := vm.slot.PacketsRead()
	if vm.probeKernel(probe) == nil || !errors.Is(probe.Err(), context.DeadlineExceeded) {
		r.answeredAt.Store(time.Now().UnixNano())
		r.unreachable.Store(false)
		return nil
	}
	// A guest whose device is down takes packets only until its buffers are full.
	if r.resumedAt.Load() < began.UnixNano() && (r.unreachable.Load() || vm.slot.PacketsRead() > before+1) {
		r.unreachable.Store(true)
		return ErrUnreachable
	}
	return nil
}
