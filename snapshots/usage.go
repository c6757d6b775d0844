package snapshots

import (
	"os"

	"agentenv/internal/bucket"
)

// Share is the disk space of one snapshot in a list, without what it has in common with those before it.
type Share struct {
	Bytes int64 `json:"bytes"`
	// Alone is the part of Bytes that no VM, and no snapshot outside the list, uses. Deleting the list would free it.
	Alone int64 `json:"alone"`
	// Unsealed is the part of Bytes that a VM has written to its disk since its last capture.
	Unsealed int64 `json:"unsealed,omitempty"`
	// Image is the one below it, which is not counted.
	Image string `json:"image,omitempty"`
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
			remote, _ := bucket.ReadStub(f)
			size = remote.Size
		}
	}
	return int64(roundUp(int(size)))
}

// Shares measures each snapshot or slot in a list. One that does not exist takes nothing.
func (s *Store) Shares(list []string) []Share {
	type listed struct {
		layers   []*layer
		unsealed int64
		image    string
	}
	found := map[string]listed{}
	ownersOutside := map[*layer]int{}
	for _, id := range list {
		if _, twice := found[id]; twice {
			continue
		}
		o, unsealed := findOwner(s.catalog, s.slots, id)
		layers, owners := s.layers.owned(o)
		for i, l := range layers {
			if _, seen := ownersOutside[l]; !seen {
				ownersOutside[l] = owners[i]
			}
			ownersOutside[l]--
		}
		found[id] = listed{layers, unsealed, s.imageOf(o)}
	}
	shares := make([]Share, len(list))
	counted := map[*layer]bool{}
	for i, id := range list {
		share := &shares[i]
		share.Bytes, share.Unsealed, share.Image = found[id].unsealed, found[id].unsealed, found[id].image
		for _, l := range found[id].layers {
			if counted[l] {
				continue
			}
			counted[l] = true
			size := sizeOnDisk(l.path)
			share.Bytes += size
			if ownersOutside[l] <= 0 {
				share.Alone += size
			}
		}
		manifest := sizeOnDisk(s.catalog.manifestPath(id))
		share.Bytes += manifest
		if share.Alone > 0 {
			share.Alone += manifest
		}
	}
	return shares
}

func (s *Store) imageOf(o *owner) string {
	switch {
	case o.snap != nil:
		return o.snap.platform.Image
	case o.slot != nil:
		return s.slots.platform(o.slot.name).Image
	}
	return ""
}

// findOwner returns the snapshot or slot named id, or else an owner of nothing. For a slot it also returns its unsealedBytes.
func findOwner(snapshots *catalog, slots *slotTable, id string) (o *owner, unsealed int64) {
	if snap := snapshots.find(id); snap != nil {
		return &snap.owner, 0
	}
	if sl, err := slots.find(id); err == nil {
		return &sl.owner, sl.unsealedBytes()
	}
	return new(owner), 0
}
