// Package imagecache turns OCI images into read-only block devices. A device is the merged tree's
// EROFS metadata followed by file contents that map to (layer, offset), so images share their layers.
// A registry's layers are fetched in spans as they are read, through a cache with a hard limit.
//
// A Cache is made of these parts. Each uses only parts that come after it:
//
//	puller, importer  add an image from a registry, or from an upload
//	bucketImages      exports images to the bucket, and adopts them from it
//	layerIndexer      lists the files and spans of a registry's layer
//	merger            merges layers into an image
//	pins              keeps whole images in the cache
//	holds             keeps the indexes of the images in use
//	devices           has the images that are open for reading
//	spanFetcher       fetches spans from registries
//	chunkReader       reads files of the bucket
//	settings          has the limits, and the clients of the registries and the bucket
//
// Locks are taken in the same order, and those of the bounded folders last.
package imagecache

import (
	"context"
	"io"
	"path/filepath"
	"sync"
	"time"

	"agentenv/internal/bucket"
	"agentenv/internal/durable"
)

// trimInterval is how soon the cache gives way to something else that fills the disk.
const trimInterval = 5 * time.Second

// Cache is a folder of layers and images.
type Cache struct {
	puller       *puller
	importer     *importer
	bucketImages *bucketImages
	pins         *pins
	holds        *holds
	devices      *devices
	fetcher      *spanFetcher
	chunks       *chunkReader
	settings     *settings

	dir        string
	folders    folders
	keychain   *keychain
	background *background
}

// background owns the goroutines that outlive the call that started them, such as a fetch whose first reader has left.
type background struct {
	sync.WaitGroup
	ctx    context.Context
	cancel context.CancelFunc
}

// Open returns the cache in dir, with the settings that it last had.
func Open(dir string) (*Cache, error) {
	folders, err := openFolders(dir)
	if err != nil {
		return nil, err
	}
	for _, sub := range []string{loginsDir, ""} {
		if _, err := durable.OpenDir(filepath.Join(dir, sub)); err != nil {
			return nil, err
		}
	}
	c := &Cache{dir: dir, folders: folders, keychain: newKeychain(), background: new(background)}
	logins := newLogins(dir)
	c.settings = &settings{path: filepath.Join(dir, "settings"), folders: folders, keychain: c.keychain.ask}
	c.chunks = &chunkReader{cached: folders.cached, settings: c.settings, background: c.background}
	c.fetcher = newSpanFetcher(folders.cached, c.settings, c.background)
	c.devices = newDevices(folders, logins, c.fetcher, c.chunks)
	c.holds = newHolds(folders, logins, c.devices)
	c.pins = newPins(dir, folders, c.holds, c.devices, c.settings)
	merger := newMerger(c.holds, c.devices)
	c.bucketImages = &bucketImages{folders: folders, logins: logins, holds: c.holds, devices: c.devices, settings: c.settings}
	c.importer = &importer{local: folders.local, merger: merger, devices: c.devices}
	c.puller = &puller{
		cached: folders.cached, logins: logins, merger: merger, holds: c.holds, devices: c.devices, settings: c.settings,
		indexer: &layerIndexer{cached: folders.cached, settings: c.settings},
	}
	// The pins come first, since applying the limit evicts whatever is not held.
	if err := c.pins.load(); err != nil {
		return nil, err
	}
	if err := c.settings.load(); err != nil {
		return nil, err
	}
	c.background.ctx, c.background.cancel = context.WithCancel(context.Background())
	c.background.Go(c.keepTrimming)
	return c, nil
}

// Close ends the fetches. No other call may be under way.
func (c *Cache) Close() {
	c.background.cancel()
	c.background.Wait()
	c.settings.registries().Close()
}

func (c *Cache) keepTrimming() {
	for {
		select {
		case <-time.After(trimInterval):
			c.folders.cached.Trim()
		case <-c.background.ctx.Done():
			return
		}
	}
}

// Configure applies settings, and saves them for a start at which the API service is not there to give them.
func (c *Cache) Configure(config Config) error { return c.settings.configure(config) }

