package sandbox

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os/exec"
	"strconv"

	"agentenv/internal/guest"
	"agentenv/internal/ids"
	"agentenv/vmunit/network"
)

// launch says how to start a sandbox's VM.
type launch struct {
	Launch
	shape Shape
	// fromDisk leaves the snapshot's memory behind.
	fromDisk bool
	// mustFlush makes it an error if that memory could run here and yet was not flushed.
	mustFlush bool
}

func (b *Launcher) launch(ctx context.Context, l launch) (machine, error) {
	if !l.fromDisk {
		if vm := b.takeStandby(ctx, l.Launch); vm != nil {
			return vm, nil
		}
	}
	vm, err := b.restoreOrRestart(ctx, l)
	if err != nil {
		return nil, err
	}
	return vm, nil
}

func (b *Launcher) restoreOrRestart(ctx context.Context, l launch) (vm *VM, err error) {
	stored, err := b.Describe(ctx, l.Snapshot)
	if err != nil {
		return nil, err
	}
	if !l.fromDisk && !stored.DiskOnly {
		return b.restore(ctx, l.Launch, stored)
	}
	restart := func(disk string) (err error) {
		vm, err = b.onBlank(ctx, l.Launch, l.shape, drives{image: stored.Image, disk: disk})
		return err
	}
	// Part of what the guest wrote is still in the memory that is to be dropped. It is woken, with its processes frozen, to flush that.
	if !stored.DiskOnly {
		old, err := b.Restore(ctx, Launch{Description: "agentenv disk flush", Snapshot: l.Snapshot, Egress: network.Egress{Offline: true}, frozen: true, silent: l.silent})
		if err == nil {
			defer old.Kill()
			err = b.Keep(ctx, old, Capture{DiskOnly: true}, restart)
		}
		if err == nil {
			return vm, nil
		} else if l.mustFlush && !errors.Is(err, ErrIncompatible) {
			return nil, err
		}
		slog.Warn("starting from a disk that could not be flushed first", "unit", l.Description, "error", err)
	}
	err = restart(l.Snapshot)
	return vm, err
}

// FromImage starts a VM with an image and an empty disk.
func (b *Launcher) FromImage(ctx context.Context, description, image string, shape Shape) (*VM, error) {
	return b.onBlank(ctx, Launch{Description: description}, shape, drives{image: image})
}

// FromDisk starts a VM afresh from the disk of a snapshot.
func (b *Launcher) FromDisk(ctx context.Context, description, snapshot string, shape Shape) (*VM, error) {
	return b.restoreOrRestart(ctx, launch{Launch: Launch{Description: description, Snapshot: snapshot}, shape: shape, fromDisk: true, mustFlush: true})
}

// onBlank restores the blank with other content behind its drives, and mounts that. It is as good as a boot, and far quicker.
func (b *Launcher) onBlank(ctx context.Context, l Launch, shape Shape, behind drives) (vm *VM, err error) {
	if l.Snapshot, err = b.holdBlank(ctx, shape.VCPUs, shape.MemoryMiB); err != nil {
		return nil, err
	}
	defer b.Collector.Release(l.Snapshot)
	behind.diskMiB, l.behind = shape.DiskMiB, &behind
	if vm, err = b.Restore(ctx, l); err != nil {
		return nil, err
	}
	if behind.disk == "" {
		err = formatDisk(ctx, vm.DiskPath(), shape.DiskMiB)
	}
	if err == nil {
		err = vm.Ask(ctx, func(ctx context.Context, agent *guest.Client) error { return agent.Mount(ctx, shape.Root) })
	}
	if err != nil {
		vm.Kill()
		return nil, fmt.Errorf("mount the image: %w", err)
	}
	return vm, nil
}

// Keep captures a VM durably, leaving it stopped, and calls use while the snapshot is held.
func (b *Launcher) Keep(ctx context.Context, vm *VM, c Capture, use func(snapshot string) error) error {
	c.Snapshot = ids.New()
	b.Collector.Hold(c.Snapshot)
	defer b.Collector.Release(c.Snapshot)
	if _, err := vm.Capture(ctx, c); err != nil {
		return err
	}
	if err := b.Sync(ctx, c.Snapshot); err != nil {
		return err
	}
	return use(c.Snapshot)
}

// formatDisk makes the filesystem of a new drive. It runs on the host, before the guest has had any say in the drive's content.
func formatDisk(ctx context.Context, path string, sizeMiB int) error {
	out, err := exec.CommandContext(ctx, "mkfs.ext4", "-q", "-F", "-b", "4096", "-I", "256", "-i", "8192", "-m", "0",
		"-E", "nodiscard,lazy_itable_init=1,lazy_journal_init=1", path, strconv.Itoa(sizeMiB)+"M").CombinedOutput()
	if errors.Is(err, exec.ErrNotFound) {
		return fmt.Errorf("%w: mkfs.ext4 is missing; install the package e2fsprogs", ErrUnavailable)
	} else if err != nil {
		return fmt.Errorf("format the disk: %w: %s", err, bytes.TrimSpace(out))
	}
	return nil
}
