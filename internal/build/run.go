package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/auth"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/guest"
	"agentenv/internal/pace"
	"agentenv/internal/templates"
)

const (
	// firstUser is whom steps run as until one says otherwise, as on E2B.
	firstUser = "user"
	// stepsDiskMiB is added to the free space that a build asks for, for what its steps write.
	stepsDiskMiB = 10 << 10
	maxOtherIDs  = 1024
)

// run is one recipe being followed, for all the jobs that have asked for it.
type run struct {
	builder   *Builder
	who       auth.Caller
	job       Job
	recipe    Recipe
	footprint int // of the recipe
	log       *buildLog
	cancel    context.CancelCauseFunc
	// members is guarded by Jobs.mu, and final once the run has left Builder.runs.
	members []*Job

	step  string
	shape engine.Shape
	scope templates.Scope
	start *templates.Start
	// image is what a build from an image starts with. disk is the snapshot after the last step, or nil before the first.
	image, disk *collector.Hold
	// vm, if there is one, has that disk and has run no command.
	vm *engine.VM
	// usedAt is recorded with the next step. It moves back at each, so that the cache drops a build's last steps first.
	usedAt time.Time
}

func (r *run) enter(step string) {
	r.step = step
	r.log.enter(step)
}

func (r *run) build(ctx context.Context) error {
	b := r.builder
	r.enter("base")
	if !b.workers.TryAcquire(1) {
		r.log.say("info", "Waiting for one of %d other builds to end", b.Parallel)
		if b.workers.Acquire(ctx, 1) != nil {
			return context.Cause(ctx)
		}
	}
	defer b.workers.Release(1)
	// A context's deadline would be passed on to the guest, and would one day kill the start command.
	timeout := time.AfterFunc(b.Maker.Timeout, func() {
		r.cancel(fmt.Errorf("the build has taken longer than builds.timeout_seconds, %s", b.Maker.Timeout))
	})
	defer timeout.Stop()
	if r.recipe.Dockerfile != nil {
		return r.buildDockerfile(ctx)
	}
	defer func() {
		r.dropVM()
		r.image.Close()
		r.disk.Close()
	}()
	r.usedAt = time.Now().UTC()
	if err := r.findBase(ctx); err != nil {
		return err
	}
	grant, err := r.awaitRoom(ctx, r.shape.Load())
	if err != nil {
		return err
	}
	defer grant.Close()
	if err := r.advance(ctx, "FROM", Step{Force: r.recipe.Force}, r.prepare); err != nil {
		return err
	}
	for i, s := range r.recipe.Steps {
		r.enter(strconv.Itoa(i + 1))
		if err := r.follow(ctx, fmt.Sprintf("[%d/%d] %s", i+1, len(r.recipe.Steps), s), s); err != nil {
			return fmt.Errorf("step %d: %w", i+1, err)
		}
	}
	r.enter("finalize")
	return r.finalize(ctx)
}

func (r *run) findBase(ctx context.Context) error {
	if r.recipe.Image == nil {
		return r.baseOnTemplate()
	}
	remote := *r.recipe.Image
	r.log.say("info", "FROM %s", remote.Reference)
	remote.Refresh = r.recipe.Force || remote.Auth != nil
	image, hold, err := r.builder.Images.Add(ctx, r.job.Team, Source{Remote: &remote})
	if err != nil {
		return err
	}
	r.image = hold
	r.shape = r.size().Shape(guest.Root{Env: image.Env, Entrypoint: entrypointOf(image)})
	r.scope = templates.Scope{User: cmp.Or(image.User, firstUser), Dir: image.WorkingDir}
	return nil
}

// size is that of a template which starts with an empty disk.
func (r *run) size() templates.Size {
	size := r.job.Size.Or(r.builder.DefaultSize)
	if free := r.job.MinFreeMiB; free > 0 {
		size.DiskMiB = max(size.DiskMiB, min(free+free/16+stepsDiskMiB, templates.MaxDiskMiB))
	}
	return size
}

