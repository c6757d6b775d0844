package snapshots

import (
	"maps"
	"slices"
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
	inv := Inventory{Snapshots: map[string]Platform{}, Slots: map[string]Platform{}}
	s.mu.Lock()
	snapshots := slices.Collect(maps.Values(s.snapshots))
	for name, sl := range s.slots {
		inv.Slots[name] = sl.platform
	}
	inv.Damaged = s.damaged > 0
	s.mu.Unlock()
	for _, snap := range snapshots {
		inv.Snapshots[snap.id] = snap.platform
	}
	return inv
}

// ImageUse lists the images below the snapshots and slots.
type ImageUse struct {
	Images []string `json:"images"`
	// Damaged means that there may be others.
	Damaged bool `json:"damaged"`
}

// imageCounts has the number of uses of each image.
type imageCounts map[string]int

func (c imageCounts) add(m Platform, n int) {
	for _, image := range []string{m.Image, m.Modules} {
		if c[image] += n; c[image] == 0 || image == "" {
			delete(c, image)
		}
	}
}

// ImagesInUse cannot miss an image that is passing from a snapshot to a slot, or back.
func (s *Store) ImagesInUse() ImageUse {
	s.mu.Lock()
	defer s.mu.Unlock()
	return ImageUse{slices.Collect(maps.Keys(s.imageUses)), s.damaged > 0}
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

// DescribeSlot returns what is attached to a slot, which is zero if nothing is.
func (s *Store) DescribeSlot(name string) Platform {
	s.mu.Lock()
	defer s.mu.Unlock()
	if sl := s.slots[name]; sl != nil {
		return sl.platform
	}
	return Platform{}
}

// SlotLayers returns the layers that each VM reads.
func (s *Store) SlotLayers() map[string][]string {
	found := map[string][]string{}
	for _, sl := range s.allSlots() {
		sl.mu.RLock()
		if sl.view != nil {
			found[sl.name] = layerIDs(slices.Concat(sl.view.memory.layers, sl.memory.layers, sl.disk.layers))
		}
		sl.mu.RUnlock()
	}
	return found
}

func (s *Store) allSlots() []*slot {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.slots))
}

// Stats are counts since the store started, and its present contents.
type Stats struct {
	// FUSEReads counts the reads that the kernel's cache could not serve, by kind of file.
	FUSEReads map[string]int64 `json:"fuseReads"`
	Captures  int64            `json:"captures"`
	Snapshots int              `json:"snapshots"`
	Layers    int              `json:"layers"`
	Slots     int              `json:"slots"`
	// Busy is the time that VMs have waited for reads and writes.
	Busy time.Duration `json:"busyNanoseconds"`
	// ReserveBytes is the free space that only pauses may use.
	ReserveBytes int64 `json:"reserveBytes"`
}

// Stats returns the store's counters.
func (s *Store) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.layers.mu.Lock()
	defer s.layers.mu.Unlock()
	return Stats{
		FUSEReads: map[string]int64{
			"memory": s.reads.memory.Load(), "disk": s.reads.disk.Load(),
			"state": s.reads.state.Load(), "image": s.images.reads.Load(),
		},
		Captures: s.captures.Load(), Snapshots: len(s.snapshots), Layers: len(s.layers.byID), Slots: len(s.slots),
		Busy: time.Duration(s.vms.busy.Load() + s.images.mount.busy.Load()), ReserveBytes: s.space.reserve.Load(),
	}
}
