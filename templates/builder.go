package templates

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strconv"

	"agentenv/guest"
	"agentenv/guest/envd"
	"agentenv/internal/ids"
	"agentenv/sandbox"
)

// fromImage completes a build that has its image and shape, and calls keep while its snapshot is held.
// No image is ever booted: this restores the blank snapshot with the image behind its drive, and mounts that.
func (b *Builder) fromImage(ctx context.Context, build Build, keep func(Build) error) error {
	blank, err := b.holdBlank(ctx, build.VCPUs, build.MemoryMiB)
	if err != nil {
		return err
	}
	defer b.Collector.Release(blank)
	vm, err := b.Engine.Restore(ctx, sandbox.Launch{
		Description: "agentenv template build", Snapshot: blank, Image: build.Image, DiskMiB: build.DiskMiB,
	})
	if err != nil {
		return err
	}
	defer vm.Kill()
	if err := formatDisk(ctx, vm.DiskPath(), build.DiskMiB); err != nil {
		return err
	}
	if err := vm.Ask(ctx, func(ctx context.Context, agent *guest.Client) error {
		if err := agent.Mount(ctx, build.Root); err != nil {
			return fmt.Errorf("mount the image: %w", err)
		}
		return rehearse(ctx, agent)
	}); err != nil {
		return err
	}
	return b.capture(ctx, vm, true, func(snapshot string) error {
		build.Snapshot, build.EnvdVersion = snapshot, guest.EnvdVersion
		return keep(build)
	})
}

// capture stores a VM durably, and calls keep while the snapshot is held.
func (b *Builder) capture(ctx context.Context, vm *sandbox.VM, baseline bool, keep func(snapshot string) error) error {
	snapshot := ids.New()
	b.Collector.Hold(snapshot)
	defer b.Collector.Release(snapshot)
	if err := vm.Capture(ctx, sandbox.Capture{Snapshot: snapshot, Baseline: baseline}); err != nil {
		return err
	}
	if err := b.Engine.Sync(ctx, snapshot); err != nil {
		return err
	}
	return keep(snapshot)
}

// rehearse runs a command the way the SDKs do. That brings the shell into the guest's cache,
// and shows the store which pages a first command needs.
func rehearse(ctx context.Context, agent *guest.Client) error {
	command := envd.Command{Cmd: "/bin/bash", Args: []string{"-l", "-c", "echo ready; cat /dev/null"}}
	_, err := agent.Processes().Run(ctx, command, "", io.Discard, io.Discard)
	if envd.IsRefusal(err) { // an image need not have a shell
		return nil
	}
	return err
}

// formatDisk makes the filesystem of a new drive. It runs on the host, before the guest has had any say in the drive's content.
func formatDisk(ctx context.Context, path string, sizeMiB int) error {
	out, err := exec.CommandContext(ctx, "mkfs.ext4", "-q", "-F", "-b", "4096", "-I", "256", "-i", "8192", "-m", "0",
		"-E", "nodiscard,lazy_itable_init=1,lazy_journal_init=1", path, strconv.Itoa(sizeMiB)+"M").CombinedOutput()
	if errors.Is(err, exec.ErrNotFound) {
		return fmt.Errorf("%w: mkfs.ext4 is missing; install the package e2fsprogs", sandbox.ErrUnavailable)
	} else if err != nil {
		return fmt.Errorf("format the disk: %w: %s", err, bytes.TrimSpace(out))
	}
	return nil
}
