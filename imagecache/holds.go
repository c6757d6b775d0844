package imagecache

import (
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"agentenv/imagecache/bounded"
	"agentenv/internal/localrpc"
)

// holds says which images must stay. A new image has a lease, named by whoever asked for it,
// until a Collect ends that; from then on it stays while each Collect keeps it, or it is pinned.
type holds struct {
	// instance tells this process from the one before, whose leases are gone.
	instance string

	mu     sync.Mutex
	images map[string]*holding
	leases map[string]string
	kept   []string
	pins   map[string]*pinned
}

type holding struct {
	folder *bounded.Folder
	index  imageIndex
	files  []string
	count  int
}

func (c *Cache) holdLocked(id string) (*holding, error) {
	h := c.holds.images[id]
	if h == nil {
		h = &holding{folder: c.folderOf(id)}
		var err error
		if h.index, err = readIndex(h.folder, id); err != nil {
			return nil, err
		}
		h.files = append(imageFiles(id), h.index.layerFiles()...)
		h.folder.Hold(h.files...)
		c.holds.images[id] = h
	}
	h.count++
	return h, nil
}

func (c *Cache) releaseLocked(id string) {
	h := c.holds.images[id]
	if h.count--; h.count == 0 {
		h.folder.Release(h.files...)
		delete(c.holds.images, id)
		c.dropDevice(id)
	}
}

// lease holds an image, if all of its index is there.
func (c *Cache) lease(lease, id string) (Image, error) {
	c.holds.mu.Lock()
	defer c.holds.mu.Unlock()
	h, err := c.holdLocked(id)
	if err != nil {
		return Image{}, err
	}
	if !h.folder.Has(h.files...) {
		c.releaseLocked(id)
		return Image{}, localrpc.NotFound("a part of the index of image %s has been evicted", id)
	}
	c.endLeaseLocked(lease)
	c.holds.leases[lease] = id
	return h.index.Image, nil
}

func (c *Cache) endLeaseLocked(lease string) {
	if id, ok := c.holds.leases[lease]; ok {
		c.releaseLocked(id)
		delete(c.holds.leases, lease)
	}
}

// Leases is what a Collect starts from.
type Leases struct {
	Instance string   `json:"instance"`
	Names    []string `json:"names"`
}

// Leases lists the leases that have not been ended.
func (c *Cache) Leases() Leases {
	c.holds.mu.Lock()
	defer c.holds.mu.Unlock()
	return Leases{c.holds.instance, slices.Collect(maps.Keys(c.holds.leases))}
}

// Collection says what is in use.
type Collection struct {
	// Ended has those of the listed leases that are over.
	Ended Leases   `json:"ended"`
	Keep  []string `json:"keep"`
	// TemplateBytes is what automatic templates take of the limit.
	TemplateBytes int64 `json:"templateBytes"`
}

// Collect deletes the imports that nothing uses, and opens the other unused images to eviction.
// Before its first call nothing is known to be unused.
func (c *Cache) Collect(now Collection) error {
	if now.Ended.Instance != c.holds.instance {
		return errors.New("the image service has restarted since its leases were listed")
	}
	c.configMu.Lock()
	c.templates = now.TemplateBytes
	c.setLimits()
	c.configMu.Unlock()

	c.holds.mu.Lock()
	defer c.holds.mu.Unlock()
	var kept []string
	damaged := map[*bounded.Folder]bool{}
	for _, id := range now.Keep {
		if _, err := c.holdLocked(id); err == nil {
			kept = append(kept, id)
		} else if !errors.Is(err, fs.ErrNotExist) {
			slog.Error("an image in use cannot be read; unused layers are kept in case they are its own", "error", err)
			damaged[c.folderOf(id)] = true
		}
	}
	for _, id := range c.holds.kept {
		c.releaseLocked(id)
	}
	c.holds.kept = kept
	for _, lease := range now.Ended.Names {
		c.endLeaseLocked(lease)
	}
	for _, folder := range []*bounded.Folder{c.local, c.cached} {
		if !damaged[folder] {
			folder.ReleaseIndexes()
		}
	}
	return errors.Join(c.local.Clear(true), c.dropLogins())
}
