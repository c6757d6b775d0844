package service

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/engine"
	"agentenv/internal/pace"
	"agentenv/internal/templates"
)

const (
	// refillDelay lets the sandbox that has taken a VM run its first command before another is restored beside it.
	refillDelay = 250 * time.Millisecond
	// poolRetry is how soon a VM that has died, or a template that could not be restored, is tried again.
	poolRetry = 10 * time.Second
)

// Pools keeps VMs of some templates on standby, so that a create only has to wake one.
type Pools struct {
	resolver *Resolver
	standby  *engine.Standby
	sizes    atomic.Pointer[map[string]int]
	changed  pace.Signal
}

// NewPools takes the number of VMs to keep for each template or image.
func NewPools(resolver *Resolver, standby *engine.Standby, sizes map[string]int) *Pools {
	p := &Pools{resolver: resolver, standby: standby, changed: pace.NewSignal()}
	p.sizes.Store(&sizes)
	return p
}

// Sizes returns the numbers that are wanted.
func (p *Pools) Sizes() map[string]int { return *p.sizes.Load() }

// SetSizes replaces them.
func (p *Pools) SetSizes(sizes map[string]int) {
	p.sizes.Store(&sizes)
	p.changed.Notify()
}

// Run refills the pools until ctx ends, and then empties them.
func (p *Pools) Run(ctx context.Context) {
	defer p.standby.Trim(nil)
	for {
		if err := p.fill(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("cannot fill a pool of VMs", "error", err)
		}
		select {
		case <-p.standby.Taken():
			time.Sleep(refillDelay)
		case <-p.changed:
		case <-p.resolver.Catalog.Changes():
		case <-time.After(poolRetry):
		case <-ctx.Done():
			return
		}
	}
}

func (p *Pools) fill(ctx context.Context) error {
	var errs []error
	wanted, builds := map[string]int{}, map[string]templates.Build{}
	for reference, n := range p.Sizes() {
		_, held, err := p.resolver.Resolve(ctx, auth.Root, reference, Want{})
		if errors.Is(err, engine.ErrUnavailable) { // the host has not been set up yet
			continue
		}
		if err != nil {
			errs = append(errs, err)
			continue
		}
		defer held.Hold.Close()
		wanted[held.Snapshot] += n
		builds[held.Snapshot] = held.Build
	}
	if !p.resolver.Admission.HasSpareMemory() {
		clear(wanted)
	}
	for snapshot, missing := range p.standby.Trim(wanted) {
		errs = append(errs, p.add(ctx, builds[snapshot], missing))
	}
	return errors.Join(errs...)
}

func (p *Pools) add(ctx context.Context, b templates.Build, n int) error {
	warmUp := build.WarmUp
	if b.Image == "" || b.Root.Init != "" { // it may have processes of the user's, which must stay frozen
		warmUp = nil
	}
	for ; n > 0 && p.resolver.Admission.HasSpareMemory(); n-- {
		if err := p.standby.Add(ctx, b.Snapshot, warmUp); err != nil {
			return err
		}
	}
	return nil
}
