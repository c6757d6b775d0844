package daemon

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"agentenv/httpapi"
	"agentenv/internal/sandbox"
	"agentenv/vmunit"
)

// scrapeLimit keeps a helper that hangs from taking the other metrics with it.
const scrapeLimit = 5 * time.Second

// monitor tells an operator about the server. It implements httpapi.Host and prometheus.Collector.
type monitor struct {
	*server
	metrics http.Handler
}

func newMonitor(s *server) *monitor {
	m, registry := &monitor{server: s}, prometheus.NewRegistry()
	registry.MustRegister(sandbox.Operations, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), m)
	each := prometheus.NewRegistry()
	each.MustRegister(prometheus.CollectorFunc(m.collectEachSandbox))
	options := promhttp.HandlerOpts{MaxRequestsInFlight: 4}
	usual, detailed := promhttp.HandlerFor(registry, options), promhttp.HandlerFor(prometheus.Gatherers{registry, each}, options)
	// Series for each sandbox come only on request, since a week of training makes millions of them.
	m.metrics = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("sandboxes") {
			detailed.ServeHTTP(w, r)
		} else {
			usual.ServeHTTP(w, r)
		}
	})
	return m
}

func (m *monitor) Metrics() http.Handler { return m.metrics }

func (m *monitor) ProbeVMM(ctx context.Context) error { return m.pool.ProbeAgain(ctx) }

// Alive takes each lock that all requests need. It leaves the helpers out, since a restart of this process would not cure them.
func (m *monitor) Alive() (summary string, err error) {
	m.pool.Find("")
	m.node.Manager.Registry.Record("")
	summary = fmt.Sprintf("%d running and %d paused sandboxes, %d templates", m.count(sandbox.Running), m.count(sandbox.Paused), m.node.Catalog.Count())
	return summary, m.node.DB.Ping()
}

func (m *monitor) Status(ctx context.Context) (status httpapi.Status, err error) {
	n := m.node
	status = httpapi.Status{
		PID: os.Getpid(), Release: Version, Listen: m.listen, Domain: m.settings.TLS.Domain, Supervisor: m.supervisor.Name(), SetUp: n.Kernels.Installed(),
		Running: m.count(sandbox.Running), Paused: m.count(sandbox.Paused), Warming: n.Manager.Warmer.Pending(), Slots: m.pool.Usage(),
		Pools: n.Pools.Sizes(), Standby: n.Launcher.Standby.Count(),
	}
	if status.VMM, err = m.pool.Probe(ctx); err != nil {
		status.VMMError = err.Error()
	}
	store, err := askAbout(ctx, m.settings, StoreRole)
	if err != nil {
		return status, err
	}
	status.StoreRelease = store.Release
	status.Store, err = m.store.Stats(ctx)
	return status, err
}

// Describe sends nothing, which lets Collect choose the metrics at each scrape.
func (*monitor) Describe(chan<- *prometheus.Desc) {}

// samples takes metrics. A name that ends in _total is a counter's, and labels are pairs of name and value.
type samples chan<- prometheus.Metric

func (out samples) add(name, help string, value int64, labels ...string) {
	out.addFloat(name, help, float64(value), labels...)
}

func (out samples) addFloat(name, help string, value float64, labels ...string) {
	kind, fixed := prometheus.GaugeValue, prometheus.Labels{}
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	for i := 0; i < len(labels); i += 2 {
		fixed[labels[i]] = labels[i+1]
	}
	out <- prometheus.MustNewConstMetric(prometheus.NewDesc("agentenv_"+name, help, nil, fixed), kind, value)
}

func (out samples) up(service string, err error) bool {
	var up int64
	if err == nil {
		up = 1
	}
	out.add("service_up", "Whether a helper service answers.", up, "service", service)
	return err == nil
}

