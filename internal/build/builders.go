package build

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/singleflight"

	"agentenv/internal/auth"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/sandbox"
	"agentenv/internal/templates"
)

// BuilderTemplate is the template whose sandboxes build Dockerfiles. A team's own template of that name is never taken for it.
const BuilderTemplate = auth.SharedTeam + "/" + templates.Docker

// Builders starts the VMs in which BuildKit runs. Each build has its own, restored from the snapshot that an earlier one has left.
type Builders struct {
	Catalog *templates.Catalog
	Engine  *engine.Engine
	// Resolve returns BuilderTemplate in a size, for this host.
	Resolve func(ctx context.Context, team string, size templates.Size) (templates.Held, error)
	// SetUp makes BuilderTemplate.
	SetUp func(context.Context) error
	// Size is the least that a builder has.
	Size templates.Size

	settingUp singleflight.Group
}

// template returns, held, a builder that has built nothing. It is at least as large as the job's template.
func (bs *Builders) template(ctx context.Context, job Job, log *buildLog) (templates.Held, error) {
	if !bs.isSetUp() {
		log.say("info", "Making the template %s, which is the builder. This takes a few minutes, and only the first build does it", templates.Docker)
		if err := bs.setUp(ctx); err != nil {
			return templates.Held{}, fmt.Errorf("make the builder, as agentenv setup --docker does on the host: %w", err)
		}
	}
	least := bs.Size
	size := templates.Size{VCPUs: max(least.VCPUs, job.Size.VCPUs), MemoryMiB: max(least.MemoryMiB, job.Size.MemoryMiB), DiskMiB: max(least.DiskMiB, job.Size.DiskMiB)}
	return bs.Resolve(ctx, job.Team, size)
}

func (bs *Builders) isSetUp() bool {
	_, held, err := bs.Catalog.Resolve(auth.Root, BuilderTemplate)
	held.Hold.Close()
	return !errors.Is(err, sandbox.ErrNotFound)
}

// setUp goes on if the caller leaves, since other builds may be waiting for it.
func (bs *Builders) setUp(ctx context.Context) error {
	done := bs.settingUp.DoChan("", func() (any, error) {
		if bs.isSetUp() {
			return nil, nil
		}
		return nil, bs.SetUp(context.WithoutCancel(ctx))
	})
	select {
	case result := <-done:
		return result.Err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// start restores a used builder if there is one that works, and else a fresh one.
func (bs *Builders) start(ctx context.Context, job Job, fresh templates.Held, used *collector.Hold, log *buildLog) (kit *buildKit, err error) {
	kit = &buildKit{log: log, dir: workRoot + "/" + job.ID, keepBytes: int64(fresh.DiskMiB) << 20 / 2}
	options := engine.RestoreOptions{Description: "agentenv builder " + job.ID, Snapshot: used.ID()}
	if used != nil {
		if kit.vm, err = bs.Engine.Restore(ctx, options); err == nil {
			kit.resumed = true
			return kit, nil
		}
		log.say("warn", "Building without the cache, which cannot be used: %v", err)
	}
	log.say("info", "Preparing a new builder")
	options.Snapshot = fresh.Snapshot
	if kit.vm, err = bs.Engine.Restore(ctx, options); err != nil {
		return nil, err
	}
	if err := kit.script(ctx, "prepare"); err != nil {
		kit.vm.Kill()
		return nil, err
	}
	return kit, nil
}

// builderState is what a build has left: its builder's snapshot, held, and the image that it made. Either may be missing.
type builderState struct {
	snapshot *collector.Hold
	image    string
}

// useBuilder returns the builder of a kind whose cache is most likely to help: the one that has built the same input,
// or else the template's last, or else the team's last.
func (c *StepCache) useBuilder(kind, key, templateID string) builderState {
	c.mu.Lock()
	defer c.mu.Unlock()
	best, found := c.byKey[key]
	if !found {
		steps := slices.DeleteFunc(slices.Collect(maps.Values(c.byKey)), func(s CachedStep) bool { return s.Builder != kind })
		slices.SortFunc(steps, func(a, b CachedStep) int { return b.UsedAt.Compare(a.UsedAt) })
		own := slices.IndexFunc(steps, func(s CachedStep) bool { return slices.Contains(s.Templates, templateID) })
		if len(steps) > 0 {
			best = steps[max(own, 0)]
		}
	}
	return builderState{c.holds.Hold(best.Snapshot), best.Image}
}

// putBuilder stores a template's builder in place of its earlier ones, whose caches the new one has.
func (c *StepCache) putBuilder(ctx context.Context, key string, s CachedStep, templateID string) error {
	s.UsedAt = time.Now().UTC()
	if err := c.put(ctx, key, s, templateID); err != nil {
		return err
	}
	return c.release(templateID, func(other string, old CachedStep) bool { return old.Builder != "" && other != key })
}
