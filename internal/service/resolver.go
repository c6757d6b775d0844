// Package service says what a request means: it resolves names to snapshots, picks the node that is to act,
// and calls on sandboxes, templates and builds. It knows nothing of HTTP.
package service

import (
	"context"
	"fmt"
	"sync"

	"agentenv/imagecache"
	"agentenv/internal/admission"
	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/templates"
)

// maxPreparing bounds the automatic templates that are being made, each of which outlasts its caller.
const maxPreparing = 256

// Resolver turns a reference and a size into a build that runs on this host, making one if need be.
type Resolver struct {
	Catalog    *templates.Catalog
	Automatics *templates.Automatics
	Maker      *build.Maker
	Images     *build.Images
	Engine     *engine.Engine
	Admission  *admission.Controller
	Collector  *collector.Collector
	// DefaultSize is the size of a sandbox from an image that does not ask for another.
	DefaultSize templates.Size
	// InCluster says that other nodes share the catalog.
	InCluster bool

	mu        sync.Mutex
	preparing map[string]*preparation // by the automatic template's ID
}

// Resolve takes the reference of a template or of an image. Zeros in size mean what that has.
func (r *Resolver) Resolve(ctx context.Context, who auth.Caller, reference string, size templates.Size) (templates.Template, templates.Held, error) {
	if imagecache.NamesRegistry(reference) {
		return r.ofImage(ctx, who.Team, reference, size)
	}
	t, held, err := r.ofTemplate(ctx, who, reference)
	size = size.Or(templates.SizeOf(held.Shape))
	if err != nil || size == templates.SizeOf(held.Shape) {
		return t, held, err
	}
	defer held.Hold.Close()
	resized, err := r.remake(ctx, who.Team, held.Build, size)
	return t, resized, err
}

// ofTemplate returns a template's build, after making it again if it was made for another VMM or CPU.
func (r *Resolver) ofTemplate(ctx context.Context, who auth.Caller, reference string) (templates.Template, templates.Held, error) {
	t, held, err := r.Catalog.Resolve(who, reference)
	if err != nil || held.VMM == "" { // a snapshot of a sandbox cannot be made again
		return t, held, err
	}
	identity, err := r.Engine.Identity(ctx)
	if err == nil && identity.AcceptsTemplate(held.VMM) {
		return t, held, nil
	}
	defer held.Hold.Close()
	if err != nil {
		return t, templates.Held{}, err
	}
	if r.InCluster && held.Image != "" { // the build still suits other nodes, so this one makes a copy for itself
		own, err := r.remake(ctx, who.Team, held.Build, templates.SizeOf(held.Shape))
		return t, own, err
	}
	if err := r.Maker.Rebuild(ctx, t, held.Build); err != nil {
		return t, templates.Held{}, err
	}
	return r.Catalog.Resolve(who, reference)
}

// ofImage returns the automatic template of an image in a registry.
func (r *Resolver) ofImage(ctx context.Context, team, reference string, size templates.Size) (templates.Template, templates.Held, error) {
	ref, err := imagecache.ParseReference(reference)
	if err != nil {
		return templates.Template{}, templates.Held{}, err
	}
	size = size.Or(r.DefaultSize)
	held, err := r.automatic(ctx, team, ref.Name(), size, func(ctx context.Context) (templates.Build, *collector.Hold, error) {
		image, hold, err := r.Images.Add(ctx, team, build.Source{Remote: &imagecache.Remote{Reference: reference}})
		return build.OfImage(image, size), hold, err
	})
	return templates.Template{ID: templates.AutomaticID(team, ref.Name(), size), Name: reference}, held, err
}

// remake returns an automatic template of the same image as a build that the caller holds.
func (r *Resolver) remake(ctx context.Context, team string, b templates.Build, size templates.Size) (templates.Held, error) {
	if b.Image == "" {
		return templates.Held{}, fmt.Errorf("%w size: a snapshot cannot be resized, and this one has %d CPUs, %d MiB of memory and %d MiB of disk",
			templates.ErrInvalid, b.VCPUs, b.MemoryMiB, b.DiskMiB)
	}
	// In a cluster, this fetches the build's image.
	if _, err := r.Engine.Describe(ctx, b.Snapshot); err != nil && r.InCluster {
		return templates.Held{}, err
	}
	return r.automatic(ctx, team, b.Image, size, func(context.Context) (templates.Build, *collector.Hold, error) {
		return templates.Build{Image: b.Image, Shape: size.Shape(b.Root)}, r.Engine.Holds.Hold(b.Image), nil
	})
}
