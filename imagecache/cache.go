// Package imagecache turns OCI images into read-only block devices. A device is the merged tree's
// EROFS metadata followed by file contents that map to (layer, offset), so images share their layers.
// A registry's layers are fetched in spans as they are read, through a cache with a hard limit.
package imagecache

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"math"
	"path/filepath"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"agentenv/imagecache/bounded"
	"agentenv/imagecache/registry"
	"agentenv/internal/bucket"
	"agentenv/internal/durable"
	"agentenv/internal/ids"
	"agentenv/internal/keyed"
	"agentenv/internal/localrpc"
)

// The folders of images, layers, spans and tags. The files of one image or layer share a stem.
const (
	localDir, cacheDir                      = "local", "cache"
	imagesDir, layersDir, spansDir, tagsDir = "images", "layers", "spans", "tags"

	indexSuffix   = ".index"   // an imageIndex, or a layer's listing
	extentsSuffix = ".extents" // where an image's files lie in its layers
	dataSuffix    = ".data"    // a blob
	sumsSuffix    = ".sums"    // its hashes
	tableSuffix   = ".table"   // the spans of a registry's layer
	windowsSuffix = ".windows" // what unpacking needs to begin at each of them

	// trimInterval is how soon the cache gives way to something else that fills the disk.
	trimInterval = 5 * time.Second
	unlimited    = math.MaxInt64 / 2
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

// Cache is a folder of layers and images.
type Cache struct {
	dir string
	// cached has what a registry can give again, and local what was imported from files.
	cached, local *bounded.Folder
	registries    atomic.Pointer[registry.Client]
	keychain      keychain
	// gates bound work by a key, so that one registry that stalls holds up no other.
	gates keyed.Locks

	// life ends the fetches, which go on when the read that began them has left.
	life context.Context
	stop context.CancelFunc
	work sync.WaitGroup

	hits, misses, fetched atomic.Int64

	configMu  sync.Mutex
	config    Config
	templates int64 // bytes that the API service's templates take of the limit
	reserve   int64 // bytes of the filesystem that are kept for pauses

	holds   holds
	flights flights
	chunks  chunks

	opening   singleflight.Group
	devicesMu sync.Mutex
	devices   map[string]*device
}

// Open returns the cache in dir, with the settings that it last had.
func Open(dir string) (c *Cache, err error) {
	c = &Cache{
		dir: dir, devices: map[string]*device{}, keychain: keychain{questions: make(chan *question)},
		holds:   holds{instance: ids.New(), images: map[string]*holding{}, leases: map[string]string{}, pins: map[string]*pinned{}},
		flights: flights{byName: map[string]*flight{}, sweeps: map[string]*sweep{}},
	}
	kinds := map[string]bounded.Class{imagesDir: bounded.Index, layersDir: bounded.Index}
	if c.local, err = bounded.Open(filepath.Join(dir, localDir), kinds, bounded.Limits{Max: unlimited}); err != nil {
		return nil, err
	}
	kinds[tagsDir], kinds[spansDir] = bounded.Index, bounded.Once
	if c.cached, err = bounded.Open(filepath.Join(dir, cacheDir), kinds, bounded.Limits{Max: unlimited}); err != nil {
		return nil, err
	}
	c.local.Yield = c.cached
	for _, sub := range []string{loginsDir, ""} {
		if _, err := durable.OpenDir(filepath.Join(dir, sub)); err != nil {
			return nil, err
		}
	}
	if err := c.loadPins(); err != nil {
		return nil, err
	}
	config := Config{MaxBytes: unlimited, Registries: registry.Config{Outage: time.Minute}}
	if err := readDocument(c.configPath(), &config); err != nil && !errors.Is(err, fs.ErrNotExist) {
		slog.Warn("the image service has no settings until the API service starts", "error", err)
	}
	if err := c.apply(config); err != nil {
		return nil, err
	}
	c.life, c.stop = context.WithCancel(context.Background())
	c.work.Go(c.keepTrimming)
	return c, nil
}

// Close ends the fetches. No other call may be under way.
func (c *Cache) Close() {
	c.stop()
	c.work.Wait()
	c.registries.Load().Close()
}

func (c *Cache) keepTrimming() {
	for {
		select {
		case <-time.After(trimInterval):
			c.cached.Trim()
		case <-c.life.Done():
			return
		}
	}
}

func (c *Cache) configPath() string { return filepath.Join(c.dir, "settings") }

// Configure applies settings, and keeps them for a start at which the API service is not there to give them.
func (c *Cache) Configure(config Config) error {
	c.configMu.Lock()
	defer c.configMu.Unlock()
	if reflect.DeepEqual(config, c.config) {
		return nil
	}
	if err := c.apply(config); err != nil {
		return localrpc.Invalid("%v", err)
	}
	if err := writeDocument(c.configPath(), config); err != nil {
		slog.Warn("cannot keep the image service's settings", "error", err)
	}
	return nil
}

func (c *Cache) apply(config Config) error {
	client, err := registry.NewClient(config.Registries, c.keychain.ask, &c.fetched)
	if err != nil {
		return err
	}
	b, err := bucket.Open(config.Bucket)
	if err != nil {
		return err
	}
	c.chunks.source.Store(&chunkSource{b, config.Bucket.Outage})
	if old := c.registries.Swap(client); old != nil {
		old.Close()
	}
	c.config = config
	c.setLimits()
	return nil
}

func (c *Cache) setLimits() {
	c.cached.SetLimits(bounded.Limits{Max: c.config.MaxBytes, Elsewhere: c.templates, MinFree: c.reserve + c.config.MinFreeBytes})
	// Below the cache's floor, so that an import pushes the cache out before it fails.
	c.local.SetLimits(bounded.Limits{Max: unlimited, MinFree: c.reserve + c.config.MinFreeBytes/2})
}

// SetReserve raises the floor by the space that the store keeps for pauses.
func (c *Cache) SetReserve(bytes int64) error {
	c.configMu.Lock()
	defer c.configMu.Unlock()
	c.reserve = bytes
	c.setLimits()
	return nil
}

func (c *Cache) maxBytes() int64 {
	c.configMu.Lock()
	defer c.configMu.Unlock()
	return c.config.MaxBytes
}

// Usage is what the cache holds, and its counts since the image service started.
type Usage struct {
	MaxBytes int64 `json:"maxBytes"`
	// Bytes is what counts towards the limit: spans, indexes and automatic templates.
	Bytes         int64 `json:"bytes"`
	IndexBytes    int64 `json:"indexBytes"`
	TemplateBytes int64 `json:"templateBytes"`
	// LocalBytes is imports from files, which cannot be made again and so do not count.
	LocalBytes int64 `json:"localBytes"`
	// Hits and Misses count reads of spans.
	Hits         int64 `json:"hits"`
	Misses       int64 `json:"misses"`
	FetchedBytes int64 `json:"fetchedBytes"`
	// BucketBytes is what reads have fetched from the bucket, compressed.
	BucketBytes int64 `json:"bucketBytes"`
	Evictions   int64 `json:"evictions"`
	Pins        []Pin `json:"pins"`
}

// Usage returns the present figures.
func (c *Cache) Usage() Usage {
	u := Usage{Pins: c.listPins(), LocalBytes: c.local.Usage().Bytes, Hits: c.hits.Load(), Misses: c.misses.Load(), FetchedBytes: c.fetched.Load(), BucketBytes: c.chunks.fetched.Load()}
	c.configMu.Lock()
	defer c.configMu.Unlock()
	cached := c.cached.Usage()
	u.MaxBytes, u.Bytes, u.TemplateBytes = c.config.MaxBytes, cached.Bytes+c.templates, c.templates
	u.IndexBytes, u.Evictions = cached.Indexes, cached.Evictions
	return u
}

// Clear evicts every span that is not pinned, and optionally the indexes of the images that nothing uses.
func (c *Cache) Clear(indexes bool) error {
	c.flights.forgetLanded(0)
	return c.cached.Clear(indexes)
}
