package daemon

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"agentenv/imagecache"
	"agentenv/internal/admission"
	"agentenv/internal/engine"
	"agentenv/internal/pace"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
	"agentenv/internal/settings"
	"agentenv/internal/setup"
	"agentenv/internal/volumestore"
	"agentenv/snapshots"
	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

// RecordsFile is the database in the data folder.
const RecordsFile = "records.db"

// VolumesDir has the volumes' files in the data folder.
const VolumesDir = "volumes"

const kernelsDir = "kernels"

// server is the API service: a Node with the real adapters, and the helper services that those need.
type server struct {
	settings *settings.Settings
	Choices
	listen string       // the public address, for status
	peers  net.Listener // for other nodes
	// packaged is set for agentenv.service, whose helpers are units that stand by themselves.
	packaged bool

	adapters     Adapters
	supervisor   vmunit.Supervisor
	storeService *helper
	// otherHelpers can end and start again without harm to any VM.
	otherHelpers []*helper
	store        *snapshots.Client
	images       *imagecache.Client
	imageConfig  imagecache.Config
	pool         *vmunit.Pool
	node         *Node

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
	return s, s.open(ctx, s.openData, s.connectCluster, s.keepFirecracker, s.openHelpers, s.configureImages, s.connectBucket, s.openBroker, s.openSlots, s.openNode, s.startBackground)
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
	if s.adapters.DB, err = records.Open(s.settings.Data(RecordsFile)); err != nil {
		return err
	}
	s.onClose(func() { _ = s.adapters.DB.Close() }) // every write is on disk already
	running, err := sandbox.RunningSlots(s.adapters.DB)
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

func (s *server) keepFirecracker(ctx context.Context) error {
	if s.Firecracker == "" || s.settings.Firecracker.Binary == "" {
		return nil
	}
	kept, err := VersionDir(s.settings).Keep(ctx, s.Firecracker)
	if err == nil {
		s.Driver, err = firecrackerDriver(s.settings, kept)
	}
	return err
}

func (s *server) openHelpers(ctx context.Context) (err error) {
	if s.storeService, err = s.openHelper(ctx, StoreRole, "agentenv store of memory and disks"); err != nil {
		return err
	}
	for _, other := range [][2]string{{ImagesRole, "image"}, {VolumesRole, "volume"}, {EgressRole, "egress"}} {
		h, err := s.openHelper(ctx, other[0], "agentenv "+other[1]+" service")
		if err != nil {
			return err
		}
		s.otherHelpers = append(s.otherHelpers, h)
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
	// If the helper served another data folder, the collector would delete everything in that folder as unused.
	if its, err := askAbout(ctx, config, role); err != nil {
		return nil, err
	} else if filepath.Clean(its.DataDir) != filepath.Clean(config.DataDir) {
		return nil, fmt.Errorf("the running %s service uses %s, and data_dir is %s; %s", role, its.DataDir, config.DataDir, reloadAdvice)
	}
	s.onClose(func() {
		if s.inUse || s.packaged {
			return
		}
		h.stop()
		if role == StoreRole {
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
	running, err := sandbox.RunningSlots(s.adapters.DB)
	if err != nil {
		return err
	}
	if s.pool, err = vmunit.NewPool(ctx, vmunit.Config{
		Driver: s.Driver, Supervisor: s.supervisor, Network: host, Files: s.store,
		Dir: s.settings.Run("slots"), KernelsDir: s.settings.Data(kernelsDir), Idle: s.settings.Sandbox.IdleSlots, MaxIdle: s.settings.Sandbox.MaxIdleSlots,
		Size: vmunit.Size{VCPUs: s.settings.Sandbox.CPUs, MemoryMiB: s.settings.Sandbox.MemoryMiB},
	}, running); err != nil {
		return err
	}
	s.onClose(s.pool.Close)
	return nil
}

func (s *server) openNode(ctx context.Context) (err error) {
	// A container mounts its own ID over the kernel's, which a unit with a /proc of its own would not see.
	bootID, err := os.ReadFile("/proc/1/root/proc/sys/kernel/random/boot_id")
	if err != nil {
		return err
	}
	a := s.adapters
	a.Slots, a.Store, a.Images = engine.Pool{Pool: s.pool}, s.store, s.images
	a.Host, a.BootID = admission.LocalHost{DataDir: s.settings.DataDir}, strings.TrimSpace(string(bootID))
	a.Agent, a.FormatDisk, a.SetUpDocker = s.Agent, engine.FormatDisk, s.setUpDocker
	a.Volumes, a.CheckReachable = volumestore.NewClient(s.settings.Socket(VolumesRole)), s.pool.Network.CheckReachable
	a.PrivateBytes = func() int64 {
		usage := s.pool.Usage()
		return usage.PrivateBytes + usage.SwappedBytes
	}
	if s.node, err = OpenNode(ctx, s.settings, a); err != nil {
		return err
	}
	s.onClose(func() {
		s.node.Close()
		s.inUse = s.count(sandbox.Running) > 0
	})
	return nil
}

func (s *server) count(state sandbox.State) int { return s.node.Index.Count(state, "", "") }

func (s *server) startBackground(starting context.Context) error {
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	for _, h := range s.otherHelpers {
		wg.Go(func() { h.keep(ctx, func() {}) })
	}
	wg.Go(func() { s.storeService.keep(ctx, func() { s.pool.KillAll(vmunit.StoreEnded) }) })
	wg.Go(func() { s.serveLogins(ctx) })
	wg.Go(func() { s.keepNetworkRules(ctx) })
	s.onClose(func() { cancel(); wg.Wait() })
	if s.node.Kernels.Installed() {
		s.pool.Refill(0)
	}
	s.node.Start(starting)
	return nil
}

// keepNetworkRules checks the rules at intervals, since a firewall tells nobody that it has been reloaded.
func (s *server) keepNetworkRules(ctx context.Context) {
	for failing := false; pace.Sleep(ctx, 2*time.Second); {
		err := s.pool.Network.RestoreRules()
		if err != nil && !failing {
			slog.Warn("cannot put the network rules back", "error", err)
		}
		failing = err != nil
	}
}
