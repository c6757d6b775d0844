package snapshots

import (
	"os"
	"slices"

	"agentenv/bucket"
)

// Share is the disk space of one snapshot in a list, without what it has in common with those before it.
type Share struct {
	Bytes int64 `json:"bytes"`
	// Alone is the part of it that no VM, and no snapshot outside the list, uses.
	Alone int64 `json:"alone"`
}

func sizeOnDisk(path string) int64 {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	size := info.Size()
	if size == bucket.StubSize { // what is in the bucket counts towards a team's quota all the same
		if f, err := os.Open(path); err == nil {
			defer f.Close()
			far, _ := bucket.ReadStub(f)
			size = far.Size
		}
	}
	return (size + BlockSize - 1) / BlockSize * BlockSize
}

// Shares measures a list of snapshots, and of slots for their disks. One that does not exist takes nothing.
func (s *Store) Shares(list []string) []Share {
	listed := map[string][]*layer{}
	for _, id := range list {
		listed[id] = nil
	}
	used, tops := map[*layer]bool{}, map[string]int64{}
	use := func(layers []*layer) {
		for _, l := range layers {
			used[l] = true
		}
	}
	snapshots, slots := s.contents()
	for _, snap := range snapshots {
		snap.mu.Lock()
		if _, ok := listed[snap.id]; ok {
			listed[snap.id] = slices.Concat(snap.memory, snap.disk)
		} else {
			use(slices.Concat(snap.memory, snap.disk))
		}
		snap.mu.Unlock()
	}
	for _, sl := range slots {
		sl.mu.RLock()
		if _, ok := listed[sl.name]; ok && sl.view != nil {
			listed[sl.name], tops[sl.name] = slices.Concat(sl.memory.layers, sl.disk.layers), sl.top.storedBytes()
		} else if sl.view != nil {
			use(slices.Concat(sl.memory.layers, sl.disk.layers))
		}
		sl.mu.RUnlock()
	}
	shares, counted := make([]Share, len(list)), map[*layer]bool{}
	for i, id := range list {
		share := &shares[i]
		share.Bytes = tops[id]
		for _, l := range listed[id] {
			if !counted[l] {
				size := sizeOnDisk(l.path)
				if counted[l], share.Bytes = true, share.Bytes+size; !used[l] {
					share.Alone += size
				}
			}
		}
		manifest := sizeOnDisk(s.manifestPath(id))
		if share.Bytes += manifest; share.Alone > 0 {
			share.Alone += manifest
		}
	}
	return shares
}
