package testkit

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"agentenv/httpapi"
	"agentenv/internal/admission"
	"agentenv/internal/auth"
	"agentenv/internal/daemon"
	"agentenv/internal/guest/kernel"
	"agentenv/internal/ids"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
	"agentenv/internal/settings"
	"agentenv/internal/testkit/fakeetcd"
	"agentenv/internal/testkit/fakevm"
	"agentenv/internal/testkit/memnet"
)

// Host is a machine with a data folder, and at most one API service at a time.
type Host struct {
	*Site
	Fake     *fakevm.Host
	Settings settings.Settings
	// Node is the API service that was started last.
	Node *daemon.Node
	// Audit has the lines of the audit log.
	Audit Log
	// Client calls the local socket, and so may do anything.
	*Client

	dir      string
	current  atomic.Pointer[process]
	isolated atomic.Bool
}

// process is one run of the API service.
type process struct {
	node                 *daemon.Node
	api                  *httpapi.API
	fake                 *fakevm.Process
	etcd                 *fakeetcd.Link
	admin, public, peers *memnet.Server
	helpers              *helpers
	crash                func()
	stopped              bool
}

// Configure replaces the settings for the next Start.
func (h *Host) Configure(lines ...string) {
	h.T.Helper()
	path := filepath.Join(h.dir, "config.toml")
	h.Must(os.WriteFile(path, []byte(strings.Join(lines, "\n")), 0o600))
	loaded, err := settings.Load(path)
	h.Must(err)
	h.Settings = loaded
	h.Settings.DataDir = h.dir
}

// OpenRecords opens the database of a host whose API service is stopped.
func (h *Host) OpenRecords() *records.DB {
	h.T.Helper()
	db, err := records.Open(h.Settings.Data(daemon.RecordsFile))
	h.Must(err)
	return db
}

// Start starts the API service.
func (h *Host) Start() {
	h.T.Helper()
	db, config := h.OpenRecords(), h.Settings
	running, err := sandbox.RunningSlots(db)
	h.Must(err)
	p := &process{fake: h.Fake.Connect(running)}
	adapters := daemon.Adapters{
		DB: db, Slots: p.fake.Slots(), Store: p.fake.Store(), Images: p.fake.Images(), Host: h.Fake, BootID: h.Fake.BootID(),
		Agent: config.Data("agent"), FormatDisk: p.fake.FormatDisk, PrivateBytes: h.Fake.PrivateBytes,
		SetUpDocker: func(context.Context) error {
			if reply := h.Do("POST", httpapi.AdminImport+"?name=shared/docker&init=systemd", "docker"); reply.Status != http.StatusCreated {
				return errors.New(reply.Body)
			}
			return nil
		},
	}
	p.helpers = h.startHelpers(&adapters)
	if config.S3.URL != "" {
		adapters.Bucket, err = h.S3.Open()
		h.Must(err)
	}
	if config.Cluster.Etcd != nil {
		adapters.Etcd, p.etcd = h.Etcd.Connect()
		p.etcd.SetCut(h.isolated.Load())
		adapters.DialPeer = func(ctx context.Context, address string) (net.Conn, error) { return h.dialPeer(ctx, h, address) }
	}
	p.node, err = daemon.OpenNode(h.T.Context(), &config, adapters)
	h.Must(err)
	p.api = p.node.API(monitor{p.node}, slog.New(slog.NewTextHandler(&h.Audit, nil)))
	p.admin, p.public = memnet.Serve(p.api.Admin()), memnet.Serve(p.api.Public())
	// As in the real service, a node's calls wait in the listener's backlog until the start is over.
	started := make(chan struct{})
	defer close(started)
	if p.etcd != nil {
		peers := p.api.Peers()
		p.peers = memnet.Serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			<-started
			peers.ServeHTTP(w, r)
		}))
	}
	p.crash = sync.OnceFunc(func() { h.cutOff(p) })
	h.current.Store(p)
	h.Node, h.Client = p.node, &Client{host: h}
	h.mu.Lock()
	h.hosts[config.Cluster.Address] = h
	h.mu.Unlock()
	p.node.Start(h.T.Context())
}

// API returns the handlers of the running API service.
func (h *Host) API() *httpapi.API { return h.current.Load().api }

// SetUp does what agentenv setup does.
func (h *Host) SetUp() {
	h.T.Helper()
	id := ids.New()
	dir := h.Settings.Data("kernels", id)
	h.Must(errors.Join(os.MkdirAll(filepath.Join(dir, "boot-modules"), 0o700),
		os.WriteFile(filepath.Join(dir, kernel.ImageFile), nil, 0o600), os.WriteFile(h.Settings.Data("agent"), nil, 0o600)))
	h.Do("POST", httpapi.AdminKernel+"?id="+id, "modules").Expect(http.StatusNoContent)
	h.Do("POST", httpapi.AdminImport+"?name=shared/base", "base").Expect(http.StatusCreated)
}

