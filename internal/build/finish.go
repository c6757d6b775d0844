package build

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"regexp"
	"time"

	"agentenv/internal/engine"
	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/pace"
	"agentenv/internal/templates"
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

// finish starts a fresh VM from a disk, runs the build's start command, and captures the VM.
func (m *Maker) finish(ctx context.Context, disk string, build templates.Build, options engine.BuildOptions, minFreeMiB int, log *buildLog) (templates.Held, error) {
	vm, err := m.Launcher.FromDisk(ctx, disk, options)
	if err != nil {
		return templates.Held{}, err
	}
	defer vm.Kill()
	err = vm.CallUnbounded(ctx, func(ctx context.Context, agent *guest.Client) error {
		found, err := agent.Prepare(ctx, guest.Prepare{User: build.Root.User})
		if err != nil {
			return err
		}
		if free := found.FreeBytes >> 20; free < uint64(minFreeMiB) {
			return fmt.Errorf("%d MiB of the disk are free, and minFreeDiskMb asks for %d; a build from a template keeps the size of its disk", free, minFreeMiB)
		}
		if build.Built != nil && build.Built.Start != nil {
			if err := runStart(ctx, agent, build.Built.Start, log); err != nil {
				return err
			}
		}
		// With the cache flushed, the disk alone is whole on a host that cannot run this memory.
		return errors.Join(agent.Flush(ctx), WarmUp(ctx, agent))
	})
	if err != nil {
		return templates.Held{}, err
	}
	return m.capture(ctx, vm, build)
}

// finishAgain makes a build again from its disk, for this host's VMM and CPU or with another init.
func (m *Maker) finishAgain(ctx context.Context, stale templates.Build, options engine.BuildOptions) (templates.Held, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer time.AfterFunc(m.Timeout, cancel).Stop()
	return m.finish(ctx, stale.Snapshot, stale, options, 0, new(buildLog))
}

// runStart returns once the ready command has succeeded, with the start command left running.
func runStart(ctx context.Context, agent *guest.Client, s *templates.Start, log *buildLog) error {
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
		pace.Sleep(ctx, delay)
		last = err
	}
}
