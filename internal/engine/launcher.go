package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"agentenv/internal/admission"
	"agentenv/internal/guest"
	"agentenv/vmunit/network"
)

// Shape is the size and the defaults of a VM. A sandbox has it from its template, and passes it on to its snapshots.
type Shape struct {
	VCPUs     int `json:"vcpus"`
	MemoryMiB int `json:"memoryMiB"`
	DiskMiB   int `json:"diskMiB"`
	// Root has the defaults of the image.
	Root guest.Root `json:"root"`
	// EnvdVersion is that of the agent inside the snapshot, which may be older than this release's.
	EnvdVersion string `json:"envdVersion"`
}

// Load is what a VM of this shape counts as while it runs.
func (s Shape) Load() admission.Load {
	return admission.Load{Sandboxes: 1, VCPUs: s.VCPUs, MemoryMiB: s.MemoryMiB}
}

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
	// mustFlush makes it an error if that memory could run on this host and yet its cache was not flushed to the disk.
	mustFlush bool
}

// Launch starts a VM from a snapshot that the caller holds.
func (l *Launcher) Launch(ctx context.Context, o LaunchOptions) (*VM, error) {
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
	content := drives{image: platform.Image, disk: o.Snapshot}
	if platform.DiskOnly {
		return l.fromBlank(ctx, o.RestoreOptions, o.Shape, content)
	}
	vm, err := l.fromFlushedDisk(ctx, o, platform.Image)
	if err == nil || o.mustFlush && !errors.Is(err, ErrIncompatible) {
		return vm, err
	}
	slog.Warn("starting from a disk that could not be flushed first", "unit", o.Description, "error", err)
	return l.fromBlank(ctx, o.RestoreOptions, o.Shape, content)
}

// fromFlushedDisk keeps the writes that are still in the memory which is to be dropped.
// It restores that memory with the user's processes frozen, and has the guest flush its cache.
func (l *Launcher) fromFlushedDisk(ctx context.Context, o LaunchOptions, image string) (*VM, error) {
	old, err := l.Engine.Restore(ctx, RestoreOptions{
		Description: "agentenv disk flush", Snapshot: o.Snapshot, Egress: network.Egress{Offline: true}, WasUnresponsive: o.WasUnresponsive, stayFrozen: true,
	})
	if err != nil {
		return nil, err
	}
	defer old.Kill()
	flushed, err := old.Save(ctx, true)
	if err != nil {
		return nil, err
	}
	defer flushed.Close()
	return l.fromBlank(ctx, o.RestoreOptions, o.Shape, drives{image: image, disk: flushed.ID()})
}

// FromImage starts a VM with an image and an empty disk.
func (l *Launcher) FromImage(ctx context.Context, description, image string, shape Shape) (*VM, error) {
	return l.fromBlank(ctx, RestoreOptions{Description: description}, shape, drives{image: image})
}

// FromDisk starts a VM afresh from the disk of a snapshot.
func (l *Launcher) FromDisk(ctx context.Context, description, snapshot string, shape Shape) (*VM, error) {
	return l.Launch(ctx, LaunchOptions{RestoreOptions: RestoreOptions{Description: description, Snapshot: snapshot}, Shape: shape, FromDisk: true, mustFlush: true})
}

// fromBlank restores a blank with other content behind its drives, and mounts that.
func (l *Launcher) fromBlank(ctx context.Context, o RestoreOptions, shape Shape, content drives) (*VM, error) {
	blank, err := l.Blanks.hold(ctx, shape.VCPUs, shape.MemoryMiB)
	if err != nil {
		return nil, err
	}
	defer blank.Close()
	content.diskMiB = shape.DiskMiB
	o.Snapshot, o.drives = blank.ID(), &content
	vm, err := l.Engine.Restore(ctx, o)
	if err != nil {
		return nil, err
	}
	if content.disk == "" {
		err = l.FormatDisk(ctx, l.Engine.Store.DiskPath(vm.Name()), shape.DiskMiB)
	}
	if err == nil {
		err = vm.Call(ctx, func(ctx context.Context, agent *guest.Client) error { return agent.Mount(ctx, shape.Root) })
	}
	if err != nil {
		vm.Kill()
		return nil, fmt.Errorf("mount the image: %w", err)
	}
	return vm, nil
}
