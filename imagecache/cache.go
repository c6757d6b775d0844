// Package imagecache turns OCI images into read-only block devices. A device is the merged tree's
// EROFS metadata followed by file contents that map to (layer, offset), so images share their layers.
package imagecache

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"sort"
	"strings"
	"sync"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"agentenv/internal/durable"
	"agentenv/internal/ids"
	"agentenv/internal/localrpc"
)

// maxOpenImages bounds the indexes kept in memory.
const maxOpenImages = 128

// Image is an image in the cache. Its ID covers the exact metadata and layers, so a snapshot that names it sees the same bytes for good.
type Image struct {
	ID         string   `json:"id"`
	Env        []string `json:"env,omitempty"`
	User       string   `json:"user,omitempty"`
	WorkingDir string   `json:"workingDir,omitempty"`
}

// imageIndex is an image as stored.
type imageIndex struct {
	Image   Image    `json:"image"`
	Layers  []string `json:"layers"`
	Extents []extent `json:"extents"`
}

type device struct {
	extents  []extent
	metadata *blob
	layers   []*blob
}

// Cache is a folder of layers and images.
type Cache struct {
	dir string
	// adding is held shared by imports, so that Collect never takes layers that have no image yet.
	adding sync.RWMutex

	mu      sync.Mutex
	devices map[string]*device
}

// Open returns the cache in dir.
func Open(dir string) (*Cache, error) {
	c := &Cache{dir: dir, devices: map[string]*device{}}
	for _, sub := range []string{c.layerStem(""), c.imageStem("")} {
		if _, err := durable.OpenDir(sub); err != nil {
			return nil, err
		}
	}
	return c, nil
}

func (c *Cache) imageStem(id string) string { return filepath.Join(c.dir, "images", id) }

// add merges layers, lowest first, into an image.
func (c *Cache) add(ctx context.Context, config *v1.ConfigFile, layers iter.Seq2[layerSource, error]) (Image, error) {
	if config.OS != "" && config.OS != "linux" || config.Architecture != "" && config.Architecture != "amd64" {
		return Image{}, localrpc.Invalid("the image is for %s/%s, and sandboxes run linux/amd64", config.OS, config.Architecture)
	}
	c.adding.RLock()
	defer c.adding.RUnlock()
	index := imageIndex{Image: Image{Env: config.Config.Env, User: config.Config.User, WorkingDir: config.Config.WorkingDir}}
	merged := newTree()
	for src, err := range layers {
		if err != nil {
			return Image{}, err
		}
		n := len(index.Layers)
		if n == maxLayers {
			return Image{}, localrpc.Invalid("the image has more than %d layers", maxLayers)
		}
		if diffIDs := config.RootFS.DiffIDs; n < len(diffIDs) {
			src.diffID = diffIDs[n].Hex
		}
		diffID, layer, err := c.addLayer(ctx, src)
		if err == nil {
			err = merged.apply(n, layer.Entries)
		}
		if err != nil {
			return Image{}, fmt.Errorf("layer %d: %w", n+1, err)
		}
		index.Layers = append(index.Layers, diffID)
	}
	if want := len(config.RootFS.DiffIDs); want > 0 && want != len(index.Layers) {
		return Image{}, localrpc.Invalid("the image has %d layers, but its configuration lists %d", len(index.Layers), want)
	}
	return c.storeImage(index, merged)
}

func (c *Cache) storeImage(index imageIndex, merged *tree) (Image, error) {
	metadata, extents, err := layOut(merged)
	if err != nil {
		return Image{}, err
	}
	index.Extents = extents
	hash := sha256.New()
	hash.Write(metadata)
	if err := json.NewEncoder(hash).Encode(index); err != nil {
		return Image{}, err
	}
	index.Image.ID = hex.EncodeToString(hash.Sum(nil))

	w, err := newBlobWriter(c.imageStem(""))
	if err != nil {
		return Image{}, err
	}
	defer w.discard()
	if _, err := w.Write(metadata); err != nil {
		return Image{}, err
	}
	return index.Image, w.commit(c.imageStem(index.Image.ID), index)
}

