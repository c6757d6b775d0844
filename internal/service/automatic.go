package service

import (
	"context"
	"fmt"
	"log/slog"

	"agentenv/internal/admission"
	"agentenv/internal/collector"
	"agentenv/internal/templates"
	"agentenv/vmunit"
)

// imageSource returns a build that has an image and a shape, and a hold on that image.
type imageSource func(context.Context) (templates.Build, *collector.Hold, error)

// preparation is an automatic template that is being made. It holds the result until the last waiter has left.
type preparation struct {
	done    chan struct{}
	result  templates.Held
	err     error
	waiters int // guarded by Resolver.mu
}

// automatic finds or makes an automatic template. The making goes on if the caller leaves, and the caller's retry joins it.
func (r *Resolver) automatic(ctx context.Context, team, source string, size templates.Size, image imageSource) (templates.Held, error) {
	if err := size.Check(); err != nil {
		return templates.Held{}, err
	}
	identity, err := r.Engine.Identity(ctx)
	if err != nil {
		return templates.Held{}, err
	}
	id := templates.AutomaticID(team, source, size)
	held, p, err := r.useOrJoin(id, identity, func(p *preparation) {
		r.prepare(context.WithoutCancel(ctx), id, templates.Automatic{Team: team, Source: source}, p, image)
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

func (r *Resolver) prepare(ctx context.Context, id string, a templates.Automatic, p *preparation, image imageSource) {
	defer r.leave(p)
	p.result, p.err = r.makeAutomatic(ctx, a, image)
	err := p.err
	if err == nil { // before its first sandbox can end, after which the template would count against the cache
		err = r.Collector.MakeRoom(ctx)
	}
	if err != nil {
		slog.Warn("cannot prepare an image", "image", a.Source, "team", a.Team, "error", err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.preparing, id)
	close(p.done)
}

func (r *Resolver) makeAutomatic(ctx context.Context, a templates.Automatic, source imageSource) (templates.Held, error) {
	wanted, image, err := source(ctx)
	if err != nil {
		return templates.Held{}, err
	}
	defer image.Close()
	// Without this, a team could have VMs of any size started for it.
	grant, err := r.Admission.AdmitBuild(ctx, a.Team, wanted.Load())
	if err != nil {
		return templates.Held{}, err
	}
	defer grant.Close()
	made, err := r.Maker.FromImage(ctx, wanted)
	if err != nil {
		return templates.Held{}, err
	}
	a.Build = made.Build
	if err := r.Automatics.Put(a); err != nil {
		made.Hold.Close()
		return templates.Held{}, err
	}
	return made, nil
}