// Crash kills the API service at this instant, even from inside a hook of Fake. Stop or Restart must follow.
func (h *Host) Crash() { h.current.Load().crash() }

// cutOff leaves a process running, but unable to affect anything. The next one gets the records as they are now.
func (h *Host) cutOff(p *process) {
	p.admin.Close()
	p.public.Close()
	p.peers.Close()
	p.helpers.cutOff()
	p.fake.Crash(func() {
		if p.etcd != nil {
			_ = p.etcd.Close()
		}
		h.snapshotRecords(p.node.DB)
	})
}

// snapshotRecords puts a copy in the database's place, so that what the open one is told later goes nowhere.
func (h *Host) snapshotRecords(db *records.DB) {
	var content bytes.Buffer
	_, err := db.WriteTo(&content)
	path := h.Settings.Data(daemon.RecordsFile)
	if err := errors.Join(err, os.Remove(path), os.WriteFile(path, content.Bytes(), 0o600)); err != nil {
		h.T.Error(err)
	}
}

// Stop ends the API service, after the operations under way. Its VMs run on.
func (h *Host) Stop() {
	p := h.current.Load()
	if p == nil || p.stopped {
		return
	}
	p.stopped = true
	p.node.Close()
	p.crash()
	p.helpers.volumes.Close()
	h.Must(p.node.DB.Close())
}

// Restart is Stop and Start.
func (h *Host) Restart() {
	h.T.Helper()
	h.Stop()
	h.Start()
}

// PowerCut ends the API service and every VM at once. Start brings the host back.
func (h *Host) PowerCut() {
	h.Crash()
	h.Fake.PowerCut()
	h.Stop()
}

// Isolate cuts the host off from etcd and the other nodes, or ends that.
func (h *Host) Isolate(isolated bool) {
	h.isolated.Store(isolated)
	h.current.Load().etcd.SetCut(isolated)
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, other := range h.hosts {
		other.current.Load().peers.Disconnect()
	}
}

// CheckAtRest fails unless the records on disk, the index, the VMs, the admitted load and the store all agree.
func (h *Host) CheckAtRest() {
	h.T.Helper()
	n := h.Node
	h.Pass(time.Second)
	h.Must(n.Collector.Collect(h.T.Context()))
	stored, err := sandbox.Table(n.DB).All()
	h.Must(err)
	vms, loads := h.Fake.VMs(), map[string]admission.Load{auth.DefaultTeam: {}}
	needed := n.Cache.Snapshots()
	n.Catalog.EachSnapshot(func(id string) { needed = append(needed, id) })
	for _, team := range n.Teams.List() {
		needed = append(needed, n.Cache.Steps.SnapshotsOf(team.Name)...)
	}
	starts := map[string]bool{} // these may be missing
	for _, s := range n.Index.List(sandbox.Query{}, nil) {
		starts[s.Start] = true
		h.Equal(asJSON(s), asJSON(stored[s.ID]))
		delete(stored, s.ID)
		needed = append(needed, s.Snapshots()...)
		if s.State != sandbox.Running {
			continue
		}
		loads[s.Team] = loads[s.Team].Plus(s.Load())
		if vm, alive := vms[s.Slot]; !alive || vm.Stuck {
			h.T.Errorf("sandbox %s is running, and its VM is %+v", s.ID, vm)
		}
		delete(vms, s.Slot)
	}
	if len(stored) > 0 || len(vms) != n.Launcher.Standby.Count() {
		h.T.Errorf("the records %v and the VMs %v belong to no sandbox", stored, vms)
	}
	if left := h.Fake.Lingering(); len(left) > 0 {
		h.T.Errorf("the slots %v have ended and are not released", left)
	}
	for team, load := range loads {
		h.Equal(n.Admission.Load(team), load)
	}
	inStore := h.Fake.Snapshots()
	for id := range inStore {
		if !slices.Contains(needed, id) && !starts[id] {
			h.T.Errorf("snapshot %s is still held, though nothing names it", id)
		}
	}
	for _, id := range needed {
		if !inStore[id] && (n.Archive == nil || !n.Archive.Has(id)) {
			h.T.Errorf("snapshot %s is on record, but is neither synced nor uploaded", id)
		}
	}
}

func asJSON(value any) string {
	text, _ := json.Marshal(value)
	return string(text)
}

// Log collects text from several goroutines.
type Log struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *Log) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

// Take returns what has been written since the last call.
func (l *Log) Take() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	defer l.text.Reset()
	return l.text.String()
}

// monitor implements httpapi.Host.
type monitor struct{ node *daemon.Node }

func (m monitor) Status(context.Context) (httpapi.Status, error) {
	return httpapi.Status{SetUp: m.node.Kernels.Installed(), Pools: m.node.Pools.Sizes(), Standby: m.node.Launcher.Standby.Count()}, nil
}

func (m monitor) Alive() (string, error)       { return "alive", m.node.DB.Ping() }
func (monitor) Metrics() http.Handler          { return promhttp.Handler() }
func (monitor) ProbeVMM(context.Context) error { return nil }
