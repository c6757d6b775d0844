// Package build makes templates: of an image alone, or by following a recipe of steps. It also keeps the
// caches that this needs within their limits.
package build

import (
	"context"
	"fmt"
	"io"
	"slices"
	"time"

	"golang.org/x/sync/singleflight"

	"agentenv/imagecache"
	"agentenv/internal/auth"
	"agentenv/internal/engine"
	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/records"
	"agentenv/internal/templates"
)

const vmDescription = "agentenv template build"

// Maker makes the snapshot of a build, and records it in the catalog.
type Maker struct {
	Launcher *engine.Launcher
	Catalog  *templates.Catalog
	// Share puts a snapshot where every node of the cluster can get it. It does nothing on a single host.
	Share func(ctx context.Context, snapshot string) error
	// Timeout bounds a whole build.
	Timeout time.Duration

	rebuilds singleflight.Group
}

// OfImage is the start of a build that is only an image.
func OfImage(image imagecache.Image, size templates.Size, init string) templates.Build {
	root := guest.Root{Env: image.Env, User: image.User, WorkingDir: image.WorkingDir, Entrypoint: entrypointOf(image)}
	return templates.Build{Image: image.ID, Shape: size.Shape(root.WithInit(init))}
}

// Make gives a new snapshot to a build that has a shape. It starts from the build's image,
// or if it has none from the disk of its snapshot. The caller holds that.
func (m *Maker) Make(ctx context.Context, build templates.Build, around engine.Surroundings) (templates.Held, error) {
	if build.Root.Init == guest.InitEntrypoint && build.Root.Entrypoint == nil {
		return templates.Held{}, fmt.Errorf("%w: it has neither ENTRYPOINT nor CMD, or was pulled by a release that did not keep them", guest.ErrInit)
	}
	options := engine.BuildOptions{Description: vmDescription, Shape: build.Shape, Surroundings: around}
	if build.Image == "" {
		return m.finishAgain(ctx, build, options)
	}
	vm, err := m.Launcher.FromImage(ctx, build.Image, options)
	if err != nil {
		return templates.Held{}, err
	}
	defer vm.Kill()
	if err := vm.Call(ctx, WarmUp); err != nil {
		return templates.Held{}, err
	}
	return m.capture(ctx, vm, build)
}

func (m *Maker) capture(ctx context.Context, vm *engine.VM, build templates.Build) (templates.Held, error) {
	identity, err := m.Launcher.Engine.Identity(ctx)
	if err != nil {
		return templates.Held{}, err
	}
	snapshot, err := vm.Save(ctx, false)
	if err != nil {
		return templates.Held{}, err
	}
	build.Snapshot, build.EnvdVersion, build.VMM = snapshot.ID(), guest.EnvdVersion, identity.String()
	return templates.Held{Build: build, Hold: snapshot}, nil
}

// WarmUp runs a command the way the SDKs do. That brings the shell into the guest's cache,
// and shows the store which pages a first command needs. Where Docker runs, that is likely to be Docker's client.
func WarmUp(ctx context.Context, agent *guest.Client) error {
	command := envd.Command{Cmd: "/bin/bash", Args: []string{"-l", "-c", "echo ready; cat /dev/null; [ -S /run/docker.sock ] && timeout 30 docker ps"}}
	_, err := agent.Processes().Run(ctx, command, "", io.Discard, io.Discard)
	if envd.IsRefusal(err) { // an image need not have a shell
		return nil
	}
	return err
}

// Add records a build under a name. It is shared first, since any node may then be asked for it.
func (m *Maker) Add(ctx context.Context, name templates.Name, build templates.Build) (templates.Template, error) {
	if err := m.Share(ctx, build.Snapshot); err != nil {
		return templates.Template{}, err
	}
	return m.Catalog.Add(name, build)
}

// Rebuild makes a build again for this host's VMM and CPU. It goes on if the caller leaves, and the caller's retry joins it.
func (m *Maker) Rebuild(ctx context.Context, of templates.Template, stale templates.Build) error {
	_, err, _ := m.rebuilds.Do(stale.Snapshot, func() (any, error) { return nil, m.rebuild(context.WithoutCancel(ctx), of, stale) })
	return err
}

func (m *Maker) rebuild(ctx context.Context, of templates.Template, stale templates.Build) error {
	fresh, err := m.Make(ctx, stale, engine.Surroundings{})
	if err != nil {
		return err
	}
	defer fresh.Hold.Close()
	if err := m.Share(ctx, fresh.Snapshot); err != nil {
		return err
	}
	_, err = m.Catalog.Change(of.AsRoot(), func(t templates.Template) (templates.Template, error) {
		t.Builds = slices.Clone(t.Builds)
		for i := range t.Builds {
			if b := &t.Builds[i]; b.Snapshot == stale.Snapshot {
				b.Snapshot, b.Shape, b.VMM = fresh.Snapshot, fresh.Shape, fresh.VMM
			}
		}
		return t, nil
	})
	return err
}

// MergeFrom moves the templates that a host had on its own to its cluster, as Catalog.Merge describes.
// Those that setup made are dropped if the cluster has its own.
func (m *Maker) MergeFrom(ctx context.Context, db *records.DB, suffix string) error {
	return records.Drain(templates.Table(db), func(_ string, own templates.Template) error {
		madeBySetup := own.Team == auth.SharedTeam && (own.Name == templates.Base || templates.SetupFlag(own.Name) != "")
		if madeBySetup && m.Catalog.Owned(own.AsRoot()).ID != "" {
			return nil
		}
		for _, snapshot := range own.Snapshots() {
			if err := m.Share(ctx, snapshot); err != nil {
				return err
			}
		}
		return m.Catalog.Merge(own, suffix)
	})
}
