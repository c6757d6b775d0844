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

// patch is what a view has over its base.
type patch struct {
	base *view
	// parts are sorted. Pos is a part's place in the patch's file, which has them one after another.
	parts []extent
	// chunks is what the view needs cached of the base: its working set, and the pages that the kernel copies before they are overwritten.
	chunks []uint32
}

// partsAbove returns the blocks that a stack takes from above its lowest layers, and their chunks, unless they are too many.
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
		if blocks += r.Count; blocks > maxPatchBlocks {
			return nil, nil, false
		}
		for c := r.Start / chunkBlocks; c*chunkBlocks < r.end(); c++ {
			chunks = append(chunks, c)
		}
	}
	chunks = slices.Compact(chunks)
	return parts, chunks, len(chunks) <= maxPatchChunks
}

// findPatch gives a view its patch, if it can have one. The caller holds the lock of its snapshot.
func (s *Store) findPatch(v *view) *patch {
	top := slices.IndexFunc(v.memory.layers, func(l *layer) bool { return l.id == v.baseID })
	if v.patchSought || top < 0 {
		return v.patch.Load()
	}
	v.patchSought = true
	parts, chunks, small := partsAbove(v.memory, top+1)
	if !small {
		return nil
	}
	base := s.holdBase(v.baseID)
	if base == nil {
		// The layers are open already, so this cannot fail.
		base = newView(manifest{Platform: v.platform, Hot: workingSet{Core: v.hot.Core}}, s.layers.empty().plus(v.memory.layers[:top+1]...), s.layers.empty())
		s.publish(base, false)
	}
	v.patch.Store(&patch{base, parts, union(chunks, v.hot.chunks())})
	return v.patch.Load()
}

// holdBase returns the open view whose memory ends in a layer, or nil.
func (s *Store) holdBase(top string) *view {
	s.mu.Lock()
	defer s.mu.Unlock()
	v := s.bases[top]
	if v != nil {
		v.users.Add(1)
		s.noteUseLocked(v)
	}
	return v
}

// publish gives a view its inode, in the folder of views. Unless it is a pause, others can have it as their base from then on.
func (s *Store) publish(v *view, writeOpens bool) {
	v.file = s.newMemoryFile(v, writeOpens)
	s.vms.link(s.views, v.file.name, v.file.node)
	s.mu.Lock()
	defer s.mu.Unlock()
	if top := v.memory.top(); top != "" && v.baseID == "" && v.owner == nil {
		s.bases[top] = v
	}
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
