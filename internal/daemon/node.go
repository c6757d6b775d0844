package daemon

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"time"

	etcd "go.etcd.io/etcd/client/v3"

	"agentenv/httpapi"
	"agentenv/imagecache"
	"agentenv/internal/admission"
	"agentenv/internal/auth"
	"agentenv/internal/bucket"
	"agentenv/internal/build"
	"agentenv/internal/cluster/archive"
	"agentenv/internal/cluster/mirror"
	"agentenv/internal/cluster/ownership"
	"agentenv/internal/collector"
	"agentenv/internal/egress"
	"agentenv/internal/engine"
	"agentenv/internal/history"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
	"agentenv/internal/service"
	"agentenv/internal/settings"
	"agentenv/internal/templates"
	"agentenv/internal/volumestore"
)

// Store is what the API service needs of the store. snapshots.Client is the real one.
type Store interface {
	engine.Store
	collector.Store
	archive.Store
	build.Measurer
	SetReserve(ctx context.Context, bytes int64) error
}

// Images is what the API service needs of the image service. imagecache.Client is the real one.
type Images interface {
	build.ImageService
	collector.Images
	archive.Images
	service.ImageCache
	service.ImportLister
	SetReserve(ctx context.Context, bytes int64) error
}

// Adapters are all that a Node touches outside its own memory.
type Adapters struct {
	DB      *records.DB
	Slots   engine.Slots
	Store   Store
	Images  Images
	Volumes *volumestore.Client
	Broker  *egress.Broker
	Host    admission.Host
	// CheckReachable is network.Host.CheckReachable.
	CheckReachable func(ctx context.Context, host string) error
	// BootID tells this boot of the host from every other.
	BootID string
	// Agent is the path of agentenv-guest.
	Agent      string
	FormatDisk func(ctx context.Context, path string, sizeMiB int) error
	// SetUpDocker makes the template docker.
	SetUpDocker func(context.Context) error
	// PrivateBytes is the memory that the VMMs do not share, in RAM and in swap.
	PrivateBytes func() int64
	// Bucket is nil on a host without one.
	Bucket *bucket.Bucket
	// Etcd is nil on a host that is not in a cluster. Otherwise DialPeer connects to other nodes.
	Etcd     *etcd.Client
	DialPeer func(ctx context.Context, address string) (net.Conn, error)
}

// Node is the logic of the API service: every part from the records up to what a request means.
type Node struct {
	Adapters
	Settings *settings.Settings

	Holds         *collector.Holds
	Index         *sandbox.Index
	Teams         *auth.Teams
	Kernels       *engine.Kernels
	Catalog       *templates.Catalog
	Exits         *service.Exits
	VolumeService *service.Volumes
	Archive       *archive.Archive // nil without a bucket
	Launcher      *engine.Launcher
	Cache         *build.Cache
	Jobs          *build.Jobs
	Collector     *collector.Collector
	Meter         *service.Meter
	Admission     *admission.Controller
	Manager       *sandbox.Manager
	Monitor       *admission.Monitor
	Bulk          *sandbox.Bulk
	Resolver      *service.Resolver
	Builder       *build.Builder
	Pools         *service.Pools
	Directory     service.Directory
	Costs         *service.Costs
	Histories     *service.Histories
	Inspector     *service.Inspector
	// TeamService deletes what the deleted ones of Teams own.
	TeamService *service.Teams
	Replays     *httpapi.Replays
	// cluster is nil on a host that is on its own.
	cluster *clusterParts

	stopBackground func()
}

