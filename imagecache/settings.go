package imagecache

import (
	"errors"
	"io/fs"
	"log/slog"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/imagecache/bounded"
	"agentenv/imagecache/registry"
	"agentenv/internal/bucket"
	"agentenv/internal/localrpc"
)

// Config is the operator's settings.
type Config struct {
	MaxBytes     int64           `json:"maxBytes"`
	MinFreeBytes int64           `json:"minFreeBytes"`
	Registries   registry.Config `json:"registries"`
	Bucket       bucket.Config   `json:"bucket,omitzero"`
}

// TemplateBytes is the part of the limit that automatic templates may have.
func (c Config) TemplateBytes() int64 { return c.MaxBytes / 4 }

// settings has the current Config, and what follows from it: the limits of the folders and the clients.
type settings struct {
	path     string
	folders  folders
	keychain registry.Keychain

	clients atomic.Pointer[clients] // nil until load
	fetched atomic.Int64            // bytes from registries, by this client and all before it

	mu            sync.Mutex
	config        Config
	templateBytes int64 // what the API service's automatic templates take of the limit
	reserve       int64 // bytes of the filesystem that are kept for pauses
}

type clients struct {
	registries *registry.Client
	bucket     *bucket.Bucket // nil if there is none
	// bucketOutage is how long a read waits for a bucket that is down.
	bucketOutage time.Duration
}

// load applies the saved settings, or defaults if there are none.
func (s *settings) load() error {
	config := Config{MaxBytes: unlimited, Registries: registry.Config{Outage: time.Minute}}
	if err := readDocument(s.path, &config); err != nil && !errors.Is(err, fs.ErrNotExist) {
		slog.Warn("the image service has no settings until the API service starts", "error", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.applyLocked(config)
}

func (s *settings) configure(config Config) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if reflect.DeepEqual(config, s.config) {
		return nil
	}
	if err := s.applyLocked(config); err != nil {
		return localrpc.Invalid("%v", err)
	}
	if err := writeDocument(s.path, config); err != nil {
		slog.Warn("cannot keep the image service's settings", "error", err)
	}
	return nil
}

func (s *settings) applyLocked(config Config) error {
	registries, err := registry.NewClient(config.Registries, s.keychain, &s.fetched)
	if err != nil {
		return err
	}
	b, err := bucket.Open(config.Bucket)
	if err != nil {
		return err
	}
	if old := s.clients.Swap(&clients{registries, b, config.Bucket.Outage}); old != nil {
		old.registries.Close()
	}
	s.config = config
	s.setLimitsLocked()
	return nil
}

func (s *settings) setLimitsLocked() {
	s.folders.cached.SetLimits(bounded.Limits{Max: s.config.MaxBytes, Elsewhere: s.templateBytes, MinFree: s.reserve + s.config.MinFreeBytes})
	// Imports leave less free than the cache does, so that an import evicts cached files before it fails.
	s.folders.local.SetLimits(bounded.Limits{Max: unlimited, MinFree: s.reserve + s.config.MinFreeBytes/2})
}

func (s *settings) setReserve(bytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reserve = bytes
	s.setLimitsLocked()
}

func (s *settings) setTemplateBytes(bytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.templateBytes = bytes
	s.setLimitsLocked()
}

func (s *settings) maxBytes() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.config.MaxBytes
}

// usage returns the figures that concern the limit and the registries. It reads them under
// the lock, so that the bytes in use are never compared with a limit that is being lowered.
func (s *settings) usage() Usage {
	s.mu.Lock()
	defer s.mu.Unlock()
	cached := s.folders.cached.Usage()
	return Usage{
		MaxBytes: s.config.MaxBytes, Bytes: cached.Bytes + s.templateBytes, TemplateBytes: s.templateBytes,
		IndexBytes: cached.Indexes, Evictions: cached.Evictions, FetchedBytes: s.fetched.Load(),
	}
}

func (s *settings) registries() *registry.Client { return s.clients.Load().registries }

// bucket returns nil if there is none.
func (s *settings) bucket() *bucket.Bucket {
	if c := s.clients.Load(); c != nil {
		return c.bucket
	}
	return nil
}

func (s *settings) bucketOutage() time.Duration { return s.clients.Load().bucketOutage }
