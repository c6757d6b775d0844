package service

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"agentenv/internal/admission"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/guest"
	"agentenv/internal/templates"
	"agentenv/vmunit"
)

// order describes an automatic template that may not exist yet.
type order struct {
	templates.Automatic // without its build
	size                templates.Size
	around              engine.Surroundings
	// source returns a build for Maker.Make, and a hold on what that starts from.
	source func(context.Context) (templates.Build, *collector.Hold, error)
}

// preparation is an automatic template that is being made. It holds the result until the last waiter has left.
type preparation struct {
	done    chan struct{}
	result  templates.Held
	err     error
	waiters int // guarded by Resolver.mu
}

// automatic finds or makes an automatic template. The making goes on if the caller leaves, and the caller's retry joins it.
func (r *Resolver) automatic(ctx context.Context, o order) (templates.Held, error) {
	if err := o.size.Check(); err != nil {
		return templates.Held{}, err
	}
	identity, err := r.Engine.Identity(ctx)
	if err != nil {
		return templates.Held{}, err
	}
	id := templates.AutomaticID(o.Team, o.Source+o.Variant, o.size)
	held, p, err := r.useOrJoin(id, identity, func(p *preparation) {
		r.prepare(context.WithoutCancel(ctx), id, o, p)
	})
	if p == nil {
		return held, err
	}
	defer r.leave(p)
	select {
	case <-p.done:
		return templates.Held{Build: p.result.Build, Hold: r.Engine.Holds.Hold(p.result.Snapshot)}, p.err
	case <-ctx.Done():
		return templates.Held{}, context.Cause(ctx)
	}
}

// useOrJoin returns a template that runs on this VMM, or else its preparation, which it starts if need be.
func (r *Resolver) useOrJoin(id string, vmm vmunit.Identity, start func(*preparation)) (templates.Held, *preparation, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if p := r.preparing[id]; p != nil {
		p.waiters++
		return templates.Held{}, p, nil
	}
	if held, found := r.Automatics.Use(id, vmm); found {
		return held, nil, nil
	}
	if len(r.preparing) >= maxPreparing {
		return templates.Held{}, nil, fmt.Errorf("%w: %d images are being prepared already", admission.ErrFull, maxPreparing)
	}
	p := &preparation{done: make(chan struct{}), waiters: 2} // the caller, and the goroutine that prepares
	if r.preparing == nil {
		r.preparing = map[string]*preparation{}
	}
	r.preparing[id] = p
	go start(p)
	return templates.Held{}, p, nil
}

func (r *Resolver) leave(p *preparation) {
	r.mu.Lock()
	defer r.mu.Unlock()
	p.waiters--
	if p.waiters == 0 {
		p.result.Hold.Close()
		r.Engine.Holds.Wake()
	}
}

func (r *Resolver) prepare(ctx context.Context, id string, o order, p *preparation) {
	defer r.leave(p)
	p.result, p.err = r.makeAutomatic(ctx, o)
	err := p.err
	if err == nil { // before its first sandbox can end, after which the template would count against the cache
		err = r.Collector.MakeRoom(ctx)
	}
	if errors.Is(err, guest.ErrInit) { // the rest quotes the guest's output, which is not for the server's log
		err = guest.ErrInit
	}
	if err != nil {
		slog.Warn("cannot prepare an image", "image", o.Source, "team", o.Team, "error", err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.preparing, id)
	close(p.done)
}

func (r *Resolver) makeAutomatic(ctx context.Context, o order) (templates.Held, error) {
	wanted, image, err := o.source(ctx)
	if err != nil {
		return templates.Held{}, err
	}
	defer image.Close()
	// Without this, a team could have VMs of any size started for it.
	grant, err := r.Admission.AdmitBuild(ctx, o.Team, wanted.Load())
	if err != nil {
		return templates.Held{}, err
	}
	defer grant.Close()
	made, err := r.Maker.Make(ctx, wanted, o.around)
	if err != nil {
		return templates.Held{}, err
	}
	o.Build = made.Build
	if err := r.Automatics.Put(o.Automatic); err != nil {
		made.Hold.Close()
		return templates.Held{}, err
	}
	return made, nil
}