func (m *monitor) Collect(metrics chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeLimit)
	defer cancel()
	out := samples(metrics)
	identity, _ := m.pool.Probe(ctx) // its labels stay empty until there is a VMM
	out.add("info", "The release and the VMM.", 1, "release", Version, "vmm", identity.VMM, "vmm_version", identity.Version)
	for _, state := range []sandbox.State{sandbox.Running, sandbox.Paused, sandbox.Lost} {
		out.add("sandboxes", "Sandboxes by state. A lost one counts for a day.", int64(m.count(state)), "state", string(state))
	}
	if a := m.node.Archive; a != nil {
		var waiting int64
		for sb := range m.node.Index.Select(sandbox.Query{States: sandbox.Existing}) {
			if sb.Snapshot != "" && !a.Has(sb.Snapshot) {
				waiting++
			}
		}
		out.add("uploads_waiting", "Sandboxes whose last pause or snapshot is not whole in the bucket yet.", waiting)
	}
	if c := m.node.cluster; c != nil {
		out.up("etcd", c.view.Sync())
	}
	slots := m.pool.Usage()
	for state, n := range map[string]int{"idle": slots.Idle, "busy": slots.Busy} {
		out.add("slots", "VMM processes by state.", int64(n), "state", state)
	}
	m.collectMemory(out, slots)
	if cache, err := m.images.Usage(ctx); out.up(ImagesRole, err) {
		out.add("image_cache_bytes", "Disk space that counts towards the cache's limit.", cache.Bytes)
		out.add("image_cache_limit_bytes", "The setting cache.max_size.", cache.MaxBytes)
		out.add("image_imported_bytes", "Disk space of the images imported from files.", cache.LocalBytes)
		out.add("image_fetched_bytes_total", "Bytes of layers fetched from registries.", cache.FetchedBytes)
		out.add("bucket_fetched_bytes_total", "Compressed bytes that reads have fetched from the bucket.", cache.BucketBytes)
		for outcome, n := range map[string]int64{"hit": cache.Hits, "miss": cache.Misses} {
			out.add("image_cache_reads_total", "Reads of registries' layers.", n, "outcome", outcome)
		}
	}
	if store, err := m.store.Stats(ctx); out.up(StoreRole, err) {
		out.add("store_snapshots", "Snapshots in the store, those of templates and pauses included.", int64(store.Snapshots))
		out.add("store_layers", "Layers of memory and disk in the store.", int64(store.Layers))
		for file, n := range store.FUSEReads {
			out.add("store_reads_total", "Reads by VMMs that the host's page cache could not serve.", n, "file", file)
		}
	}
}

func (m *monitor) collectMemory(out samples, slots vmunit.Usage) {
	var promised, asleep int64
	byTeam := map[string]int64{}
	for sb := range m.node.Index.Select(sandbox.Query{States: []sandbox.State{sandbox.Running}}) {
		promised += int64(sb.MemoryMiB) << 20
		cost := m.node.Costs.OfVM(sb.ID)
		byTeam[sb.Team] += cost.MemoryBytes
		if cost.Asleep {
			asleep++
		}
	}
	for team, bytes := range byTeam {
		out.add("team_memory_bytes", "RAM that a team's running sandboxes share with no other.", bytes, "team", team)
	}
	out.add("sandboxes_asleep", "Running sandboxes whose memory has been moved to swap.", asleep)
	available := m.node.Host.Memory().AvailableMiB
	out.add("memory_promised_bytes", "The RAM of all running guests together.", promised)
	out.add("memory_private_bytes", "Memory that VMMs hold and do not share.", slots.PrivateBytes)
	out.add("memory_swapped_bytes", "Memory of VMMs that is in swap.", slots.SwappedBytes)
	out.add("memory_available_bytes", "Memory that the host has available.", int64(available)<<20)
	if disk, err := m.node.Host.Disk(); err == nil {
		out.add("disk_available_bytes", "Free space on the data folder's filesystem.", disk.FreeBytes)
	}
}

func (m *monitor) collectEachSandbox(metrics chan<- prometheus.Metric) {
	out := samples(metrics)
	seen := map[string]bool{} // one that is resumed meanwhile is listed again
	for sb := range m.node.Index.Select(sandbox.Query{States: []sandbox.State{sandbox.Running}}) {
		if seen[sb.ID] {
			continue
		}
		seen[sb.ID] = true
		cost, labels := m.node.Costs.OfVM(sb.ID), []string{"sandbox", sb.ID, "team", sb.Team}
		out.add("sandbox_memory_bytes", "RAM that a running sandbox shares with no other.", cost.MemoryBytes, labels...)
		out.add("sandbox_swapped_bytes", "Its memory that is in swap.", cost.SwappedBytes, labels...)
		out.addFloat("sandbox_cpu_seconds_total", "Its use of the host's CPUs since its last start.", cost.CPUSeconds, labels...)
	}
}
