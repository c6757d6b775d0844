package templates

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"regexp"
	"time"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/sandbox"
)

const (
	readyLimit = 10 * time.Minute
	// defaultReady is E2B's, for a start command that comes without one.
	defaultReady = "sleep 20"
)

// readyTools stands in for the programs that the SDKs' ready helpers call, since images are not altered to have them.
//
//go:embed ready.sh
var readyTools string

var readyHelper = regexp.MustCompile(`^(\[ -n "\$\(ss -Htuln sport = :\d+\)" \]$|ss -tuln \| grep|pgrep \S+ > /dev/null$|curl -s -o /dev/null -w "%\{http_code\}" )`)

// finish starts a fresh VM from a disk, runs the build's start command, and calls keep while the snapshot is held.
func (b *Builder) finish(ctx context.Context, disk string, build Build, minFreeMiB int, log *buildLog, keep func(Build) error) error {
	launcher := b.catalog.launcher
	identity, err := launcher.Identity(ctx)
	if err != nil {
		return err
	}
	vm, err := launcher.FromDisk(ctx, "agentenv template build", disk, build.Shape)
	if err != nil {
		return err
	}
	defer vm.Kill()
	if err := vm.Work(ctx, func(ctx context.Context, agent *guest.Client) error {
		found, err := agent.Prepare(ctx, guest.Prepare{User: build.Root.User})
		if free := found.FreeBytes >> 20; err == nil && free < uint64(minFreeMiB) {
			return fmt.Errorf("%d MiB of the disk are free, and minFreeDiskMb asks for %d; a build from a template keeps the size of its disk", free, minFreeMiB)
		}
		if start := build.Built.Start; err == nil && start != nil {
			err = start.run(ctx, agent, log)
		}
		if err != nil {
			return err
		}
		// Flushed, so that the disk alone is whole on a host that cannot run this memory.
		return errors.Join(agent.Flush(ctx), rehearse(ctx, agent))
	}); err != nil {
		return err
	}
	return launcher.Keep(ctx, vm, sandbox.Capture{}, func(snapshot string) error {
		build.Snapshot, build.EnvdVersion, build.VMM = snapshot, guest.EnvdVersion, identity.String()
		return keep(build)
	})
}

// finishAgain makes a build of a recipe again for this host's VMM and CPU, from its disk.
func (b *Builder) finishAgain(ctx context.Context, stale Build, keep func(Build) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer time.AfterFunc(b.catalog.Builds.Timeout, cancel).Stop()
	return b.finish(ctx, stale.Snapshot, stale, 0, new(buildLog), keep)
}

// run returns once the ready command has succeeded, with the start command left running.
func (s *Start) run(ctx context.Context, agent *guest.Client, log *buildLog) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer time.AfterFunc(readyLimit, func() { cancel(fmt.Errorf("the template was not ready after %s", readyLimit)) }).Stop()
	if s.Command != "" {
		log.say("info", "Starting: %.500s", s.Command)
		begun, markBegun := context.WithCancel(ctx)
		go func() {
			defer markBegun()
			if err := (command{text: s.Command, scope: s.Scope, log: log, started: func(envd.Selector) { markBegun() }}).run(ctx, agent); err != nil {
				cancel(fmt.Errorf("the start command has failed: %w", err))
			}
		}()
		<-begun.Done()
	}
	ready := command{text: cmp.Or(s.Ready, defaultReady), scope: s.Scope}
	if readyHelper.MatchString(ready.text) {
		ready.prelude = readyTools
	}
	log.say("info", "Waiting for: %.500s", ready.text)
	var last error
	for delay := 100 * time.Millisecond; ; delay = min(2*delay, 2*time.Second) {
		err := ready.run(ctx, agent)
		if ctx.Err() != nil {
			return errors.Join(context.Cause(ctx), last)
		}
		if _, failed := errors.AsType[exitError](err); !failed {
			return err
		}
		select {
		case <-time.After(delay):
		case <-ctx.Done():
		}
		last = err
	}
}
