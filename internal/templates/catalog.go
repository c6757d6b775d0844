package templates

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sync/singleflight"

	"agentenv/imagecache"
	"agentenv/internal/auth"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
)

// Config is the settings of a Catalog.
type Config struct {
	// Defaults is the size of new templates that do not ask for another.
	Defaults Size
	// AutomaticBytes bounds the automatic templates that nothing uses.
	AutomaticBytes int64
	Builds         BuildConfig
	Teams          *auth.Teams
	// Cluster is nil on a host that is on its own.
	Cluster *Cluster
}

// Catalog is the templates of this host, or of its cluster.
type Catalog struct {
	Config
	// Builder makes templates from recipes.
	Builder   *Builder
	launcher  *sandbox.Launcher
	automatic *automatics
	sandboxes *sandbox.Manager
	collector *sandbox.Collector
	kept      records.Keeper[Template]
	rebuilds  singleflight.Group
	pools     atomic.Pointer[map[string]int]
	changes   chan struct{}
	measures  measures

	mu      sync.RWMutex
	byID    map[string]Template
	byName  map[string]string
	byTeam  map[string]map[string]bool // IDs
	weights map[string]int             // by team
}

// Table is where templates are recorded.
func Table(db *records.DB) records.Table[Template] {
	return records.NewTable[Template](db, "templates")
}

// Open loads the templates.
func Open(db *records.DB, launcher *sandbox.Launcher, sandboxes *sandbox.Manager, config Config) (c *Catalog, err error) {
	c = &Catalog{
		Config: config, launcher: launcher, sandboxes: sandboxes, collector: launcher.Collector, kept: records.Keep(Table(db)),
		byID: map[string]Template{}, byName: map[string]string{}, byTeam: map[string]map[string]bool{}, weights: map[string]int{}, changes: make(chan struct{}, 1),
	}
	c.SetPools(nil)
	sandboxes.MeasureStoredWith(c.Stored)
	if c.automatic, err = openAutomatics(db, c.collector); err != nil {
		return nil, err
	}
	if c.Builder, err = openBuilder(db, c); err != nil {
		return nil, err
	}
	c.collector.Trim = func(ctx context.Context) (int64, error) {
		reserved, err := c.trim(ctx, c.AutomaticBytes)
		return reserved, errors.Join(err, c.Builder.steps.trim(ctx, c.Builds.StepBytes))
	}
	if config.Cluster != nil {
		c.kept = config.Cluster.Keeper
	}
	return c, c.kept.Follow(c.swap)
}

// swap replaces a template in memory.
func (c *Catalog) swap(id string, now *Template) {
	defer c.changed()
	c.mu.Lock()
	defer c.mu.Unlock()
	old, t := c.byID[id], *cmp.Or(now, new(Template))
	delete(c.byID, old.ID)
	delete(c.byName, old.Team+"/"+old.Name)
	delete(c.byTeam[old.Team], old.ID)
	c.weights[old.Team] -= old.weight()
	c.weights[t.Team] += t.weight()
	if t.ID != "" {
		if c.byTeam[t.Team] == nil {
			c.byTeam[t.Team] = map[string]bool{}
		}
		c.byID[t.ID], c.byTeam[t.Team][t.ID] = t, true
	}
	if t.Name != "" {
		c.byName[t.Team+"/"+t.Name] = t.ID
	}
	for _, b := range t.Builds {
		c.collector.Hold(b.Snapshot)
	}
	for _, b := range old.Builds {
		c.collector.Release(b.Snapshot)
	}
}

// Find returns the template that a reference names, whatever its tag.
func (c *Catalog) Find(who auth.Caller, reference string) (Template, error) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	t := c.findLocked(SplitName(who, reference))
	if t.ID == "" {
		return t, notFound(reference)
	}
	return t, nil
}

// List returns the templates that a caller can use, in no order.
func (c *Catalog) List(who auth.Caller) (list []Template) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if who.Local {
		return slices.Collect(maps.Values(c.byID))
	}
	for _, team := range slices.Compact([]string{who.Team, auth.SharedTeam}) {
		for id := range c.byTeam[team] {
			list = append(list, c.byID[id])
		}
	}
	return list
}

// Count returns how many templates there are.
func (c *Catalog) Count() int {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return len(c.byID)
}

