// Package service says what a request means: it resolves names to snapshots, picks the node that is to act,
// and calls on sandboxes, templates and builds. It knows nothing of HTTP.
package service

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"reflect"
	"sync"

	"agentenv/imagecache"
	"agentenv/internal/admission"
	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/guest"
	"agentenv/internal/templates"
)

// maxPreparing bounds the automatic templates that are being made, each of which outlasts its caller.
const maxPreparing = 256

// Resolver turns a reference, a size and an init into a build that runs on this host, making one if need be.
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

// Want is what a create asks of its template. The zero value takes the template as it is.
type Want struct {
	// Zeros in Size, and an empty Init, mean what the template has.
	templates.Size
	Init string
	// Cmd, if set, replaces the image's CMD.
	Cmd []string
	// DockerDefaults asks for guest.Root.WithDockerDefaults.
	DockerDefaults bool
	// Surroundings matter only if an init has to be started for this create.
	engine.Surroundings
}

// apply returns a root with the choices of the create.
func (w Want) apply(root guest.Root) guest.Root {
	if w.DockerDefaults {
		root = root.WithDockerDefaults()
	}
	if w.Cmd != nil {
		root = root.WithCmd(w.Cmd)
	}
	return root.WithInit(w.Init)
}

// variant returns what an init is started with, and a hash that tells automatic templates with different choices apart.
func (w Want) variant(init string) (engine.Surroundings, string) {
	var choices string
	if w.Cmd != nil || w.DockerDefaults {
		choices = templates.Hash(w.Cmd, w.DockerDefaults)
	}
	switch init {
	case "":
		return engine.Surroundings{}, choices
	case guest.InitSystemd: // which passes no variables on to its services
		w.Env = nil
	}
	if len(w.Env) == 0 {
		w.Env = nil
	}
	same := w.Surroundings
	if p := same.Egress.Proxy; p != nil { // a password is sealed differently each time
		same.Egress.Proxy = new(*p)
		same.Egress.Proxy.SealedPassword = ""
	}
	return w.Surroundings, templates.Hash(init, same) + choices
}

// metBy reports whether a build can be used as it is. The entrypoint in a template has not seen the create's variables,
// so it is started anew for a create that asks for it and has some. A snapshot of a sandbox keeps its processes.
func (w Want) metBy(b templates.Build) bool {
	needsVariables := w.Init == guest.InitEntrypoint && len(w.Env) > 0 && b.SandboxID == ""
	return w.Size == templates.SizeOf(b.Shape) && reflect.DeepEqual(w.apply(b.Root), b.Root) && !needsVariables
}

// Resolve takes the reference of a template or of an image.
func (r *Resolver) Resolve(ctx context.Context, who auth.Caller, reference string, want Want) (templates.Template, templates.Held, error) {
	if imagecache.NamesRegistry(reference) {
		return r.ofImage(ctx, who.Team, reference, want)
	}
	t, held, err := r.ofTemplate(ctx, who, reference)
	if err != nil {
		return t, held, err
	}
	// What has a maximum is changed as the sandbox starts. Any other change needs a template of its own.
	var change templates.Size
	if held.MaxVCPUs != 0 {
		change.VCPUs, want.VCPUs = want.VCPUs, 0
	}
	if held.MaxMemoryMiB != 0 {
		change.MemoryMiB, want.MemoryMiB = want.MemoryMiB, 0
	}
	want.Size = want.Or(templates.SizeOf(held.Shape))
	if !want.metBy(held.Build) {
		defer held.Hold.Close()
		if held, err = r.remake(ctx, who.Team, held.Build, want); err != nil {
			return t, held, err
		}
	}
	if held.Shape, err = change.Resize(held.Shape); err != nil {
		held.Hold.Close()
		return t, templates.Held{}, err
	}
	return t, held, nil
}

// Builder returns build.BuilderTemplate in a size.
func (r *Resolver) Builder(ctx context.Context, team string, size templates.Size) (templates.Held, error) {
	_, held, err := r.Resolve(ctx, auth.Caller{Team: team}, build.BuilderTemplate, Want{Size: size, Init: guest.InitSystemd})
	return held, err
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
		own, err := r.remake(ctx, who.Team, held.Build, Want{Size: templates.SizeOf(held.Shape)})
		return t, own, err
	}
	if err := r.Maker.Rebuild(ctx, t, held.Build); err != nil {
		return t, templates.Held{}, err
	}
	return r.Catalog.Resolve(who, reference)
}

// ofImage returns the automatic template of an image in a registry.
func (r *Resolver) ofImage(ctx context.Context, team, reference string, want Want) (templates.Template, templates.Held, error) {
	ref, err := imagecache.ParseReference(reference)
	if err != nil {
		return templates.Template{}, templates.Held{}, err
	}
	size := want.Or(r.DefaultSize)
	o := order{Automatic: templates.Automatic{Team: team, Source: ref.Name()}, size: size}
	o.around, o.Variant = want.variant(guest.Root{}.WithInit(want.Init).Init)
	o.source = func(ctx context.Context) (templates.Build, *collector.Hold, error) {
		image, hold, err := r.Images.Add(ctx, team, build.Source{Remote: &imagecache.Remote{Reference: reference}})
		wanted := build.OfImage(image, size, "")
		wanted.Root = want.apply(wanted.Root)
		return wanted, hold, err
	}
	held, err := r.automatic(ctx, o)
	return templates.Template{ID: templates.AutomaticID(team, ref.Name(), size), Name: reference}, held, err
}

// remake returns an automatic template of the same image as a build that the caller holds, or if that is more than an image, of the same disk.
func (r *Resolver) remake(ctx context.Context, team string, b templates.Build, want Want) (templates.Held, error) {
	if b.Image == "" && want.Size != templates.SizeOf(b.Shape) {
		return templates.Held{}, fmt.Errorf("%w size: a snapshot cannot be resized, and this one has %d CPUs, %d MiB of memory and %d MiB of disk",
			templates.ErrInvalid, b.VCPUs, b.MemoryMiB, b.DiskMiB)
	}
	// In a cluster, this fetches the build's image.
	if _, err := r.Engine.Describe(ctx, b.Snapshot); err != nil && r.InCluster {
		return templates.Held{}, err
	}
	wanted := templates.Build{Image: b.Image, Shape: want.Shape(want.apply(b.Root))}
	if b.Image == "" {
		wanted.Snapshot, wanted.Built, wanted.Env = b.Snapshot, b.Built, b.Env
	}
	o := order{Automatic: templates.Automatic{Team: team, Source: cmp.Or(b.Image, b.Snapshot)}, size: want.Size}
	env := map[string]string{}
	maps.Copy(env, b.Env)
	maps.Copy(env, want.Env)
	want.Env = env
	o.around, o.Variant = want.variant(wanted.Root.Init)
	o.source = func(context.Context) (templates.Build, *collector.Hold, error) {
		return wanted, r.Engine.Holds.Hold(o.Source), nil
	}
	return r.automatic(ctx, o)
}
