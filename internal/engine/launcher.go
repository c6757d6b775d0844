package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"agentenv/internal/collector"
	"agentenv/internal/guest"
	"agentenv/vmunit/network"
)

// Launcher starts VMs in all the ways that there are: from standby, from memory, from a disk alone and from an image.
type Launcher struct {
	Engine  *Engine
	Blanks  *Blanks
	Standby *Standby
	// FormatDisk makes the filesystem of a new drive.
	FormatDisk func(ctx context.Context, path string, sizeMiB int) error
}

// LaunchOptions says how to start a VM from a snapshot.
type LaunchOptions struct {
	RestoreOptions
	Shape Shape
	// FromDisk leaves the snapshot's memory behind.
	FromDisk bool
	// building makes it an error if that memory could run on this host and yet its cache was not flushed to the disk,
	// or if the init does not become ready.
	building bool
	// buildStep is that of guest.Mount.
	buildStep bool
}

// Launch starts a VM from a snapshot that the caller holds.
func (l *Launcher) Launch(ctx context.Context, o LaunchOptions) (*VM, error) {
	o.shape = o.Shape
	if !o.FromDisk {
		if vm := l.Standby.take(ctx, o.RestoreOptions); vm != nil {
			return vm, nil
		}
	}
	platform, err := l.Engine.Describe(ctx, o.Snapshot)
	if err != nil {
		return nil, err
	}
	if !o.FromDisk && !platform.DiskOnly {
		return l.Engine.restore(ctx, o.RestoreOptions, platform)
	}
	content := drives{image: platform.Image, disk: o.Snapshot, grown: platform.DiskMiB < o.Shape.DiskMiB}
	if platform.DiskOnly {
		return l.fromBlank(ctx, o, content)
	}
	vm, err := l.fromFlushedDisk(ctx, o, content)
	if err == nil || o.building && !errors.Is(err, ErrIncompatible) {
		return vm, err
	}
	slog.Warn("starting from a disk that could not be flushed first", "unit", o.Description, "error", err)
	return l.fromBlank(ctx, o, content)
}

// FlushedDisk returns a durable snapshot of another's disk alone, with the writes that are still in its memory.
// It restores that memory with the user's processes frozen, and has the guest flush its cache.
func (l *Launcher) FlushedDisk(ctx context.Context, of RestoreOptions) (*collector.Hold, error) {
	old, err := l.Engine.Restore(ctx, RestoreOptions{
		Description: "agentenv disk flush", Team: of.Team, Snapshot: of.Snapshot, Egress: network.Egress{Offline: true}, WasUnresponsive: of.WasUnresponsive, stayFrozen: true,
	})
	if err != nil {
		return nil, err
	}
	defer old.Kill()
	return old.Save(ctx, true)
}

func (l *Launcher) fromFlushedDisk(ctx context.Context, o LaunchOptions, content drives) (*VM, error) {
	flushed, err := l.FlushedDisk(ctx, o.RestoreOptions)
	if err != nil {
		return nil, err
	}
	defer flushed.Close()
	content.disk = flushed.ID()
	return l.fromBlank(ctx, o, content)
}

// BuildOptions says how to start a VM that a template is to be made in.
type BuildOptions struct {
	Description string
	Shape       Shape
	// Step says that it runs a step of a recipe.
	Step bool
	Surroundings
}

// Surroundings are the variables and the egress rules with which a VM's init starts.
type Surroundings struct {
	Env    map[string]string
	Egress network.Egress
}

func (b BuildOptions) launch(snapshot string) LaunchOptions {
	return LaunchOptions{
		RestoreOptions: RestoreOptions{Description: b.Description, Snapshot: snapshot, Env: b.Env, Egress: b.Egress},
		Shape:          b.Shape, FromDisk: true, building: true, buildStep: b.Step,
	}
}

// FromImage starts a VM with an image and an empty disk.
func (l *Launcher) FromImage(ctx context.Context, image string, b BuildOptions) (*VM, error) {
	return l.fromBlank(ctx, b.launch(""), drives{image: image})
}

// FromDisk starts a VM afresh from the disk of a snapshot.
func (l *Launcher) FromDisk(ctx context.Context, snapshot string, b BuildOptions) (*VM, error) {
	return l.Launch(ctx, b.launch(snapshot))
}

// fromBlank restores a blank with other content behind its drives, mounts that, and waits for its init.
func (l *Launcher) fromBlank(ctx context.Context, o LaunchOptions, content drives) (*VM, error) {
	blank, err := l.Blanks.hold(ctx, o.Shape.Machine())
	if err != nil {
		return nil, err
	}
	defer blank.Close()
	content.diskMiB = o.Shape.DiskMiB
	o.Snapshot, o.drives, o.shape = blank.ID(), &content, o.Shape
	vm, err := l.Engine.Restore(ctx, o.RestoreOptions)
	if err != nil {
		return nil, err
	}
	if content.disk == "" {
		err = l.FormatDisk(ctx, l.Engine.Store.DiskPath(vm.Name()), content.diskMiB)
	}
	if err == nil {
		mount := guest.Mount{Root: o.Shape.Root, BuildStep: o.buildStep, ReadyLimit: l.Engine.readyLimit()}
		if content.grown {
			mount.GrowDiskMiB = content.diskMiB
		}
		err = vm.Call(ctx, func(ctx context.Context, agent *guest.Client) error { return agent.Mount(ctx, mount) })
	}
	if err != nil {
		vm.Kill()
		return nil, fmt.Errorf("mount the image: %w", err)
	}
	if err = o.Links.attach(ctx, vm); err == nil {
		err = awaitInit(ctx, vm, o.Shape.Root.Init, o.building)
	}
	if err != nil {
		vm.Kill()
		return nil, err
	}
	return vm, nil
}

// readyLimit is how long an init may take to become ready.
func (e *Engine) readyLimit() time.Duration { return max(10*time.Minute, 30*e.GuestTimeout) }

// awaitInit waits until the entrypoint or systemd is ready. Unless that is required, it waits less long and
// lets a failure pass, which the guest has logged: a sandbox whose service is broken still has its user's files.
func awaitInit(ctx context.Context, vm *VM, init string, required bool) error {
	if init == "" {
		return nil
	}
	limit := vm.engine.slowTimeout()
	if required {
		limit += vm.engine.readyLimit()
	}
	err := vm.callWithin(ctx, limit, func(ctx context.Context) error { return vm.agent.AwaitReady(ctx, init) })
	if err == nil || ctx.Err() != nil {
		return err
	}
	if err = vm.slot.Explain(err); vm.Life().Err() != nil {
		return fmt.Errorf("%w: while %s was starting, %w", guest.ErrInit, init, err)
	}
	if required {
		return err
	}
	return nil
}