func (c *Cache) readIndex(id string) (index imageIndex, err error) {
	if !ids.Valid(id) {
		return index, localrpc.Invalid("malformed image ID %q", id)
	}
	err = readDocument(c.imageStem(id)+indexSuffix, &index)
	if errors.Is(err, fs.ErrNotExist) {
		err = localrpc.NotFound("image %s is not in the cache", id)
	}
	return index, err
}

func (c *Cache) device(id string) (*device, error) {
	c.mu.Lock()
	d := c.devices[id]
	c.mu.Unlock()
	if d != nil {
		return d, nil
	}
	index, err := c.readIndex(id)
	if err != nil {
		return nil, err
	}
	d = &device{extents: index.Extents, layers: make([]*blob, len(index.Layers))}
	if d.metadata, err = openBlob(c.imageStem(id)); err != nil {
		return nil, err
	}
	for i, diffID := range index.Layers {
		if d.layers[i], err = openBlob(c.layerStem(diffID)); err != nil {
			return nil, err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for other := range c.devices {
		if len(c.devices) < maxOpenImages {
			break
		}
		delete(c.devices, other)
	}
	c.devices[id] = d
	return d, nil
}

// ReadImage fills p from an image's block device. Padding, and all past the end, reads as zeros.
func (c *Cache) ReadImage(_ context.Context, id string, p []byte, off int64) error {
	d, err := c.device(id)
	if err != nil {
		return err
	}
	clear(p)
	var spans spanReader
	end := off + int64(len(p))
	copyPart := func(b *blob, e extent) error {
		from, to := max(off, e.At), min(end, e.At+e.Size)
		if from >= to {
			return nil
		}
		return spans.readAt(b, p[from-off:to-off], e.Offset+from-e.At)
	}
	if err := copyPart(d.metadata, extent{Size: d.metadata.Size}); err != nil {
		return err
	}
	first := sort.Search(len(d.extents), func(i int) bool { return d.extents[i].At+d.extents[i].Size > off })
	for _, e := range d.extents[first:] {
		if e.At >= end {
			break
		}
		if err := copyPart(d.layers[e.Layer], e); err != nil {
			return err
		}
	}
	return nil
}

// Collect removes every image but those to keep, and the layers that those do not use.
func (c *Cache) Collect(keep []string) error {
	c.adding.Lock()
	defer c.adding.Unlock()
	var layers []string
	for _, id := range keep {
		index, err := c.readIndex(id)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		layers = append(layers, index.Layers...)
	}
	c.mu.Lock()
	for id := range c.devices {
		if !slices.Contains(keep, id) {
			delete(c.devices, id)
		}
	}
	c.mu.Unlock()
	if err := removeExcept(c.imageStem(""), keep); err != nil {
		return err
	}
	return removeExcept(c.layerStem(""), layers)
}

func removeExcept(dir string, keep []string) error {
	names, err := durable.OpenDir(dir)
	if err != nil {
		return err
	}
	slices.Sort(keep)
	// Indexes go first, so that a crash leaves nothing that looks whole and is not.
	for _, indexes := range []bool{true, false} {
		for _, name := range names {
			stem, _, _ := strings.Cut(name, ".")
			if _, kept := slices.BinarySearch(keep, stem); kept || strings.HasSuffix(name, indexSuffix) != indexes {
				continue
			}
			if err := os.Remove(filepath.Join(dir, name)); err != nil {
				return err
			}
		}
	}
	return nil
}

// Usage is what the cache holds.
type Usage struct {
	Bytes int64 `json:"bytes"`
}

// Usage adds up the cache's files.
func (c *Cache) Usage() (u Usage) {
	files, _ := filepath.Glob(filepath.Join(c.dir, "*", "*"))
	for _, file := range files {
		if info, err := os.Stat(file); err == nil {
			u.Bytes += info.Size()
		}
	}
	return u
}
