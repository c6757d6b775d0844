package snapshots

import (
	"os"

	"agentenv/internal/bucket"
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
	type listed struct {
		layers []*layer
		top    int64
	}
	found, outside := map[string]listed{}, map[*layer]int{}
	for _, id := range list {
		if _, twice := found[id]; twice {
			continue
		}
		o, top := s.ownerNamed(id)
		layers, owners := s.layers.owned(o)
		for i, l := range layers {
			if _, seen := outside[l]; !seen {
				outside[l] = owners[i]
			}
			outside[l]--
		}
		found[id] = listed{layers, top}
	}
	shares, counted := make([]Share, len(list)), map[*layer]bool{}
	for i, id := range list {
		share := &shares[i]
		share.Bytes = found[id].top
		for _, l := range found[id].layers {
			if !counted[l] {
				size := sizeOnDisk(l.path)
				if counted[l], share.Bytes = true, share.Bytes+size; outside[l] <= 0 {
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

// ownerNamed returns a snapshot, or a slot with the size of its disk's top, or else an owner of nothing.
func (s *Store) ownerNamed(id string) (o *owner, top int64) {
	s.mu.Lock()
	snap, sl := s.snapshots[id], s.slots[id]
	s.mu.Unlock()
	if snap != nil {
		return &snap.owner, 0
	} else if sl == nil {
		return new(owner), 0
	}
	sl.mu.RLock()
	defer sl.mu.RUnlock()
	if sl.view != nil {
		top = sl.top.storedBytes()
	}
	return &sl.owner, top
}
