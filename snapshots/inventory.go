package snapshots

import (
	"maps"
	"slices"
	"sync"
	"time"
)

// Inventory is what the store has.
type Inventory struct {
	Snapshots map[string]Platform `json:"snapshots"`
	// Slots are the open slots. One that nothing is attached to has a zero Platform.
	Slots map[string]Platform `json:"slots"`
	// Damaged means that some snapshot could not be read, so what it refers to is unknown.
	Damaged bool `json:"damaged"`
}

// Inventory lists the snapshots and slots. Its cost grows with the store, so it is for a start and for checks.
func (s *Store) Inventory() Inventory {
	_, damaged := s.catalog.count()
	slots, snapshots := s.slots.listWithSnapshots()
	inv := Inventory{Snapshots: map[string]Platform{}, Slots: slots, Damaged: damaged > 0}
	for _, snap := range snapshots {
		inv.Snapshots[snap.id] = snap.platform
	}
	return inv
}

// ImageUse lists the images below the snapshots and slots.
type ImageUse struct {
	Images []string `json:"images"`
	// Damaged means that some snapshot could not be read, so the list may be incomplete.
	Damaged bool `json:"damaged"`
}

// imageCounts has the number of uses of each image.
type imageCounts map[string]int

func (c imageCounts) add(p Platform, n int) {
	for _, image := range []string{p.Image, p.Modules} {
		c[image] += n
		if c[image] == 0 || image == "" {
			delete(c, image)
		}
	}
}

// imageUses counts the snapshots and slots that use each image. They share one count, so that
// a listing cannot miss an image that is passing from a snapshot to a slot, or back.
type imageUses struct {
	mu     sync.Mutex
	counts imageCounts
}

func (u *imageUses) add(p Platform, n int) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.counts.add(p, n)
}

func (u *imageUses) list() []string {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Collect(maps.Keys(u.counts))
}

// ImagesInUse lists the images that a snapshot or a slot needs.
func (s *Store) ImagesInUse() ImageUse {
	_, damaged := s.catalog.count()
	return ImageUse{Images: s.imageUses.list(), Damaged: damaged > 0}
}

func (inv Inventory) imagesInUse() ImageUse {
	counts := imageCounts{}
	for _, platforms := range []map[string]Platform{inv.Snapshots, inv.Slots} {
		for _, m := range platforms {
			counts.add(m, 1)
		}
	}
	return ImageUse{slices.Collect(maps.Keys(counts)), inv.Damaged}
}

// Stats are counts since the store started, and its present contents.
type Stats struct {
	// FUSEReads counts the reads that the kernel's cache could not serve, by kind of file.
	FUSEReads map[string]int64 `json:"fuseReads"`
	Captures  int64            `json:"captures"`
	Snapshots int              `json:"snapshots"`
	Layers    int              `json:"layers"`
	Slots     int              `json:"slots"`
	// Compacting says that layers are being merged, or looked at for that.
	Compacting bool `json:"compacting"`
	// Busy is the time that VMs have waited for reads and writes.
	Busy time.Duration `json:"busyNanoseconds"`
	// ReserveBytes is the free space that only pauses may use.
	ReserveBytes int64 `json:"reserveBytes"`
}

// Stats returns the store's counters.
func (s *Store) Stats() Stats {
	snapshots, _ := s.catalog.count()
	return Stats{
		FUSEReads: map[string]int64{
			"memory": s.reads.memory.Load(), "disk": s.reads.disk.Load(),
			"state": s.reads.state.Load(), "image": s.images.reads.Load(),
		},
		Captures:     s.capturer.committed.Load(),
		Snapshots:    snapshots,
		Layers:       s.layers.count(),
		Slots:        s.slots.count(),
		Compacting:   s.compactor.working.Load(),
		Busy:         time.Duration(s.vms.busy.Load() + s.images.mount.busy.Load()),
		ReserveBytes: s.space.reserve.Load(),
	}
}