// hold resolves a reference and holds its snapshot, which the caller must release.
func (c *Catalog) hold(who auth.Caller, reference string) (Template, Build, error) {
	name := SplitName(who, reference)
	c.mu.RLock()
	defer c.mu.RUnlock()
	t := c.findLocked(name)
	build, ok := t.find(cmp.Or(name.Tag, DefaultTag))
	switch {
	case ok:
		c.collector.Hold(build.Snapshot)
		return t, build, nil
	case t.ID != "" && (name.Name != Interpreter || name.Tag != ""):
		return t, build, fmt.Errorf("template %.200q was %w: that tag does not exist", reference, sandbox.ErrNotFound)
	case !c.launcher.Installed():
		return t, build, sandbox.ErrNotSetUp
	case name.Name == Interpreter:
		return t, build, fmt.Errorf("template %q was %w: it does not exist yet; run agentenv setup --code-interpreter on the host", Interpreter, sandbox.ErrNotFound)
	case name.Name == Base:
		return t, build, fmt.Errorf("%w: it has no template %q; run agentenv setup on the host", sandbox.ErrUnavailable, Base)
	}
	return t, build, fmt.Errorf("template %.200q was %w: it does not exist; build it, make it with agentenv pull, or name an image with its registry, as in docker.io/library/python:3.13", reference, sandbox.ErrNotFound)
}

// Create starts a sandbox from a template or an image. Zeros in size mean what that has.
// prepare sees the spec that the template gives, and may complete or refuse it.
func (c *Catalog) Create(ctx context.Context, who auth.Caller, reference string, size Size, timeout time.Duration, prepare func(*sandbox.Spec) error) (sandbox.Sandbox, error) {
	if err := prepare(new(sandbox.Spec)); err != nil { // before what may be a long pull
		return sandbox.Sandbox{}, err
	}
	t, build, err := c.holdSized(ctx, who, reference, size)
	if err != nil {
		return sandbox.Sandbox{}, err
	}
	defer c.collector.Release(build.Snapshot)
	spec := sandbox.Spec{Team: who.Team, TemplateID: t.ID, Alias: t.Name, Shape: build.Shape, Env: maps.Clone(build.Env)}
	if err := prepare(&spec); err != nil {
		return sandbox.Sandbox{}, err
	}
	return c.sandboxes.Create(ctx, build.Snapshot, spec, timeout)
}

func (c *Catalog) holdSized(ctx context.Context, who auth.Caller, reference string, size Size) (Template, Build, error) {
	if imagecache.NamesRegistry(reference) {
		return c.holdOfImage(ctx, who.Team, reference, size)
	}
	t, build, err := c.holdCurrent(ctx, who, reference)
	if size = size.or(sizeOf(build.Shape)); err != nil || size == sizeOf(build.Shape) {
		return t, build, err
	}
	defer c.collector.Release(build.Snapshot)
	build, err = c.holdResized(ctx, who.Team, build, size)
	return t, build, err
}

// holdCurrent is hold, after making a build again, where that is possible, if the VMM or the CPU has changed.
func (c *Catalog) holdCurrent(ctx context.Context, who auth.Caller, reference string) (Template, Build, error) {
	t, build, err := c.hold(who, reference)
	if err != nil || build.VMM == "" {
		return t, build, err
	}
	identity, err := c.launcher.Identity(ctx)
	if err == nil && identity.Keeps(build.VMM) {
		return t, build, nil
	}
	defer c.collector.Release(build.Snapshot)
	if err == nil && c.Cluster != nil && build.Image != "" { // the build still suits other nodes
		build, err = c.holdResized(ctx, who.Team, build, sizeOf(build.Shape))
		return t, build, err
	} else if err == nil {
		err = c.rebuild(ctx, t, build)
	}
	if err != nil {
		return t, build, err
	}
	return c.hold(who, reference)
}

// rebuild makes a build again for this host's VMM and CPU. It goes on if the caller leaves, and the caller's retry joins it.
func (c *Catalog) rebuild(ctx context.Context, of Template, stale Build) error {
	_, err, _ := c.rebuilds.Do(stale.Snapshot, func() (any, error) {
		remake := c.fromImage
		if stale.Built != nil {
			remake = c.Builder.finishAgain
		}
		return nil, remake(context.WithoutCancel(ctx), stale, func(fresh Build) error {
			if err := c.share(context.WithoutCancel(ctx), fresh); err != nil {
				return err
			}
			_, err := c.change(SplitName(auth.Root, of.Team+"/"+of.ID), func(t Template) (Template, error) {
				t.Builds = slices.Clone(t.Builds)
				for i, b := range t.Builds {
					if b.Snapshot == stale.Snapshot {
						t.Builds[i].Snapshot, t.Builds[i].Shape, t.Builds[i].VMM = fresh.Snapshot, fresh.Shape, fresh.VMM
					}
				}
				return t, nil
			})
			return err
		})
	})
	return err
}

