package templates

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

	"agentenv/internal/auth"
	"agentenv/internal/guest"
	"agentenv/internal/sandbox"
)

const (
	// firstUser is whom steps run as until one says otherwise, as on E2B.
	firstUser = "user"
	// roomForSteps is added to the free space that a build asks for.
	roomForSteps = 10 << 10
	maxOtherIDs  = 1024
)

// run is one recipe being followed, for all the jobs that have asked for it.
type run struct {
	*Builder
	who    auth.Caller
	job    Job
	recipe Recipe
	weight int // of the recipe
	log    *buildLog
	cancel context.CancelCauseFunc
	// members is guarded by Builder.mu, and final once the run has left Builder.runs.
	members []*Job

	step  string
	shape sandbox.Shape
	scope Scope
	start *Start
	// image is set until the first step has made a disk of it. disk is then the snapshot after the last step, and held.
	image, disk string
	// vm, if there is one, has that disk and has run no command.
	vm *sandbox.VM
	// stamp is the time of use for the next step. It goes back, so that the cache drops a build's last steps first.
	stamp time.Time
}

func (r *run) enter(step string) {
	r.step = step
	r.log.enter(step)
}

func (r *run) build(ctx context.Context) error {
	c := r.catalog
	r.enter("base")
	if !r.turns.TryAcquire(1) {
		r.log.say("info", "Waiting for one of %d other builds to end", c.Builds.Parallel)
		if r.turns.Acquire(ctx, 1) != nil {
			return context.Cause(ctx)
		}
	}
	defer r.turns.Release(1)
	// Not a deadline, which would travel to the guest and one day kill the start command.
	defer time.AfterFunc(c.Builds.Timeout, func() {
		r.cancel(fmt.Errorf("the build has taken longer than builds.timeout_seconds, %s", c.Builds.Timeout))
	}).Stop()
	defer func() {
		r.dropVM()
		c.collector.Release(r.image)
		c.collector.Release(r.disk)
	}()
	r.stamp = time.Now().UTC()
	if err := r.findBase(ctx); err != nil {
		return err
	}
	release, err := r.awaitRoom(ctx)
	if err != nil {
		return err
	}
	defer release()
	if err := r.cached(ctx, "FROM", Step{Force: r.recipe.Force}, r.prepare); err != nil {
		return err
	}
	for i, s := range r.recipe.Steps {
		r.enter(strconv.Itoa(i + 1))
		if err := r.take(ctx, fmt.Sprintf("[%d/%d] %s", i+1, len(r.recipe.Steps), s), s); err != nil {
			return fmt.Errorf("step %d: %w", i+1, err)
		}
	}
	r.enter("finalize")
	return r.finalize(ctx)
}

func (r *run) findBase(ctx context.Context) error {
	c := r.catalog
	r.scope = Scope{User: firstUser}
	if remote := r.recipe.Image; remote != nil {
		r.log.say("info", "FROM %s", remote.Reference)
		wanted := *remote
		wanted.Refresh = r.recipe.Force || remote.Auth != nil
		image, err := c.holdImage(ctx, r.job.Team, Source{Remote: &wanted})
		if err != nil {
			return err
		}
		size := r.job.Size.or(c.Defaults)
		if r.image = image.ID; r.job.MinFreeMiB > 0 {
			size.DiskMiB = max(size.DiskMiB, min(r.job.MinFreeMiB+r.job.MinFreeMiB/16+roomForSteps, maxDisk))
		}
		r.shape = size.shape(guest.Root{Env: image.Env})
		return nil
	}
	r.log.say("info", "FROM the template %s", r.recipe.Template)
	_, base, err := c.hold(r.who, r.recipe.Template)
	if err != nil {
		return err
	}
	r.disk, r.shape = base.Snapshot, r.job.Size.or(sizeOf(base.Shape)).shape(guest.Root{Env: base.Root.Env})
	r.scope = Scope{User: cmp.Or(base.Root.User, firstUser), Dir: base.Root.WorkingDir}
	if base.Built != nil {
		r.scope.Env, r.start = base.Built.Env, base.Built.Start
	}
	return nil
}