// OpenNode builds the parts from the bottom up, each from those before it. Nothing runs in the background until Start.
func OpenNode(ctx context.Context, config *settings.Settings, adapters Adapters) (*Node, error) {
	n := &Node{Adapters: adapters, Settings: config, Holds: collector.NewHolds(), Index: new(sandbox.Index), stopBackground: func() {}}
	if err := n.defaultSize().Check(); err != nil {
		return nil, errors.New("the [sandbox] settings have an " + err.Error())
	}
	if err := n.builderSize().Check(); err != nil {
		return nil, errors.New("the [builds] settings have an " + err.Error())
	}
	if config.Sandbox.SleepAfterSeconds > 0 && n.Host.Swap().TotalMiB == 0 {
		return nil, errors.New("sandbox.sleep_after_seconds needs swap, and this host has none; add some, or remove the setting")
	}
	for _, open := range []func(context.Context) error{n.openSession, n.openCatalog, n.openSecrets, n.openVolumes, n.openArchive, n.openEngine, n.openCaches, n.openSandboxes} {
		if err := open(ctx); err != nil {
			n.Holds.Close()
			return nil, err
		}
	}
	n.makeServices()
	return n, nil
}

func seconds(n int) time.Duration { return time.Duration(n) * time.Second }

func (n *Node) defaultSize() templates.Size {
	s := n.Settings.Sandbox
	return templates.Size{VCPUs: s.CPUs, MemoryMiB: s.MemoryMiB, DiskMiB: s.DiskMiB}
}

func (n *Node) builderSize() templates.Size {
	b := n.Settings.Builds
	return templates.Size{VCPUs: b.CPUs, MemoryMiB: b.MemoryMiB, DiskMiB: b.DiskMiB}
}

// sharedTable returns the Keeper of a table that a cluster has in etcd, and a single host in its records.
func sharedTable[T any](n *Node, table records.Table[T]) records.Keeper[T] {
	if n.cluster == nil {
		return records.Keep(table)
	}
	return mirror.Table[T](n.cluster.view.Mirror, table.Name())
}

func (n *Node) openCatalog(context.Context) (err error) {
	if n.Teams, err = auth.OpenWith(sharedTable(n, auth.TeamTable(n.DB)), sharedTable(n, auth.KeyTable(n.DB))); err != nil {
		return err
	}
	if n.Replays, err = httpapi.OpenReplays(n.DB); err != nil {
		return err
	}
	if n.Kernels, err = engine.OpenKernels(n.DB, n.Settings.Data(kernelsDir), n.Holds, n.Images); err != nil {
		return err
	}
	n.Catalog, err = templates.Open(templates.Config{Keeper: sharedTable(n, templates.Table(n.DB)), Holds: n.Holds, Teams: n.Teams, SetUp: n.Kernels.Installed})
	return err
}

func (n *Node) openArchive(context.Context) (err error) {
	if n.Bucket == nil {
		return nil
	}
	s := n.Settings
	config := archive.Config{
		Bucket: n.Bucket, Store: n.Store, Images: n.Images, Holds: n.Holds, DataDir: s.DataDir, MaxLocal: int64(s.S3.MaxLocalSize),
		// Files must leave the disk well before new sandboxes are refused, and while the cache that stands in for them has room.
		MinFree: 2 * (int64(s.Limits.MinFreeDiskMiB)<<20 + int64(s.Cache.MinFree)),
	}
	if c := n.cluster; c != nil {
		config.Ledger = archive.ClusterLedger(c.view, c.session.Ready, n.Catalog.EachSnapshot)
	}
	n.Archive, err = archive.Open(n.DB, config)
	return err
}

func (n *Node) openEngine(ctx context.Context) error {
	config := engine.Config{Slots: n.Slots, Store: n.Store, Holds: n.Holds, GuestTimeout: seconds(n.Settings.Sandbox.GuestTimeoutSeconds), Reclaim: n.Settings.Sandbox.Reclaim}
	if n.Archive != nil {
		config.Fetch = n.Archive.Fetch
	}
	e := engine.New(config)
	blanks, err := engine.OpenBlanks(n.DB, e, n.Kernels, n.Agent)
	if err != nil {
		return err
	}
	n.Launcher = &engine.Launcher{Engine: e, Blanks: blanks, Standby: engine.NewStandby(e), FormatDisk: n.FormatDisk}
	return e.CloseStraySlots(ctx)
}

