package snapshots

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/bucket"
	"agentenv/internal/ids"
)

const (
	// probes is how many pages of a working set are looked for, to learn whether the host has reclaimed it.
	probes = 4
	// maxInherited is the most blocks that are worth replacing in an inode. Beyond it, warming a new one is quicker.
	maxInherited = 8192
)

// memoryFile is the inode that shows a view's memory. Its cached pages are what makes a restore quick,
// so it is linked in the folder of views between VMs, and passes from one pause of a sandbox to the next.
type memoryFile struct {
	name string
	node *node
	view atomic.Pointer[view]
	// pushing is held while pages are pushed.
	pushing sync.Mutex
	// pushed has the chunks that were warmed, in order.
	pushed []uint32
}

func (s *Store) newMemoryFile(v *view, writeOpens bool) *memoryFile {
	f := &memoryFile{name: ids.New()}
	f.view.Store(v)
	f.node = s.vms.newFile(&file{size: v.size, cached: true, writeOpens: writeOpens, reads: &s.reads.memory, read: ignoreCancel(func(p []byte, off int64) error {
		for {
			v := f.view.Load()
			if err := v.read(p, off); err == nil || f.view.Load() == v {
				return s.explainTo(v, err)
			}
		}
	})})
	return f
}

// cached reports whether the kernel still seems to have what was pushed.
func (f *memoryFile) cached(m *mount) bool {
	var missing atomic.Bool
	var wg sync.WaitGroup
	for i := 0; i < probes && f.pushed != nil; i++ {
		wg.Go(func() {
			if !m.has(f.node, int64(f.pushed[(len(f.pushed)-1)*i/(probes-1)])*chunkSize) {
				missing.Store(true)
			}
		})
	}
	wg.Wait()
	return !missing.Load()
}

// warm pushes those of a view's chunks that the page cache lacks.
func (s *Store) warm(v *view, wanted []uint32) error {
	f, m := v.file, s.vms
	f.pushing.Lock()
	defer f.pushing.Unlock()
	if err := atWarm.Reach(); err != nil {
		return err
	}
	if !f.cached(m) {
		f.pushed = nil
	}
	var parts []extent
	for _, c := range wanted {
		if _, there := slices.BinarySearch(f.pushed, c); !there {
			parts = appendRange(parts, c*chunkBlocks, chunkBlocks)
		}
	}
	// The kernel takes nothing once it has dropped the inode. The guest then faults its pages in.
	if took, err := f.push(m, v, parts); !took {
		return err
	}
	if parts != nil {
		f.pushed = union(f.pushed, wanted)
	}
	return nil
}

func appendRange(parts []extent, start, count uint32) []extent {
	if n := len(parts) - 1; n >= 0 && parts[n].end() == start {
		parts[n].Count += count
		return parts
	}
	return append(parts, extent{Start: start, Count: count})
}

const (
	// pushStep is few enough blocks to stay in the CPU's cache from the read through the checksum to the copy.
	pushStep = 64
	// Local layers are pushed by one worker for each CPU, and those in the bucket by more, since they wait.
	maxPushers, farPushers = 8, 16
)

var transfers = sync.Pool{New: func() any { return new([pushStep * BlockSize]byte) }}

func (f *memoryFile) push(m *mount, v *view, parts []extent) (took bool, err error) {
	var steps []extent
	for _, part := range parts {
		for block := part.Start; block < part.end(); block += pushStep {
			steps = append(steps, extent{Start: block, Count: min(pushStep, part.end()-block)})
		}
	}
	workers := min(runtime.GOMAXPROCS(0), maxPushers)
	if slices.ContainsFunc(v.memory.layers, func(l *layer) bool { return l.far.Size > 0 }) {
		workers = farPushers
	}
	var g errgroup.Group
	var failed atomic.Bool
	for share := range slices.Chunk(steps, len(steps)/workers+1) {
		g.Go(func() error {
			buf := transfers.Get().(*[pushStep * BlockSize]byte)
			defer transfers.Put(buf)
			for _, step := range share {
				data := buf[:step.Count*BlockSize]
				if err := v.memory.readWith(data, step.Start, bucket.Try); err != nil || !m.push(f.node, int64(step.Start)*BlockSize, data) {
					failed.Store(true)
					return err
				}
			}
			return nil
		})
	}
	err = g.Wait()
	return !failed.Load(), err
}

// changedBlocks returns the ranges that two stacks do not take from the same place, and their total.
func changedBlocks(a, b *stack, end uint32) (parts []extent, total uint32) {
	// at returns where a block comes from, and up to which block the following ones come from next to that.
	at := func(runs *[]run, block uint32) (*layer, uint32, uint32) {
		for len(*runs) > 0 && (*runs)[0].end() <= block {
			*runs = (*runs)[1:]
		}
		switch {
		case len(*runs) == 0:
			return nil, 0, end
		case (*runs)[0].Start > block:
			return nil, 0, (*runs)[0].Start
		}
		r := (*runs)[0]
		return r.layer, r.from(block).Pos, r.end()
	}
	for block, left, right := uint32(0), a.runs, b.runs; block < end; {
		layerA, posA, endA := at(&left, block)
		layerB, posB, endB := at(&right, block)
		next := min(endA, endB)
		if layerA != layerB || posA != posB {
			parts, total = appendRange(parts, block, next-block), total+next-block
		}
		block = next
	}
	return parts, total
}

// passOn keeps for a pause the cached pages that its VM, which has ended, ran on. The caller holds snap.mu.
func (s *Store) passOn(snap *snapshot, from *view, patchable bool) {
	if snap.view != nil || snap.deleted || !patchable && from.owner == nil {
		return
	}
	v, err := s.openViewOf(snap)
	if err != nil {
		return // the resume reports it
	}
	if patchable && s.findPatch(v) != nil {
		s.publish(v, false)
	} else if !s.inherit(v, from) {
		s.releaseView(v)
		return
	}
	s.setViewLocked(snap, v)
}

// inherit gives a view the inode of the pause before it, brought up to date, if nothing else maps that.
func (s *Store) inherit(v, from *view) bool {
	old := from.owner
	if old == nil || !old.mu.TryLock() {
		return false
	}
	defer old.mu.Unlock()
	// Its two users are that snapshot and our caller, and another would need old.mu to join.
	if old.view != from || from.users.Load() != 2 {
		return false
	}
	parts, total := changedBlocks(from.memory, v.memory, uint32(v.size()/BlockSize))
	if total > maxInherited {
		return false
	}
	s.setViewLocked(old, nil)
	s.releaseView(from)
	// First, so that a page which a late read brings in is either new or overwritten.
	v.file = from.file
	v.file.view.Store(v)
	took, _ := v.file.push(s.vms, v, parts)
	return took
}
