package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"agentenv/httpapi"
	"agentenv/imagecache"
	"agentenv/internal/journal"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
	"agentenv/internal/settings"
	"agentenv/internal/setup"
	"agentenv/internal/templates"
	"agentenv/snapshots"
	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

// RecordsFile is the database in the data folder.
const RecordsFile = "records.db"

// server wires the parts of the API service together.
type server struct {
	settings *settings.Settings
	Choices
	listen string       // the public address, for status
	peers  net.Listener // for other nodes
	// packaged is set for agentenv.service, whose helpers are units that stand by themselves.
	packaged bool

	db           *records.DB
	supervisor   vmunit.Supervisor
	storeService *helper
	imageService *helper
	store        *snapshots.Client
	images       *imagecache.Client
	imageConfig  imagecache.Config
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

type opening func(context.Context) error

func (s *server) open(ctx context.Context, steps ...opening) error {
	s.store = snapshots.NewClient(s.settings.Socket(StoreRole), s.settings.RunDir)
	s.images = imagecache.NewClient(s.settings.Socket(ImagesRole))
	for _, step := range steps {
		if err := step(ctx); err != nil {
			s.close()
			return err
		}
	}
	return nil
}

func openServer(ctx context.Context, config *settings.Settings, packaged bool) (*server, error) {
	s := &server{settings: config, packaged: packaged}
	return s, s.open(ctx, s.openData, s.openCluster, s.shelveFirecracker, s.openHelpers, s.configureImages, s.openSlots, s.openSandboxes, s.openArchive, s.startBackground)
}

func (s *server) openData(context.Context) (err error) {
	if err := setup.FirstUnmet(setup.ServerRequirements); err != nil {
		return err
	}
	if s.Choices, err = Choose(s.settings); err != nil {
		return err
	}
	if err := makeFolders(s.settings); err != nil {
		return err
	}
	if s.db, err = records.Open(s.settings.Data(RecordsFile)); err != nil {
		return err
	}
	s.onClose(func() { _ = s.db.Close() }) // every write is on disk already
	running, err := sandbox.RunningSlots(s.db)
	if err != nil {
		return err
	}
	s.inUse = len(running) > 0
	if s.supervisor, err = s.NewSupervisor(s.settings); err != nil {
		return err
	}
	s.onClose(s.supervisor.Close)
	return nil
}

func (s *server) shelveFirecracker(ctx context.Context) error {
	if s.Firecracker == "" || s.settings.Firecracker.Binary == "" {
		return nil
	}
	kept, err := Shelf(s.settings).Keep(ctx, s.Firecracker)
	if err == nil {
		s.Driver, err = firecrackerDriver(s.settings, kept)
	}
	return err
}

func (s *server) openHelpers(ctx context.Context) (err error) {
	if s.storeService, err = s.openHelper(ctx, StoreRole, "agentenv store of memory and disks"); err != nil {
		return err
	}
	if s.imageService, err = s.openHelper(ctx, ImagesRole, "agentenv image service"); err != nil {
		return err
	}
	return s.settings.Save()
}

func (s *server) openHelper(ctx context.Context, role, description string) (*helper, error) {
	config := s.settings
	h := &helper{supervisor: s.supervisor, service: vmunit.Service{
		Name: config.ServiceName(role), Description: description, Socket: config.Socket(role),
		Argv: []string{s.Self, role, config.DataDir, config.RunDir},
	}}
	if role == StoreRole {
		h.service.Cleanup = []string{s.Self, UnmountCommand, config.RunDir}
	}
	if err := h.ensure(ctx); err != nil {
		return nil, err
	}
	// With another folder's helper, the collector would take all of that folder for unused.
	if its, err := askAbout(ctx, config, role); err != nil {
		return nil, err
	} else if filepath.Clean(its.DataDir) != filepath.Clean(config.DataDir) {
		return nil, fmt.Errorf("the running %s service uses %s, and data_dir is %s; %s", role, its.DataDir, config.DataDir, reloadAdvice)
	}
	s.onClose(func() {
		if s.inUse || s.packaged {
			return
		}
		if h.stop(); role == StoreRole {
			snapshots.Unmount(config.RunDir)
		}
	})
	return h, nil
}

func (s *server) openSlots(ctx context.Context) error {
	n := s.settings.Network
	host, err := network.NewHost(network.Config{
		Subnet: n.Subnet, Resolvers: s.Resolvers, Open: n.Open, MaxMbit: n.MaxMbit, MaxConnections: n.MaxConnections, PassFirewall: n.PassFirewall,
		MaxGuests: s.settings.Limits.MaxRunning,
	})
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
		Driver: s.Driver, Supervisor: s.supervisor, Network: host, Files: s.store,
		Dir: s.settings.Run("slots"), KernelsDir: s.settings.Data("kernels"), Idle: s.settings.Sandbox.IdleSlots, MaxIdle: s.settings.Sandbox.MaxIdleSlots,
		Size: vmunit.Size{VCPUs: s.settings.Sandbox.CPUs, MemoryMiB: s.settings.Sandbox.MemoryMiB},
	}, running); err != nil {
		return err
	}
	s.onClose(s.pool.Close)
	s.engine = sandbox.NewEngine(s.pool, s.store, time.Duration(s.settings.Sandbox.GuestTimeoutSeconds)*time.Second)
	return s.engine.Reconcile(ctx)
}

