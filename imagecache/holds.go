package imagecache

import (
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"agentenv/imagecache/bounded"
	"agentenv/internal/ids"
	"agentenv/internal/localrpc"
)

// Leases is what a Collect starts from.
type Leases struct {
	Instance string   `json:"instance"`
	Names    []string `json:"names"`
}

// Collection says what is in use.
type Collection struct {
	// Ended has those of the listed leases that are over.
	Ended Leases   `json:"ended"`
	Keep  []string `json:"keep"`
	// TemplateBytes is what automatic templates take of the limit.
	TemplateBytes int64 `json:"templateBytes"`
}

// holds keeps the indexes of the images in use from eviction. A new image has a lease, named by whoever asked
// for it, until a collection ends that. From then on it stays while each collection keeps it, or while it is pinned.
type holds struct {
	folders folders
	logins  logins
	devices *devices
	// instance tells this process from the one before, whose leases are gone.
	instance string

	mu     sync.Mutex
	images map[string]*heldImage
	leases map[string]string // the image of each lease
	kept   []string          // the images of the last collection
}

type heldImage struct {
	folder *bounded.Folder
	index  imageIndex
	files  []string
	count  int
}

func newHolds(folders folders, logins logins, devices *devices) *holds {
	return &holds{folders: folders, logins: logins, devices: devices, instance: ids.New(), images: map[string]*heldImage{}, leases: map[string]string{}}
}

func (h *holds) hold(id string) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	_, err := h.holdLocked(id)
	return err
}

func (h *holds) holdLocked(id string) (*heldImage, error) {
	held := h.images[id]
	if held == nil {
		folder := h.folders.of(id)
		index, err := readIndex(folder, id)
		if err != nil {
			return nil, err
		}
		held = &heldImage{folder: folder, index: index, files: append(imageFiles(id), index.layerFiles()...)}
		folder.Hold(held.files...)
		h.images[id] = held
	}
	held.count++
	return held, nil
}

func (h *holds) release(id string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.releaseLocked(id)
}

func (h *holds) releaseLocked(id string) {
	held := h.images[id]
	held.count--
	if held.count > 0 {
		return
	}
	held.folder.Release(held.files...)
	delete(h.images, id)
	h.devices.drop(id)
}

// lease holds an image under a name. It fails if a part of the image's index is missing.
func (h *holds) lease(lease, id string) (Image, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	held, err := h.holdLocked(id)
	if err != nil {
		return Image{}, err
	}
	if !held.folder.Has(held.files...) {
		h.releaseLocked(id)
		return Image{}, localrpc.NotFound("a part of the index of image %s has been evicted", id)
	}
	h.endLeaseLocked(lease)
	h.leases[lease] = id
	return held.index.Image, nil
}

func (h *holds) endLeaseLocked(lease string) {
	if id, ok := h.leases[lease]; ok {
		h.releaseLocked(id)
		delete(h.leases, lease)
	}
}

func (h *holds) listLeases() Leases {
	h.mu.Lock()
	defer h.mu.Unlock()
	return Leases{h.instance, slices.Collect(maps.Keys(h.leases))}
}

func (h *holds) checkInstance(listed Leases) error {
	if listed.Instance != h.instance {
		return errors.New("the image service has restarted since its leases were listed")
	}
	return nil
}

// collect holds keep in place of the images of the last collection, ends leases, and deletes the imports and logins that are then unused.
func (h *holds) collect(keep, endedLeases []string) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	var kept []string
	damaged := map[*bounded.Folder]bool{}
	for _, id := range keep {
		if _, err := h.holdLocked(id); err == nil {
			kept = append(kept, id)
		} else if !errors.Is(err, fs.ErrNotExist) {
			slog.Error("an image in use cannot be read; unused layers are kept in case they are its own", "error", err)
			damaged[h.folders.of(id)] = true
		}
	}
	for _, id := range h.kept {
		h.releaseLocked(id)
	}
	h.kept = kept
	for _, lease := range endedLeases {
		h.endLeaseLocked(lease)
	}
	for _, folder := range []*bounded.Folder{h.folders.local, h.folders.cached} {
		if !damaged[folder] {
			folder.ReleaseIndexes()
		}
	}
	return errors.Join(h.folders.local.Clear(true), h.logins.removeUnused(h.folders.cached))
}
