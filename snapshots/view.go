package snapshots

import (
	"container/list"
	"maps"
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
	workingSet   workingSet
	file         *memoryFile
	baseID       string
	// patchComputed is guarded by the snapshot's lock.
	patchComputed bool
	patch         atomic.Pointer[patch]
	// pause is the view's snapshot if that is a pause, which only one sandbox is expected to use.
	pause *snapshot
	users atomic.Int32 // slots, the views that have it as their base, and the snapshot while it keeps the view
	// idleEntry is its place in viewCache.idle, and is guarded by viewCache.mu.
	idleEntry *list.Element

	// reading keeps the layers open for a read that outlasts the last VM.
	reading sync.RWMutex

	mu       sync.Mutex
	missed   []uint32              // the chunks that were read on demand, in order
	consoles map[*console]struct{} // of the VMs that map the view
}

func (v *view) stateSize() int64 { return int64(len(v.state)) }

func (v *view) readState(p []byte, off int64) error {
	copy(p, v.state[off:])
	return nil
}

func (v *view) size() int64 { return int64(v.platform.MemoryMiB) << 20 }

// idle reports whether the view's only user is the snapshot that keeps it.
func (v *view) idle() bool { return v.users.Load() == 1 }

// read serves a page fault that the cache could not.
func (v *view) read(p []byte, off int64) error {
	v.mu.Lock()
	for c := uint32(off / chunkSize); int64(c)*chunkSize < off+int64(len(p)) && len(v.missed) < maxCore; c++ {
		if !slices.Contains(v.missed, c) {
			v.missed = append(v.missed, c)
		}
	}
	v.mu.Unlock()
	v.reading.RLock()
	defer v.reading.RUnlock()
	if v.users.Load() == 0 {
		return syscall.ESTALE
	}
	return readAt(v.memory.readBlocks, p, off)
}

func (v *view) misses() []uint32 {
	v.mu.Lock()
	defer v.mu.Unlock()
	return slices.Clone(v.missed)
}

func newView(m manifest, memory, disk *stack) *view {
	v := &view{
		platform: m.Platform, state: m.State, workingSet: m.WorkingSet, baseID: m.Base, memory: memory, disk: disk,
		consoles: map[*console]struct{}{},
	}
	v.users.Store(1)
	return v
}

// logReadFailure writes to the console of each VM that maps the view, since FUSE does not say which of them the failed read will kill.
func (v *view) logReadFailure(err error) {
	v.mu.Lock()
	consoles := slices.Collect(maps.Keys(v.consoles))
	v.mu.Unlock()
	for _, c := range consoles {
		_ = c.logFailure("a read of memory", err)
	}
}

func (v *view) addConsole(c *console) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.consoles[c] = struct{}{}
}

func (v *view) removeConsole(c *console) {
	v.mu.Lock()
	defer v.mu.Unlock()
	delete(v.consoles, c)
}

// mapped returns the view whose inode a VMM is given for this one, and the chunks of it to warm.
func (v *view) mapped(patched bool) (*view, []uint32) {
	if p := v.patch.Load(); patched && p != nil {
		return p.base, p.chunks
	}
	return v, v.workingSet.chunks()
}
