package main

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"

	"agentenv/auth"
	"agentenv/httpapi"
	"agentenv/imagecache"
	"agentenv/records"
	"agentenv/sandbox"
	"agentenv/settings"
	"agentenv/setup"
	"agentenv/snapshots"
	"agentenv/templates"
	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

// server wires the parts of the API service together.
type server struct {
	settings *settings.Settings
	choices
	listen string // the public address, for status

	db           *records.DB
	supervisor   vmunit.Supervisor
	storeService *helper
	imageService *helper
	store        *snapshots.Client
	pool         *vmunit.Pool
	engine       *sandbox.Engine
	config       httpapi.Config

	// inUse is set while VMs may be running, which need the helpers and the network rules to stay.
	inUse bool
	undo  []func()
}

func (s *server) onClose(fn func()) { s.undo = append(s.undo, fn) }

// close takes the parts down in reverse.
func (s *server) close() {
	for _, fn := range slices.Backward(s.undo) {
		fn()
	}
}

func openServer(ctx context.Context, config *settings.Settings) (*server, error) {
	s := &server{settings: config}
	for _, step := range []func(context.Context) error{s.openData, s.openHelpers, s.openSlots, s.openSandboxes} {
		if err := step(ctx); err != nil {
			s.close()
			return nil, err
		}
	}
	s.startBackground()
	return s, nil
}

func (s *server) openData(context.Context) (err error) {
	if err := setup.FirstUnmet(setup.ServerRequirements); err != nil {
		return err
	}
	if s.choices, err = choose(s.settings); err != nil {
		return err
	}
	// These two folders are all that stands between other users and the sandboxes.
	for _, dir := range []string{s.settings.DataDir, s.settings.RunDir} {
		if err := errors.Join(os.MkdirAll(dir, 0o700), os.Chmod(dir, 0o700)); err != nil {
			return err
		}
	}
	if s.db, err = records.Open(s.settings.Data("records.db")); err != nil {
		return err
	}
	s.onClose(func() { _ = s.db.Close() }) // every write is on disk already
	running, err := sandbox.RunningSlots(s.db)
	s.inUse = len(running) > 0
	return err
}

func (s *server) openHelpers(ctx context.Context) (err error) {
	if s.supervisor, err = s.choices.supervisor(s.settings); err != nil {
		return err
	}
	s.onClose(s.supervisor.Close)
	start := func(role, description string) (*helper, error) {
		h := &helper{supervisor: s.supervisor, service: vmunit.Service{
			Name: s.settings.ServiceName(role), Description: description, Socket: s.settings.Socket(role),
			Argv: []string{s.self, role, s.settings.DataDir, s.settings.RunDir},
		}}
		if err := h.ensure(ctx); err != nil {
			return nil, err
		}
		s.onClose(func() {
			if !s.inUse {
				h.stop()
			}
		})
		return h, nil
	}
	if s.imageService, err = start(imagesRole, "agentenv image service"); err != nil {
		return err
	}
	s.storeService, err = start(storeRole, "agentenv store of memory and disks")
	s.store = snapshots.NewClient(s.settings.Socket(storeRole), s.settings.RunDir)
	return err
}

func (s *server) openSlots(ctx context.Context) error {
	host, err := network.NewHost(s.settings.Network.Subnet, s.resolvers)
	if err != nil {
		return err
	}
	s.onClose(func() {
		if !s.inUse {
			if err := host.RemoveRules(); err != nil {
				slog.Warn("cannot remove the network rules", "error", err)
			}
		}
	})
	running, err := sandbox.RunningSlots(s.db)
	if err != nil {
		return err
	}
	if s.pool, err = vmunit.NewPool(ctx, vmunit.Config{
		Driver: s.driver, Supervisor: s.supervisor, Network: host, Files: s.store,
		Dir: s.settings.Run("slots"), KernelsDir: s.settings.Data("kernels"), Idle: s.settings.Sandbox.IdleSlots,
	}, running); err != nil {
		return err
	}
	s.onClose(s.pool.Close)
	s.engine = sandbox.NewEngine(s.pool, s.store, time.Duration(s.settings.Sandbox.GuestTimeoutSeconds)*time.Second)
	return s.engine.Reconcile(ctx, running)
}

func (s *server) openSandboxes(context.Context) (err error) {
	c, limits, size := &s.config, s.settings.Limits, s.settings.Sandbox
	defaults := templates.Size{VCPUs: size.CPUs, MemoryMiB: size.MemoryMiB, DiskMiB: size.DiskMiB}
	if err := defaults.Check(); err != nil {
		return errors.New("the [sandbox] settings have an " + err.Error())
	}
	images := imagecache.NewClient(s.settings.Socket(imagesRole))
	c.Collector, c.Status = sandbox.NewCollector(s.store, images), s.status
	c.MaxTimeout = time.Duration(limits.MaxTimeoutSeconds) * time.Second
	if c.Keys, err = auth.Open(s.db); err != nil {
		return err
	}
	if c.Replays, err = httpapi.OpenReplays(s.db); err != nil {
		return err
	}
	if c.Launcher, err = sandbox.OpenLauncher(s.db, sandbox.LauncherConfig{
		Engine: s.engine, Images: images, Collector: c.Collector, KernelsDir: s.pool.KernelsDir, Agent: s.agent,
	}); err != nil {
		return err
	}
	if c.Sandboxes, err = sandbox.Open(s.db, c.Launcher, sandbox.Limits{
		MaxRunning: limits.MaxRunning, MinFreeMemoryMiB: limits.MinFreeMemoryMiB, MinFreeDiskMiB: limits.MinFreeDiskMiB, DataDir: s.settings.DataDir,
	}); err != nil {
		return err
	}
	s.onClose(func() {
		c.Sandboxes.Close()
		s.inUse = s.count(sandbox.Running) > 0
	})
	c.Templates, err = templates.Open(s.db, c.Launcher, c.Sandboxes, defaults)
	return err
}

func (s *server) startBackground() {
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() { s.config.Collector.Run(ctx) })
	wg.Go(func() { s.imageService.keep(ctx, func() {}) })
	// FUSE cannot be attached again, so no VM survives the store.
	wg.Go(func() { s.storeService.keep(ctx, func() { s.pool.KillAll("the store that served its memory ended") }) })
	s.onClose(func() { cancel(); wg.Wait() })
	if s.config.Launcher.Installed() {
		s.pool.Refill()
	}
}

func (s *server) count(state sandbox.State) int {
	return len(s.config.Sandboxes.List(func(sb *sandbox.Sandbox) bool { return sb.State == state }))
}

func (s *server) status(ctx context.Context) (status httpapi.Status, err error) {
	status = httpapi.Status{
		PID: os.Getpid(), Listen: s.listen, Supervisor: s.supervisor.Name(), SetUp: s.config.Launcher.Installed(),
		Running: s.count(sandbox.Running), Paused: s.count(sandbox.Paused),
	}
	if status.VMM, err = s.pool.Probe(ctx); err != nil {
		status.VMMError = err.Error()
	}
	status.Store, err = s.store.Stats(ctx)
	return status, err
}