func (n *Node) openCaches(context.Context) error {
	s := n.Settings
	automatics, err := templates.OpenAutomatics(n.DB, n.Holds)
	if err != nil {
		return err
	}
	steps, err := build.OpenStepCache(n.DB, n.Holds)
	if err != nil {
		return err
	}
	uploads, err := build.OpenUploads(s.Data("uploads"), int64(s.Builds.MaxUploadsSize))
	if err != nil {
		return err
	}
	if n.Jobs, err = build.OpenJobs(n.DB, n.Catalog, uploads, s.Data("build-logs")); err != nil {
		return err
	}
	n.Cache = &build.Cache{
		Blanks: n.Launcher.Blanks, Automatics: automatics, Steps: steps, Catalog: n.Catalog, Holds: n.Holds, Store: n.Store, DefaultSize: n.defaultSize(),
		TemplateBytes: imagecache.Config{MaxBytes: int64(s.Cache.MaxSize)}.TemplateBytes(), StepBytes: int64(s.Builds.MaxCacheSize),
	}
	ready := func() error { return nil }
	if n.cluster != nil { // until then, the cluster's templates are not held
		ready = n.cluster.session.Ready
	}
	n.Collector = collector.New(collector.Config{Holds: n.Holds, Store: n.Store, Images: n.Images, Trim: n.Cache.Trim, Ready: ready})
	n.Meter = &service.Meter{Index: n.Index, Cache: n.Cache, Jobs: n.Jobs, Images: n.Images}
	return nil
}

func (n *Node) openSandboxes(context.Context) (err error) {
	peers, elsewhere := sandbox.NoPeers, func(string) admission.Load { return admission.Load{} }
	if n.cluster != nil {
		elsewhere = n.cluster.view.LoadElsewhere
		if peers, err = n.openPeers(); err != nil {
			return err
		}
	}
	l := n.Settings.Limits
	n.Admission = admission.New(admission.Config{Host: n.Host, Quota: n.Teams.Quota, Stored: n.Meter.Stored, Charge: n.Meter.Charge, LoadElsewhere: elsewhere, Limits: admission.Limits{
		MaxRunning: l.MaxRunning, MaxVCPUs: l.MaxVCPUs, MinFreeMemoryMiB: l.MinFreeMemoryMiB, MinFreeDiskMiB: l.MinFreeDiskMiB,
		MemoryOvercommit: l.MemoryOvercommit, Queue: seconds(l.QueueSeconds),
	}})
	h := n.Settings.History
	histories := history.New(history.Config{Dir: n.Settings.Data("history"), Keep: seconds(h.KeepSeconds), MaxBytes: int64(h.MaxSize)})
	n.Manager, err = sandbox.Open(n.DB, sandbox.Config{
		Index: n.Index, Launcher: n.Launcher, Admission: n.Admission, Holds: n.Holds, Peers: peers, Exits: n.Exits, Volumes: n.VolumeService,
		History: histories, BootID: n.BootID,
	})
	return err
}

