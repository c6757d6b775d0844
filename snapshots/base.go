package snapshots

import (
	"slices"
	"sort"
	"syscall"
)

// A paused sandbox differs from the snapshot that it first started from, its base, in a few MiB. Its VMM can then map the
// base's inode, whose cached pages all relatives share, and have the difference written over that as a patch.
// Past these limits an inode of its own is quicker, and the kernel can reclaim that.
const (
	maxPatchBlocks = 4096
	maxPatchChunks = 1024
)

// patch is the difference between a view's memory and that of its base.
type patch struct {
	base *view
	// parts are sorted. Pos is a part's place in the patch's file, which has them one after another.
	parts []extent
	// chunks is what to warm in the base: the view's working set, and the patched pages, which the kernel reads before it copies them.
	chunks []uint32
}

// partsAbove returns the blocks that a stack takes from all but its lowest layers, and the chunks that those are in.
// small is false if they are too many for a patch.
func partsAbove(s *stack, lowest int) (parts []extent, chunks []uint32, small bool) {
	above := s.layers[lowest:]
	var blocks uint32
	for _, r := range s.runs {
		if !slices.Contains(above, r.layer) {
			continue
		}
		if n := len(parts) - 1; n >= 0 && parts[n].end() == r.Start {
			parts[n].Count += r.Count
		} else {
			parts = append(parts, extent{Start: r.Start, Count: r.Count, Pos: blocks})
		}
		blocks += r.Count
		if blocks > maxPatchBlocks {
			return nil, nil, false
		}
		for c := r.Start / chunkBlocks; c*chunkBlocks < r.end(); c++ {
			chunks = append(chunks, c)
		}
	}
	chunks = slices.Compact(chunks)
	return parts, chunks, len(chunks) <= maxPatchChunks
}

// findPatch returns a view's patch, or nil if it cannot have one. The first call computes it. The caller holds the lock of v's snapshot.
func (c *viewCache) findPatch(v *view) *patch {
	top := slices.IndexFunc(v.memory.layers, func(l *layer) bool { return l.id == v.baseID })
	if v.patchComputed || top < 0 {
		return v.patch.Load()
	}
	v.patchComputed = true
	parts, chunks, small := partsAbove(v.memory, top+1)
	if !small {
		return nil
	}
	base := c.holdBase(v.baseID)
	if base == nil {
		m := manifest{Platform: v.platform, WorkingSet: workingSet{Core: v.workingSet.Core}}
		base = newView(m, c.layers.empty().withLoaded(v.memory.layers[:top+1]...), c.layers.empty())
		c.publish(base, false)
	}
	p := &patch{base, parts, union(chunks, v.workingSet.chunks())}
	v.patch.Store(p)
	return p
}

// holdBase adds a user to the open view whose top memory layer is top, and returns it. It returns nil if there is none.
func (c *viewCache) holdBase(top string) *view {
	c.mu.Lock()
	defer c.mu.Unlock()
	v := c.bases[top]
	if v != nil {
		v.users.Add(1)
		c.updateIdleLocked(v)
	}
	return v
}

func (p *patch) size() int64 {
	if len(p.parts) == 0 {
		return 0
	}
	last := p.parts[len(p.parts)-1]
	return int64(last.Pos+last.Count) * BlockSize
}

// readPatch reads blocks of the patch's file.
func (v *view) readPatch(p []byte, pos uint32) error {
	v.reading.RLock()
	defer v.reading.RUnlock()
	if v.users.Load() == 0 {
		return syscall.ESTALE
	}
	parts := v.patch.Load().parts
	for _, part := range parts[sort.Search(len(parts), func(i int) bool { return parts[i].Pos+parts[i].Count > pos }):] {
		n := min(len(p), int(part.Pos+part.Count-pos)*BlockSize)
		if err := v.memory.readBlocks(p[:n], part.Start+pos-part.Pos); err != nil || n == len(p) {
			return err
		}
		p, pos = p[n:], pos+uint32(n/BlockSize)
	}
	return nil
}
