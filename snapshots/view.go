package snapshots

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
)

// view is a snapshot opened for restoring. Its memory is one inode, so all VMs that start from it share pages.
type view struct {
	machine      Machine
	memory, disk *stack
	state        []byte
	hot          workingSet
	node         *node
	users        atomic.Int32 // slots, and the snapshot while it exists

	warmMu sync.Mutex // held while pages are pushed

	missMu sync.Mutex
	missed []uint32
}

func (v *view) size() int64 { return int64(v.machine.MemoryMiB) << 20 }

// read serves a page fault that the cache could not.
func (v *view) read(p []byte, off int64) error {
	v.missMu.Lock()
	for c := uint32(off / chunkSize); int64(c)*chunkSize < off+int64(len(p)) && len(v.missed) < maxCore; c++ {
		if !slices.Contains(v.missed, c) {
			v.missed = append(v.missed, c)
		}
	}
	v.missMu.Unlock()
	return readAt(v.memory.readBlocks, p, off)
}

func (v *view) misses() []uint32 {
	v.missMu.Lock()
	defer v.missMu.Unlock()
	return slices.Clone(v.missed)
}

// warm pushes the working set into the page cache, once for each life of the inode. Every VM waits
// for it before it starts, so no read holds a page lock that the push would wait for.
func (v *view) warm(m *mount) error {
	v.warmMu.Lock()
	defer v.warmMu.Unlock()
	if v.node.warm.Load() {
		return nil
	}
	if err := atWarm.Reach(); err != nil {
		return err
	}
	buf := make([]byte, maxTransfer)
	for chunks := v.hot.chunks(); len(chunks) > 0; {
		n := 1
		for n < len(chunks) && n*chunkSize < len(buf) && chunks[n] == chunks[0]+uint32(n) {
			n++
		}
		data := buf[:n*chunkSize]
		if err := v.memory.readBlocks(data, chunks[0]*chunkBlocks); err != nil {
			return err
		}
		if !m.push(v.node, int64(chunks[0])*chunkSize, data) {
			return nil // the kernel dropped the inode; the guest will fault its pages in
		}
		chunks = chunks[n:]
	}
	v.node.warm.Store(true)
	return nil
}

// openView opens the layers of a snapshot, or none for a VM that will boot.
func (s *Store) openView(m manifest, memory, disk []*layer, writeOpens bool) (*view, error) {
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
	v.node = s.vms.newFile(&file{
		read: ignoreCancel(func(p []byte, off int64) error { return s.explainTo(v, v.read(p, off)) }),
		size: v.size, cached: true, writeOpens: writeOpens, reads: &s.reads.memory,
	})
	v.users.Store(1)
	return v, nil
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
	if v.users.Add(-1) == 0 {
		v.memory.close()
		v.disk.close()
	}
}