func (r *run) baseOnTemplate() error {
	r.log.say("info", "FROM the template %s", r.recipe.Template)
	_, base, err := r.builder.Maker.Catalog.Resolve(r.who, r.recipe.Template)
	if err != nil {
		return err
	}
	if size := r.job.Size.DiskMiB; size != 0 && size != base.DiskMiB {
		base.Hold.Close()
		return fmt.Errorf("%w diskSizeMB: a build from a template keeps the size of its disk, %d MiB", templates.ErrInvalid, base.DiskMiB)
	}
	r.disk = base.Hold
	size := r.job.Size.Or(templates.SizeOf(base.Shape).Fixed())
	if err := size.Check(); err != nil {
		return err
	}
	r.shape = size.Shape(guest.Root{Env: base.Root.Env, Init: base.Root.Init, Entrypoint: base.Root.Entrypoint})
	r.scope = templates.Scope{User: cmp.Or(base.Root.User, firstUser), Dir: base.Root.WorkingDir}
	if base.Built != nil {
		r.scope.Env, r.start = base.Built.Env, base.Built.Start
	}
	return nil
}

// awaitRoom counts a VM of the build as a sandbox, for as long as that takes.
func (r *run) awaitRoom(ctx context.Context, load admission.Load) (*admission.Grant, error) {
	for first := true; ; first = false {
		grant, err := r.builder.Admission.AdmitBuild(ctx, r.job.Team, load)
		if !errors.Is(err, admission.ErrFull) {
			return grant, err
		}
		if first {
			r.log.say("warn", "Waiting, because %v", err)
		}
		if !pace.Sleep(ctx, time.Second) {
			return nil, fmt.Errorf("%w: %w", context.Cause(ctx), err)
		}
	}
}

func (r *run) dropVM() {
	if r.vm != nil {
		r.vm.Kill()
		r.vm = nil
	}
}

func (r *run) ensureVM(ctx context.Context) (err error) {
	launcher := r.builder.Maker.Launcher
	options := engine.BuildOptions{Description: vmDescription + " " + r.job.ID, Shape: r.shape, Step: true}
	switch {
	case r.vm != nil:
	case r.disk == nil:
		r.vm, err = launcher.FromImage(ctx, r.image.ID(), options)
	default:
		r.vm, err = launcher.FromDisk(ctx, r.disk.ID(), options)
	}
	return err
}

// advance moves on to the disk after a step, which it runs unless the cache has that disk.
func (r *run) advance(ctx context.Context, title string, s Step, do func(context.Context, *guest.Client) error) error {
	steps, scope := r.builder.Steps, r.scope
	scope.Home = ""
	key := templates.Hash(r.job.Team, cmp.Or(r.disk, r.image).ID(), r.shape.DiskMiB, scope, s.Type, s.Args, s.FilesHash)
	unlock, err := steps.running.Lock(ctx, key)
	if err != nil {
		return context.Cause(ctx)
	}
	defer unlock()
	var next *collector.Hold
	var home string
	if !s.Force {
		next, home = steps.use(key)
	}
	if next != nil {
		title = "CACHED " + title
		r.scope.Home = home
		r.dropVM()
	}
	if s.Type != "" { // the base has a line of its own
		r.log.say("info", "%s", title)
	}
	if next == nil {
		if next, err = r.execute(ctx, s, do); err != nil {
			return err
		}
	}
	r.disk.Close()
	r.disk = next
	r.usedAt = r.usedAt.Add(-time.Microsecond)
	return steps.put(ctx, key, CachedStep{Snapshot: next.ID(), Team: r.job.Team, Home: r.scope.Home, UsedAt: r.usedAt}, r.job.TemplateID)
}

// execute runs a step and returns its disk. The memory is not kept, so a step sees the same whether those before it were cached or not.
func (r *run) execute(ctx context.Context, s Step, do func(context.Context, *guest.Client) error) (*collector.Hold, error) {
	if err := r.builder.Admission.CheckWrite(ctx, r.job.Team, 0); err != nil {
		return nil, err
	}
	if err := r.ensureVM(ctx); err != nil {
		return nil, err
	}
	if err := r.vm.CallUnbounded(ctx, do); err != nil {
		return nil, err
	}
	// The capture's own flush has a time limit, which a large step would miss.
	if err := r.vm.CallUnbounded(ctx, func(ctx context.Context, agent *guest.Client) error { return agent.Flush(ctx) }); err != nil {
		return nil, err
	}
	disk, err := r.vm.Save(ctx, true)
	if err != nil || s.Type == stepRun || r.vm.Continue(ctx) != nil {
		r.dropVM()
	}
	return disk, err
}