func (s *server) openSandboxes(context.Context) (err error) {
	c, limits, size := &s.config, s.settings.Limits, s.settings.Sandbox
	defaults := templates.Size{VCPUs: size.CPUs, MemoryMiB: size.MemoryMiB, DiskMiB: size.DiskMiB}
	if err := defaults.Check(); err != nil {
		return errors.New("the [sandbox] settings have an " + err.Error())
	}
	c.Collector, c.Status, c.Alive, c.Metrics = sandbox.NewCollector(s.store, s.images), s.status, s.alive, s.metrics()
	c.Records, c.MaxTimeout = s.db, time.Duration(limits.MaxTimeoutSeconds)*time.Second
	c.RequestsPerSecond, c.Queue, c.Audit = limits.RequestsPerSecond, time.Duration(limits.QueueSeconds)*time.Second, slog.New(journal.NewHandler(slog.LevelInfo))
	peers, shared, err := s.sharedParts()
	if err != nil {
		return err
	}
	if c.Replays, err = httpapi.OpenReplays(s.db); err != nil {
		return err
	}
	if c.Launcher, err = sandbox.OpenLauncher(s.db, sandbox.LauncherConfig{
		Engine: s.engine, Images: s.images, Collector: c.Collector, KernelsDir: s.pool.KernelsDir, Agent: s.Agent,
	}); err != nil {
		return err
	}
	if c.Sandboxes, err = sandbox.Open(s.db, c.Launcher, sandbox.Limits{
		MaxRunning: limits.MaxRunning, MinFreeMemoryMiB: limits.MinFreeMemoryMiB, MinFreeDiskMiB: limits.MinFreeDiskMiB, DataDir: s.settings.DataDir,
		MemoryOvercommit: limits.MemoryOvercommit, Queue: c.Queue, MaxVCPUs: limits.MaxVCPUs, Quota: c.Teams.Quota, Peers: peers,
	}); err != nil {
		return err
	}
	c.Sandboxes.Progress = extendTimeout
	s.onClose(func() {
		c.Sandboxes.Close()
		s.inUse = s.count(sandbox.Running) > 0
	})
	builds := s.settings.Builds
	c.Templates, err = templates.Open(s.db, c.Launcher, c.Sandboxes, templates.Config{
		Teams: c.Teams, Cluster: shared, Defaults: defaults, AutomaticBytes: imagecache.Config{MaxBytes: int64(s.settings.Cache.MaxSize)}.TemplateBytes(),
		Builds: templates.BuildConfig{
			UploadsDir: s.settings.Data("uploads"), UploadBytes: int64(builds.MaxUploadsSize), StepBytes: int64(builds.MaxCacheSize),
			Parallel: builds.Parallel, Timeout: time.Duration(builds.TimeoutSeconds) * time.Second,
		},
	})
	if err == nil {
		s.onClose(c.Templates.Builder.Close)
	}
	return err
}

func (s *server) startBackground(starting context.Context) error {
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	if c := s.config.Cluster; c != nil {
		c.Parts = s.clusterParts()
		wg.Go(func() { c.Run(ctx) })
	}
	if a := s.config.Archive; a != nil {
		wg.Go(func() { a.Run(ctx, s.worthKeeping, s.config.Sandboxes.Saves()) })
	}
	wg.Go(func() { s.config.Collector.Run(ctx) })
	wg.Go(func() { s.imageService.keep(ctx, func() {}) })
	wg.Go(func() { s.config.Sandboxes.KeepReserve(ctx, s.config.Launcher) })
	s.config.Templates.SetPools(s.settings.Sandbox.Pools)
	wg.Go(func() { s.config.Templates.KeepPools(ctx) })
	if s.settings.Limits.PauseUnderPressure {
		wg.Go(func() { s.config.Sandboxes.RelievePressure(ctx) })
	}
	wg.Go(func() { s.attendImages(ctx) })
	wg.Go(func() { s.mendNetwork(ctx) })
	wg.Go(func() { s.storeService.keep(ctx, func() { s.pool.KillAll(vmunit.StoreEnded) }) })
	s.onClose(func() { cancel(); wg.Wait() })
	if s.config.Launcher.Installed() {
		s.pool.Refill(0)
	}
	// Before any request, which must not find them paused.
	if s.config.Cluster == nil {
		s.resumeInterrupted(starting)
	} else {
		s.config.Cluster.AwaitEntry(starting)
	}
	return nil
}

// mendNetwork looks now and then, since a firewall tells nobody that it has been reloaded.
func (s *server) mendNetwork(ctx context.Context) {
	for failing := false; ; {
		select {
		case <-time.After(2 * time.Second):
		case <-ctx.Done():
			return
		}
		err := s.pool.Network.Mend()
		if err != nil && !failing {
			slog.Warn("cannot put the network rules back", "error", err)
		}
		failing = err != nil
	}
}