// awaitRoom counts the build as a sandbox of its size.
func (r *run) awaitRoom(ctx context.Context) (release func(), err error) {
	for told := false; ; told = true {
		if release, err = r.catalog.sandboxes.Admit(ctx, r.job.Team, r.shape); !errors.Is(err, sandbox.ErrFull) {
			return release, err
		}
		if !told {
			r.log.say("warn", "Waiting, because %v", err)
		}
		select {
		case <-time.After(time.Second):
		case <-ctx.Done():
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

func (r *run) needVM(ctx context.Context) (err error) {
	description := "agentenv template build " + r.job.ID
	if r.vm == nil && r.disk == "" {
		r.vm, err = r.catalog.launcher.FromImage(ctx, description, r.image, r.shape)
	} else if r.vm == nil {
		r.vm, err = r.catalog.launcher.FromDisk(ctx, description, r.disk, r.shape)
	}
	return err
}

// cached moves on to the disk after a step, which it runs unless the cache has that.
func (r *run) cached(ctx context.Context, title string, s Step, do func(context.Context, *guest.Client) error) error {
	c := r.catalog
	scope := r.scope
	scope.Home = ""
	key := keyOf(r.job.Team, cmp.Or(r.disk, r.image), r.shape.DiskMiB, scope, s.Type, s.Args, s.FilesHash)
	release, err := r.steps.claim(ctx, key)
	if err != nil {
		return err
	}
	defer release()
	var after CachedStep
	if !s.Force {
		after = r.steps.hold(key)
	}
	if hit := after.Snapshot != ""; hit && s.Type != "" {
		r.log.say("info", "CACHED %s", title)
	} else if s.Type != "" {
		r.log.say("info", "%s", title)
	}
	if after.Snapshot != "" {
		r.dropVM()
	} else if after, err = r.execute(ctx, s, do); err != nil {
		return err
	}
	c.collector.Release(r.disk)
	r.disk, r.scope.Home, r.stamp = after.Snapshot, after.Home, r.stamp.Add(-time.Microsecond)
	after.Team, after.UsedAt = r.job.Team, r.stamp
	return r.steps.put(ctx, key, after, r.job.TemplateID)
}

// execute returns the step with its snapshot held. Only the disk is kept, so a step sees the same whether those before it were cached or not.
func (r *run) execute(ctx context.Context, s Step, do func(context.Context, *guest.Client) error) (after CachedStep, err error) {
	if err = r.catalog.sandboxes.RoomFor(ctx, r.job.Team, 0); err == nil {
		err = r.needVM(ctx)
	}
	if err == nil {
		err = r.vm.Work(ctx, do)
	}
	if err == nil {
		// The capture's own flush has a time limit, which a large step would miss.
		err = r.vm.Work(ctx, flush)
	}
	if err != nil {
		return after, err
	}
	err = r.catalog.launcher.Keep(ctx, r.vm, sandbox.Capture{DiskOnly: true}, func(snapshot string) error {
		r.catalog.collector.Hold(snapshot)
		after = CachedStep{Snapshot: snapshot, Home: r.scope.Home}
		return nil
	})
	if err != nil || s.Type == stepRun || r.vm.Continue(ctx) != nil {
		r.dropVM()
	}
	return after, err
}

func flush(ctx context.Context, agent *guest.Client) error { return agent.Flush(ctx) }

func (r *run) finalize(ctx context.Context) error {
	r.dropVM()
	if r.recipe.Start != "" || r.recipe.Ready != "" {
		inherited := cmp.Or(r.start, new(Start)).Command
		if r.recipe.Start == "" && inherited != "" {
			r.start = &Start{inherited, r.recipe.Ready, r.start.Scope}
		} else {
			r.start = &Start{r.recipe.Start, r.recipe.Ready, r.scope}
		}
	}
	r.shape.Root.User, r.shape.Root.WorkingDir = r.scope.User, r.scope.Dir
	build := Build{Shape: r.shape, Built: &Built{Key: keyOf(r.disk, r.shape, r.scope, r.start, r.job.MinFreeMiB), Env: r.scope.Env, Start: r.start}}
	t, _ := r.catalog.Find(r.who, r.job.TemplateID)
	forced := slices.ContainsFunc(r.recipe.Steps, func(s Step) bool { return s.Force })
	if same := t.withKey(build.Built.Key); same >= 0 && !forced {
		if _, again, err := r.catalog.hold(r.who, t.ID+":"+t.Builds[same].ID); err == nil {
			defer r.catalog.collector.Release(again.Snapshot)
			r.log.say("info", "CACHED The template has this build already")
			return r.record(ctx, again)
		}
	}
	return r.finish(ctx, r.disk, build, r.job.MinFreeMiB, r.log, func(build Build) error { return r.record(ctx, build) })
}

func (t Template) withKey(key string) int {
	return slices.IndexFunc(t.Builds, func(b Build) bool { return b.Built != nil && b.Built.Key == key })
}

// close lets no more jobs join, and returns those that have.
func (r *run) close() []*Job {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.runs, func(_ string, other *run) bool { return other == r })
	return r.members
}

// record gives a build the IDs and tags of all the members.
func (r *run) record(ctx context.Context, build Build) error {
	if err := r.catalog.share(ctx, build); err != nil {
		return err
	}
	name := SplitName(r.who, r.job.Team+"/"+r.job.Name)
	_, err := r.catalog.change(name, func(t Template) (Template, error) {
		members := r.close()
		if ctx.Err() != nil {
			return t, context.Cause(ctx)
		}
		if now, known := t.find(build.ID); known {
			build = now
		} else {
			build.ID, build.Tags, build.CreatedAt = members[0].ID, nil, time.Now().UTC()
		}
		build.Built = new(*build.Built)
		for _, j := range members {
			if build.Tags = slices.Concat(build.Tags, j.Tags); j.ID != build.ID {
				others := build.Built.OtherIDs
				build.Built.OtherIDs = slices.Concat(others[max(0, len(others)+1-maxOtherIDs):], []string{j.ID})
			}
		}
		return t.named(name).with(build)
	})
	return err
}

func (r *run) end(err error) {
	r.cancel(nil)
	// The cause may quote a command or its output, which are not for the server's log.
	if err == nil {
		r.log.say("info", "The template is ready")
		slog.Info("template built", "template", r.job.Name, "build_id", r.job.ID)
	} else {
		r.log.say("error", "%v", err)
		slog.Info("template build failed", "template", r.job.Name, "build_id", r.job.ID, "step", r.step)
	}
	members := r.close()
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, j := range members {
		r.endLocked(j, r.step, err)
	}
}