// change stores what edit makes of a template. edit gets the zero Template if there is none.
func (c *Catalog) change(name Name, edit func(Template) (Template, error)) (t Template, err error) {
	err = c.kept.Change(func() (_ string, _ *Template, err error) {
		old := c.owned(name)
		if t, err = edit(old); len(t.Builds) == 0 {
			return old.ID, nil, err
		}
		return t.ID, &t, cmp.Or(err, c.checkGrowth(old, t))
	})
	return t, err
}

// add records a build under a name.
func (c *Catalog) add(ctx context.Context, name Name, build Build) (Template, error) {
	if err := c.share(ctx, build); err != nil {
		return Template{}, err
	}
	return c.change(name, func(t Template) (Template, error) {
		build.ID, build.Tags, build.CreatedAt = uuid.NewString(), []string{cmp.Or(name.Tag, DefaultTag)}, time.Now().UTC()
		return t.named(name).with(build)
	})
}

// Snapshot makes a template of a running sandbox, which goes on. The new build is the template's last.
func (c *Catalog) Snapshot(ctx context.Context, sandboxID, reference string, diskOnly bool) (t Template, err error) {
	owner := auth.Caller{Team: c.sandboxes.TeamOf(sandboxID)}
	name := SplitName(owner, "")
	if owner.Team == "" {
		return t, sandbox.NoSandbox(sandboxID)
	} else if reference != "" {
		if name, err = ParseName(owner, reference); err != nil {
			return t, err
		}
	}
	err = c.sandboxes.Snapshot(ctx, sandboxID, diskOnly, func(source sandbox.Sandbox, snapshot string) (err error) {
		t, err = c.add(context.WithoutCancel(ctx), name, Build{Snapshot: snapshot, Shape: source.Shape, SandboxID: source.ID, Env: source.Env})
		return err
	})
	return t, err
}

// SnapshotOf returns the ID under which the store has what a reference names.
func (c *Catalog) SnapshotOf(ctx context.Context, who auth.Caller, reference string) (string, error) {
	_, build, err := c.holdSized(ctx, who, reference, Size{})
	if err == nil {
		c.collector.Release(build.Snapshot)
	}
	return build.Snapshot, err
}

// RollBack is that of the sandboxes, to the template or snapshot that a reference names, if there is one.
func (c *Catalog) RollBack(ctx context.Context, sandboxID, reference string, o sandbox.ConnectOptions, fallback time.Duration) (sandbox.Sandbox, error) {
	var to sandbox.Origin
	if reference != "" {
		_, build, err := c.holdCurrent(ctx, auth.Caller{Team: c.sandboxes.TeamOf(sandboxID)}, reference)
		if err != nil {
			return sandbox.Sandbox{}, err
		}
		defer c.collector.Release(build.Snapshot)
		to = sandbox.Origin{Snapshot: build.Snapshot, Saved: sandbox.Saved{At: build.CreatedAt}, Shape: &build.Shape}
	}
	return c.sandboxes.RollBack(ctx, sandboxID, to, o, fallback)
}

// Delete removes a template, or only one build if the reference has a tag and other builds remain.
// As on E2B, a template cannot be removed while sandboxes made from it exist.
func (c *Catalog) Delete(who auth.Caller, reference string) error {
	name, err := c.existing(who, reference)
	if err != nil {
		return err
	}
	_, err = c.change(name, func(t Template) (Template, error) {
		build, found := t.find(name.Tag)
		if id := c.Builder.unbuilt(name); t.ID == "" && name.Tag == "" && id != "" {
			c.Builder.forget(id)
			return t, errOnlyBuilding
		}
		if t.ID == "" || name.Tag != "" && !found {
			return t, notFound(reference)
		}
		t.Builds = slices.DeleteFunc(slices.Clone(t.Builds), func(b Build) bool { return name.Tag == "" || b.ID == build.ID })
		if len(t.Builds) > 0 {
			return t, nil
		}
		if err := c.checkUnused(t, reference); err != nil {
			return t, err
		}
		c.Builder.forget(t.ID)
		return t, nil
	})
	if errors.Is(err, errOnlyBuilding) {
		return nil
	}
	return err
}

var errOnlyBuilding = errors.New("the template has had no build that succeeded")
