package daemon

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"agentenv/httpapi"
	"agentenv/internal/sandbox"
)

// scrapeLimit keeps a helper that hangs from taking the other metrics with it.
const scrapeLimit = 5 * time.Second

func (s *server) count(state sandbox.State) int { return s.config.Sandboxes.Count(state) }

// alive takes each lock that all requests need. It leaves the helpers out, since a restart would not cure them.
func (s *server) alive() (summary string, err error) {
	s.pool.Find("")
	s.config.Sandboxes.Record("")
	summary = fmt.Sprintf("%d running and %d paused sandboxes, %d templates", s.count(sandbox.Running), s.count(sandbox.Paused), s.config.Templates.Count())
	return summary, s.db.Ping()
}

func (s *server) status(ctx context.Context) (status httpapi.Status, err error) {
	status = httpapi.Status{
		PID: os.Getpid(), Release: Version, Listen: s.listen, Domain: s.settings.TLS.Domain, Supervisor: s.supervisor.Name(), SetUp: s.config.Launcher.Installed(),
		Running: s.count(sandbox.Running), Paused: s.count(sandbox.Paused), Warming: s.config.Sandboxes.Warming(), Slots: s.pool.Usage(),
		Pools: s.config.Templates.Pools(), Standby: s.engine.Standing(),
	}
	if status.VMM, err = s.pool.Probe(ctx); err != nil {
		status.VMMError = err.Error()
	}
	store, err := askAbout(ctx, s.settings, StoreRole)
	if status.StoreRelease = store.Release; err == nil {
		status.Store, err = s.store.Stats(ctx)
	}
	return status, err
}

func (s *server) metrics() http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(sandbox.Operations, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), scraper{s})
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4})
}

// scraper reads the present values at each scrape.
type scraper struct{ *server }

// Describe says nothing, so that the registry does not scrape a server that is still opening.
func (scraper) Describe(chan<- *prometheus.Desc) {}

// samples takes metrics. A name that ends in _total is a counter's, and labels are pairs of name and value.
type samples chan<- prometheus.Metric

func (out samples) add(name, help string, value int64, labels ...string) {
	kind, fixed := prometheus.GaugeValue, prometheus.Labels{}
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	for i := 0; i < len(labels); i += 2 {
		fixed[labels[i]] = labels[i+1]
	}
	out <- prometheus.MustNewConstMetric(prometheus.NewDesc("agentenv_"+name, help, nil, fixed), kind, float64(value))
}

func (out samples) up(service string, err error) bool {
	out.add("service_up", "Whether a helper service answers.", map[bool]int64{true: 1}[err == nil], "service", service)
	return err == nil
}

func (s scraper) Collect(metrics chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeLimit)
	defer cancel()
	out := samples(metrics)
	identity, _ := s.pool.Probe(ctx) // its labels stay empty until there is a VMM
	out.add("info", "The release and the VMM.", 1, "release", Version, "vmm", identity.VMM, "vmm_version", identity.Version)
	for _, state := range []sandbox.State{sandbox.Running, sandbox.Paused, sandbox.Lost} {
		out.add("sandboxes", "Sandboxes by state. A lost one counts for a day.", int64(s.count(state)), "state", string(state))
	}
	if a := s.config.Archive; a != nil {
		var waiting int64
		for sb := range s.config.Sandboxes.Select(sandbox.Query{States: sandbox.Existing}) {
			if sb.Snapshot != "" && !a.Has(sb.Snapshot) {
				waiting++
			}
		}
		out.add("uploads_waiting", "Sandboxes whose last pause or snapshot is not whole in the bucket yet.", waiting)
	}
	if c := s.config.Cluster; c != nil {
		out.up("etcd", c.Sync())
	}
	slots := s.pool.Usage()
	for state, n := range map[string]int{"idle": slots.Idle, "busy": slots.Busy} {
		out.add("slots", "VMM processes by state.", int64(n), "state", state)
	}
	s.collectMemory(out, slots.PrivateBytes)
	if cache, err := s.images.Usage(ctx); out.up(ImagesRole, err) {
		out.add("image_cache_bytes", "Disk space that counts towards the cache's limit.", cache.Bytes)
		out.add("image_cache_limit_bytes", "The setting cache.max_size.", cache.MaxBytes)
		out.add("image_imported_bytes", "Disk space of the images imported from files.", cache.LocalBytes)
		out.add("image_fetched_bytes_total", "Bytes of layers fetched from registries.", cache.FetchedBytes)
		out.add("bucket_fetched_bytes_total", "Compressed bytes that reads have fetched from the bucket.", cache.BucketBytes)
		for outcome, n := range map[string]int64{"hit": cache.Hits, "miss": cache.Misses} {
			out.add("image_cache_reads_total", "Reads of registries' layers.", n, "outcome", outcome)
		}
	}
	if store, err := s.store.Stats(ctx); out.up(StoreRole, err) {
		out.add("store_snapshots", "Snapshots in the store, those of templates and pauses included.", int64(store.Snapshots))
		out.add("store_layers", "Layers of memory and disk in the store.", int64(store.Layers))
		for file, n := range store.FUSEReads {
			out.add("store_reads_total", "Reads by VMMs that the host's page cache could not serve.", n, "file", file)
		}
	}
}

func (s scraper) collectMemory(out samples, private int64) {
	var promised int64
	for _, sb := range s.config.Sandboxes.Running() {
		promised += int64(sb.MemoryMiB) << 20
	}
	available := sandbox.HostMemory().AvailableMiB
	out.add("memory_promised_bytes", "The RAM of all running guests together.", promised)
	out.add("memory_private_bytes", "Memory that VMMs hold and do not share.", private)
	out.add("memory_available_bytes", "Memory that the host has available.", int64(available)<<20)
	var fs syscall.Statfs_t
	if syscall.Statfs(s.settings.DataDir, &fs) == nil {
		out.add("disk_available_bytes", "Free space on the data folder's filesystem.", int64(fs.Bavail)*fs.Bsize)
	}
}