// SetReserve adds the space that the store keeps for pauses to what the cache leaves free.
func (c *Cache) SetReserve(bytes int64) error {
	c.settings.setReserve(bytes)
	return nil
}

// Pull adds an image from a registry under a lease. It streams only the layers that have no index yet.
func (c *Cache) Pull(ctx context.Context, r Remote, lease string) (Image, error) {
	return c.puller.pull(ctx, r, lease)
}

// Import adds the image that Local.Stream gives under a lease. No registry has its layers, so they are kept whole.
func (c *Cache) Import(ctx context.Context, stream io.Reader, lease string) (Image, error) {
	return c.importer.importImage(ctx, stream, lease)
}

// ReadImage fills p from an image's block device. Padding, and all past the end, reads as zeros.
func (c *Cache) ReadImage(ctx context.Context, id string, p []byte, off int64) error {
	d, err := c.devices.get(id)
	if err != nil {
		return err
	}
	return d.readAt(ctx, p, off)
}

// Contents returns what a build needs of an image, under a lease. The image in the result may be another index of the same one.
func (c *Cache) Contents(ctx context.Context, id, lease string) (Contents, error) {
	return c.puller.contents(ctx, id, lease)
}

// ReadLayer fills p from the tar of a layer.
func (c *Cache) ReadLayer(ctx context.Context, of LayerOf, p []byte, off int64) error {
	tar, err := c.devices.openLayer(ctx, of)
	if err == nil {
		_, err = tar.ReadAt(p, off)
	}
	return err
}

// Imported returns the image and the layers of an import. Of any other image it returns no layers.
func (c *Cache) Imported(id string) (Contents, error) {
	index, err := readIndex(c.folders.of(id), id)
	if err != nil || index.Image.Origin != "" {
		return Contents{Image: index.Image}, err
	}
	layers, err := c.devices.layersOf(index)
	return Contents{Image: index.Image, Layers: layers}, err
}

// ReadFile fills p from a file of the bucket.
func (c *Cache) ReadFile(ctx context.Context, r bucket.Read, p []byte) error {
	return c.chunks.read(ctx, r, p)
}

// Leases lists the leases that have not been ended.
func (c *Cache) Leases() Leases { return c.holds.listLeases() }

// Collect deletes the imports that nothing uses, and lets the other unused images be evicted.
// Before its first call nothing is known to be unused.
func (c *Cache) Collect(now Collection) error {
	if err := c.holds.checkInstance(now.Ended); err != nil {
		return err
	}
	c.settings.setTemplateBytes(now.TemplateBytes)
	return c.holds.collect(now.Keep, now.Ended.Names)
}

// Pin fetches all of an image, which the caller holds, and keeps it until Unpin. It then needs no registry.
func (c *Cache) Pin(ctx context.Context, pin Pin) (Pin, error) { return c.pins.add(ctx, pin) }

// Unpin ends the pins whose name, origin or image ID is name.
func (c *Cache) Unpin(name string) error { return c.pins.remove(name) }

// Export lists the files that another host needs of an image.
func (c *Cache) Export(id string) ([]string, error) { return c.bucketImages.export(id) }

// Adopt adds an image from the bucket under a lease. It fetches the indexes that are not here, and no layer.
func (c *Cache) Adopt(ctx context.Context, s Shared, lease string) (Image, error) {
	return c.bucketImages.adopt(ctx, s, lease)
}

// Evict replaces imported layers that the bucket has with stubs.
func (c *Cache) Evict(files map[string]bucket.File) error { return c.bucketImages.evict(files) }

// Clear evicts every span that is not pinned, and optionally the indexes of the images that nothing uses.
func (c *Cache) Clear(indexes bool) error {
	c.fetcher.trimRecent(0)
	return c.folders.cached.Clear(indexes)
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
	u := c.settings.usage()
	u.LocalBytes = c.folders.local.Usage().Bytes
	u.Hits = c.fetcher.hits.Load()
	u.Misses = c.fetcher.misses.Load()
	u.BucketBytes = c.chunks.fetched.Load()
	u.Pins = c.pins.list()
	return u
}