func (r *run) finalize(ctx context.Context) error {
	r.dropVM()
	switch {
	case r.recipe.Start == "" && r.recipe.Ready == "": // any start command of the base stays
	case r.recipe.Start == "" && r.start != nil && r.start.Command != "":
		r.start = &templates.Start{Command: r.start.Command, Ready: r.recipe.Ready, Scope: r.start.Scope}
	default:
		r.start = &templates.Start{Command: r.recipe.Start, Ready: r.recipe.Ready, Scope: r.scope}
	}
	r.shape.Root.User, r.shape.Root.WorkingDir = r.scope.User, r.scope.Dir
	r.shape.Root.Env = withVariables(r.shape.Root.Env, r.scope.Env)
	key := templates.Hash(r.disk.ID(), r.shape, r.scope, r.start, r.job.MinFreeMiB)
	return r.finishWith(ctx, key, func() (templates.Held, error) {
		wanted := templates.Build{Shape: r.shape, Built: &templates.Built{Key: key, Env: r.scope.Env, Start: r.start}}
		options := engine.BuildOptions{Description: vmDescription, Shape: r.shape}
		return r.builder.Maker.finish(ctx, r.disk.ID(), wanted, options, r.job.MinFreeMiB, r.log)
	})
}

// finishWith records the template's build with a key, and first makes that if there is none.
func (r *run) finishWith(ctx context.Context, key string, makeBuild func() (templates.Held, error)) (err error) {
	made, found := r.sameBuild(key)
	if found {
		r.log.say("info", "CACHED The template has this build already")
	} else if made, err = makeBuild(); err != nil {
		return err
	}
	defer made.Hold.Close()
	return r.record(ctx, made.Build)
}

// sameBuild returns the template's build with a key, unless the recipe forces a step.
func (r *run) sameBuild(key string) (templates.Held, bool) {
	catalog := r.builder.Maker.Catalog
	t, _ := catalog.Find(r.who, r.job.TemplateID)
	at := slices.IndexFunc(t.Builds, func(b templates.Build) bool { return b.Built != nil && b.Built.Key == key })
	if at < 0 || slices.ContainsFunc(r.recipe.Steps, func(s Step) bool { return s.Force }) {
		return templates.Held{}, false
	}
	_, same, err := catalog.Resolve(r.who, t.ID+":"+t.Builds[at].ID)
	return same, err == nil
}

// closeMembers lets no more jobs join, and returns those that have.
func (r *run) closeMembers() []*Job {
	r.builder.Jobs.mu.Lock()
	defer r.builder.Jobs.mu.Unlock()
	maps.DeleteFunc(r.builder.runs, func(_ string, other *run) bool { return other == r })
	return r.members
}

// record puts a build in the catalog, with the IDs and tags of all the members.
func (r *run) record(ctx context.Context, build templates.Build) error {
	maker := r.builder.Maker
	if err := maker.Share(ctx, build.Snapshot); err != nil {
		return err
	}
	name := templates.SplitName(r.who, r.job.Team+"/"+r.job.Name)
	_, err := maker.Catalog.Change(name, func(t templates.Template) (templates.Template, error) {
		members := r.closeMembers()
		if ctx.Err() != nil {
			return t, context.Cause(ctx)
		}
		if recorded, found := t.Find(build.ID); found {
			build = recorded
		} else {
			build.ID, build.Tags, build.CreatedAt = members[0].ID, nil, time.Now().UTC()
		}
		build.Built = new(*build.Built)
		for _, j := range members {
			build.Tags = slices.Concat(build.Tags, j.Tags)
			if others := build.Built.OtherIDs; j.ID != build.ID {
				build.Built.OtherIDs = slices.Concat(others[max(0, len(others)+1-maxOtherIDs):], []string{j.ID})
			}
		}
		return t.OrNew(name).With(build)
	})
	return err
}

func (r *run) end(err error) {
	r.cancel(nil)
	if err == nil {
		r.log.say("info", "The template is ready")
		slog.Info("template built", "template", r.job.Name, "build_id", r.job.ID)
	} else {
		r.log.say("error", "%v", err)
		// The error may quote a command or its output, which are not for the server's log.
		slog.Info("template build failed", "template", r.job.Name, "build_id", r.job.ID, "step", r.step)
	}
	r.log.close()
	members, jobs := r.closeMembers(), r.builder.Jobs
	jobs.mu.Lock()
	defer jobs.mu.Unlock()
	for _, j := range members {
		jobs.finishLocked(j, r.step, err)
	}
}
