package snapshots

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
)

// view is a snapshot opened for restoring. Its memory is one inode, so all VMs that start from it share pages.
type view struct {
	machine      Machine
	memory, disk *stack
	state        []byte
	hot          workingSet
	file         *memoryFile
	// owner is set for the view of a pause, which only one sandbox is expected to use.
	owner   *snapshot
	users   atomic.Int32 // slots, and the snapshot while it keeps the view
	lastUse atomic.Int64 // by Store.uses

	// reading keeps the layers open for a read that outlasts the last VM.
	reading sync.RWMutex

	missMu sync.Mutex
	missed []uint32
}

func (v *view) size() int64 { return int64(v.machine.MemoryMiB) << 20 }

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
	v := &view{machine: m.Machine, state: m.State, hot: m.Hot}
	err := atLayerOpen.Reach()
	if err != nil {
		return nil, err
	}
	if v.memory, err = s.layers.openStack(memory); err != nil {
		return nil, fmt.Errorf("open memory: %w", err)
	}
	if v.disk, err = s.layers.openStack(disk); err != nil {
		v.memory.close()
		return nil, fmt.Errorf("open disk: %w", err)
	}
	v.users.Store(1)
	v.lastUse.Store(s.uses.Add(1))
	return v, nil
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
	_, slots := s.contents()
	for _, sl := range slots {
		if sl.maps.Load() == v {
			_ = sl.console.explain("a read of memory", err)
		}
	}
	return err
}

func (s *Store) releaseView(v *view) {
	v.lastUse.Store(s.uses.Add(1))
	if v.users.Add(-1) == 0 {
		v.reading.Lock()
		defer v.reading.Unlock()
		v.memory.close()
		v.disk.close()
	}
}
