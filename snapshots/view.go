package snapshots

import (
	"container/list"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
)

// view is a snapshot opened for restoring. Its memory is one inode, so all VMs that start from it share pages.
type view struct {
	platform     Platform
	memory, disk *stack
	state        []byte
	hot          workingSet
	file         *memoryFile
	baseID       string
	// patchSought is guarded by the snapshot's lock.
	patchSought bool
	patch       atomic.Pointer[patch]
	// owner is set for the view of a pause, which only one sandbox is expected to use.
	owner *snapshot
	users atomic.Int32 // slots, the views that have it as their base, and the snapshot while it keeps the view
	// idleAt is its place in Store.idle, and is guarded by Store.mu.
	idleAt *list.Element

	// reading keeps the layers open for a read that outlasts the last VM.
	reading sync.RWMutex

	missMu sync.Mutex
	missed []uint32
}

func (v *view) size() int64 { return int64(v.platform.MemoryMiB) << 20 }

// idle reports whether only its snapshot has the view.
func (v *view) idle() bool { return v.users.Load() == 1 }

// read serves a page fault that the cache could not.
func (v *view) read(p []byte, off int64) error {
	v.missMu.Lock()
	for c := uint32(off / chunkSize); int64(c)*chunkSize < off+int64(len(p)) && len(v.missed) < maxCore; c++ {
		if !slices.Contains(v.missed, c) {
			v.missed = append(v.missed, c)
		}
	}
	v.missMu.Unlock()
	v.reading.RLock()
	defer v.reading.RUnlock()
	if v.users.Load() == 0 {
		return syscall.ESTALE
	}
	return readAt(v.memory.readBlocks, p, off)
}

func (v *view) misses() []uint32 {
	v.missMu.Lock()
	defer v.missMu.Unlock()
	return slices.Clone(v.missed)
}

// openView opens the layers of a snapshot, or none for a VM that will boot. It has no file yet.
func (s *Store) openView(m manifest, memory, disk []*layer) (*view, error) {
	if err := atLayerOpen.Reach(); err != nil {
		return nil, err
	}
	memoryStack, err := s.layers.openStack(memory)
	if err != nil {
		return nil, fmt.Errorf("open memory: %w", err)
	}
	diskStack, err := s.layers.openStack(disk)
	if err != nil {
		memoryStack.close()
		return nil, fmt.Errorf("open disk: %w", err)
	}
	return newView(m, memoryStack, diskStack), nil
}

func newView(m manifest, memory, disk *stack) *view {
	v := &view{platform: m.Platform, state: m.State, hot: m.Hot, baseID: m.Base, memory: memory, disk: disk}
	v.users.Store(1)
	return v
}

// openViewOf is openView for a snapshot whose lock is held.
func (s *Store) openViewOf(snap *snapshot) (*view, error) {
	m, err := s.manifestLocked(snap)
	if err != nil {
		return nil, err
	}
	v, err := s.openView(m, snap.memory, snap.disk)
	if err == nil && snap.settled != nil {
		v.owner = snap
	}
	return v, err
}

// explainTo tells the VMs that map a view why a read of it has failed, which will be the end of one of them.
func (s *Store) explainTo(v *view, err error) error {
	if err == nil {
		return nil
	}
	for _, sl := range s.allSlots() {
		if sl.maps.Load() == v {
			_ = sl.console.explain("a read of memory", err)
		}
	}
	return err
}

// holdView adds a user to a view that has one.
func (s *Store) holdView(v *view) {
	s.mu.Lock()
	defer s.mu.Unlock()
	v.users.Add(1)
	s.noteUseLocked(v)
}

func (s *Store) releaseView(v *view) {
	s.mu.Lock()
	last := v.users.Add(-1) == 0
	if top := v.memory.top(); last && s.bases[top] == v {
		delete(s.bases, top)
	}
	s.noteUseLocked(v)
	s.mu.Unlock()
	if !last {
		return
	}
	if f := v.file; f != nil && f.view.Load() == v { // else it has been passed on
		s.vms.unlink(s.views, f.name)
	}
	v.reading.Lock()
	v.memory.close()
	v.disk.close()
	v.reading.Unlock()
	if p := v.patch.Load(); p != nil {
		s.releaseView(p.base)
	}
}

// mapped returns the view whose inode a VMM is given for this one, and the chunks of it to warm.
func (v *view) mapped(patched bool) (*view, []uint32) {
	if p := v.patch.Load(); patched && p != nil {
		return p.base, p.chunks
	}
	return v, v.hot.chunks()
}