func (n *Node) makeServices() {
	s := n.Settings
	n.Monitor = admission.NewMonitor(admission.MonitorConfig{
		Host: n.Host, Guests: n.Manager.Registry.Guests, Reclaim: s.Sandbox.Reclaim, SleepAfter: seconds(s.Sandbox.SleepAfterSeconds),
	})
	n.Bulk = sandbox.NewBulk(n.Manager, extendTimeout)
	n.Directory = service.HostDirectory{Index: n.Index, Manager: n.Manager, Archive: n.Archive}
	share := func(context.Context, string) error { return nil }
	if c := n.cluster; c != nil {
		share = n.Archive.Upload
		n.Directory = ownership.Directory{View: c.view, Manager: n.Manager, Publisher: c.publisher, Name: c.name}
		c.owner = &ownership.Owner{Publisher: c.publisher, Manager: n.Manager, Fencing: c.fencing, Archive: n.Archive}
	}
	maker := &build.Maker{Launcher: n.Launcher, Catalog: n.Catalog, Share: share, Timeout: seconds(s.Builds.TimeoutSeconds)}
	images := &build.Images{Service: n.Images, Kernels: n.Kernels, Cache: n.Cache, Collector: n.Collector}
	n.Resolver = &service.Resolver{
		Catalog: n.Catalog, Automatics: n.Cache.Automatics, Maker: maker, Images: images, Engine: n.Launcher.Engine,
		Admission: n.Admission, Collector: n.Collector, DefaultSize: n.defaultSize(), InCluster: n.cluster != nil,
	}
	builders := &build.Builders{Catalog: n.Catalog, Engine: n.Launcher.Engine, Resolve: n.Resolver.Builder, SetUp: n.SetUpDocker, Size: n.builderSize()}
	n.Builder = build.NewBuilder(build.Config{
		Jobs: n.Jobs, Steps: n.Cache.Steps, Maker: maker, Images: images, Admission: n.Admission, DefaultSize: n.defaultSize(), Parallel: s.Builds.Parallel,
		Builders: builders, Mirrors: &build.Mirrors{Images: images, Catalog: n.Catalog, Engine: n.Launcher.Engine},
	})
	n.Pools = service.NewPools(n.Resolver, n.Launcher.Standby, s.Sandbox.Pools)
	n.Costs = &service.Costs{Registry: n.Manager.Registry, Monitor: n.Monitor, Holds: n.Holds, Store: n.Store}
	n.TeamService = &service.Teams{
		Teams: n.Teams, Catalog: n.Catalog, Builder: n.Builder, Directory: n.Directory, Kill: n.Manager.Kill, ForgetReplays: n.Replays.ForgetTeams,
		Belongings: []service.Belongings{n.Exits.Secrets, n.VolumeService},
	}
	n.Histories = &service.Histories{Store: n.Manager.History, Registry: n.Manager.Registry, Directory: n.Directory, Teams: n.Teams}
	n.Inspector = &service.Inspector{Manager: n.Manager, Resolver: n.Resolver, Directory: n.Directory}
	if c := n.cluster; c != nil {
		n.Histories.View, n.Histories.Peers, n.Histories.Ready = c.view, c.peers, c.session.Ready
		n.Inspector.Placer, n.Inspector.Peers = c.placer, c.peers
		c.router = &service.Router{View: c.view, Session: c.session, Placer: c.placer, Owner: c.owner, Directory: n.Directory, Resolver: n.Resolver}
		n.TeamService.Kill = c.router.Kill
	}
}

// API returns the HTTP handlers of the node.
func (n *Node) API(host httpapi.Host, audit *slog.Logger) *httpapi.API {
	l := n.Settings.Limits
	return httpapi.New(httpapi.Config{
		Directory: n.Directory, Manager: n.Manager, Bulk: n.Bulk, Catalog: n.Catalog, Builder: n.Builder, Pools: n.Pools, Meter: n.Meter,
		Sandboxes: &service.Sandboxes{Manager: n.Manager, Resolver: n.Resolver},
		Mirrors:   &service.Mirrors{Registry: n.Manager.Registry, Mirrors: n.Builder.Mirrors},
		Templates: &service.Templates{Resolver: n.Resolver, Builder: n.Builder, Directory: n.Directory, Registry: n.Manager.Registry, ImageCache: n.Images},
		Kernels:   n.Kernels, Teams: n.Teams, TeamService: n.TeamService, Costs: n.Costs, Replays: n.Replays, Cluster: n.clusterAPI(), Collect: n.Collect, Host: host, Records: n.DB, Audit: audit,
		Exits: n.Exits, Volumes: n.VolumeService, VolumeFiles: n.Volumes, Histories: n.Histories, Inspector: n.Inspector,
		MaxTimeout: seconds(l.MaxTimeoutSeconds), RequestsPerSecond: l.RequestsPerSecond, Queue: seconds(l.QueueSeconds),
	})
}

// Close stops the background work and waits for the operations under way. Running VMs are left for the next process to adopt.
func (n *Node) Close() {
	n.stopBackground()
	n.Builder.Close()
	n.Manager.Close()
	n.Holds.Close()
}
