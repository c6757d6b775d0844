package snapshots

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"syscall"

	"agentenv/internal/byterange"
	"agentenv/internal/ids"
	"agentenv/internal/localrpc"
)

// maxState bounds a VMM's device state, which is some tens of KiB.
const maxState = 16 << 20

// captureBuffer is how much of a memory capture is collected for one write to its layer.
const captureBuffer = 256 << 10

// capturer turns what a paused VMM writes to its slot into a snapshot.
type capturer struct {
	compactor *compactor
	slots     *slotTable
	catalog   *catalog
	layers    *layerSet
	space     *space
	committed atomic.Int64
}

// capture gathers what a paused VMM writes to memory.out and state.out.
type capture struct {
	memory   *draft
	written  map[uint32]int // dirty pages by chunk
	free     byterange.Set  // pages that are left out
	state    []byte
	admitted int   // bytes that may be written before room is asked for again
	err      error // the first failed write, in case the VMM carries on regardless
}

// Begin starts a capture.
type Begin struct {
	Slot string `json:"slot"`
	// Pausing lets the capture use the reserve. The guest's disk writes may then use it too, since a pause has to wait for them.
	Pausing bool `json:"pausing,omitempty"`
	// DiskOnly leaves the memory's output files alone.
	DiskOnly bool `json:"diskOnly,omitempty"`
}

func (c *capturer) begin(b Begin) (full bool, err error) {
	sl, err := c.slots.lockAttached(b.Slot)
	if err != nil {
		return false, err
	}
	defer sl.mu.Unlock()
	sl.abortCaptureLocked()
	// If the disk is full already, fail now, before the guest is stopped and its dirty bits are cleared.
	if err := c.space.admit(0, b.Pausing); err != nil {
		return false, err
	}
	sl.capturing, sl.pausing = true, b.Pausing
	if b.DiskOnly {
		return false, nil
	}
	sl.capture = &capture{memory: newDraft(sl.memory), written: map[uint32]int{}}
	sl.capture.memory.buffered = make([]byte, 0, captureBuffer)
	full = sl.needsFullCapture
	sl.needsFullCapture = true
	return full, nil
}

func (c *capturer) abort(name string) error {
	sl, err := c.slots.lockAttached(name)
	if err != nil {
		return err
	}
	defer sl.mu.Unlock()
	if sl.capture != nil {
		err = sl.capture.err
	}
	sl.abortCaptureLocked()
	return err
}

func (sl *slot) abortCaptureLocked() {
	sl.capturing, sl.pausing, sl.diskWrites = false, false, nil
	if sl.capture != nil {
		sl.capture.memory.discard()
		sl.capture = nil
	}
}

// Commit names a finished capture.
type Commit struct {
	Slot     string `json:"slot"`
	Snapshot string `json:"snapshot"`
	// DiskOnly takes the disk as it is at this instant. It needs no pause of the VM.
	DiskOnly bool `json:"diskOnly,omitempty"`
}

// Captured is the space that a capture added.
type Captured struct {
	MemoryBytes int64 `json:"memoryBytes"`
	DiskBytes   int64 `json:"diskBytes"`
}

func (c *capturer) commit(req Commit) (Captured, error) {
	if !ids.Valid(req.Snapshot) {
		return Captured{}, localrpc.Invalid("malformed snapshot ID %q", req.Snapshot)
	}
	sl, err := c.slots.lockAttached(req.Slot)
	if err != nil {
		return Captured{}, err
	}
	defer sl.mu.Unlock()
	defer sl.abortCaptureLocked()
	if !req.DiskOnly {
		if err := sl.flushCaptureLocked(); err != nil {
			return Captured{}, err
		}
	}
	if c.catalog.find(req.Snapshot) != nil {
		return Captured{}, localrpc.Invalid("snapshot %s exists", req.Snapshot)
	}
	snap, added := sl.sealLocked(req)
	c.layers.hold(slices.Concat(snap.memory, snap.disk)...)
	sl.assignLocked()
	c.catalog.add(snap)
	c.committed.Add(1)
	c.compactor.wake()
	return added, nil
}

// flushCaptureLocked checks that the VMM has written a whole capture, and writes out what is still buffered.
func (sl *slot) flushCaptureLocked() error {
	switch {
	case sl.capture == nil:
		return localrpc.Invalid("slot %s has no capture in progress", sl.name)
	case sl.capture.err != nil:
		return sl.capture.err
	case len(sl.capture.state) == 0:
		return errors.New("the VMM wrote no device state")
	}
	if err := sl.capture.memory.flush(); err != nil {
		return fmt.Errorf("store the capture: %w", err)
	}
	return nil
}

// sealLocked turns the slot's drafts into layers, and returns the snapshot that they make. It does no I/O, so it cannot fail.
func (sl *slot) sealLocked(req Commit) (*snapshot, Captured) {
	platform := sl.platform
	platform.DiskOnly = req.DiskOnly
	snap := &snapshot{id: req.Snapshot, platform: platform, unsynced: &manifest{Platform: platform}}
	added := Captured{DiskBytes: sl.top.storedBytes()}
	sl.sealDiskLocked()
	snap.disk = sl.disk.layers
	if sl.lastPause != nil { // the VM is still running, so that pause failed
		close(sl.lastPause.pauseDone)
		sl.lastPause = nil
	}
	if req.DiskOnly {
		return snap, added
	}
	added.MemoryBytes = sl.capture.memory.storedBytes()
	sl.sealMemoryLocked()
	snap.memory = sl.memory.layers
	snap.unsynced.State = sl.capture.state
	snap.unsynced.WorkingSet = sl.workingSet
	if sl.pausing {
		snap.pauseDone = make(chan struct{})
		snap.unsynced.Base = sl.baseID
		sl.lastPause = snap
	}
	return snap, added
}

func (sl *slot) sealDiskLocked() {
	disk := sl.top.seal()
	sl.disk.close()
	sl.disk = disk
	sl.top = newDraft(disk)
}

func (sl *slot) sealMemoryLocked() {
	memory := sl.capture.memory.seal()
	sl.memory.close()
	sl.memory = memory
	sl.needsFullCapture = false
	// Skip a VM that booted: the pages that a boot touches are not those that a restore needs.
	if sl.view.state != nil {
		sl.workingSet = sl.workingSet.next(sl.mapped.misses(), sl.capture.written)
	}
}

// withCapture runs fn on the capture in progress, and keeps its first error for the commit.
func (sl *slot) withCapture(fn func(*capture) error) error {
	sl.mu.Lock()
	defer sl.mu.Unlock()
	c := sl.capture
	if c == nil {
		return syscall.EPERM
	}
	err := fn(c)
	if err != nil && c.err == nil {
		c.err = fmt.Errorf("store the capture: %w", err)
	}
	return err
}

func (sl *slot) writeMemory(p []byte, off int64) error {
	return sl.withCapture(func(c *capture) error {
		if off > sl.view.size()-int64(len(p)) {
			return syscall.EFBIG
		}
		if err := atLayerWrite.Reach(); err != nil {
			return err
		}
		// Check for room once for each maxTransfer bytes. Most writes are of a page or two, and a check costs as much as storing those.
		c.admitted -= len(p)
		if c.admitted < 0 {
			c.admitted = maxTransfer
			if err := sl.space.admit(c.admitted+len(p), sl.pausing); err != nil {
				return err
			}
		}
		for at := off; at < off+int64(len(p)); at += BlockSize {
			c.written[uint32(at/chunkSize)]++
		}
		for _, r := range (byterange.Set{{Offset: off, Size: int64(len(p))}}).Subtract(c.free) {
			if err := c.memory.writeAt(p[r.Offset-off:][:r.Size], r.Offset); err != nil {
				return err
			}
		}
		return nil
	})
}

// truncateMemory accepts Firecracker's setting of the size that the file already has.
func (sl *slot) truncateMemory(size int64) error {
	return sl.withCapture(func(*capture) error {
		if size != sl.view.size() {
			return syscall.EPERM
		}
		return nil
	})
}

func (sl *slot) stateSize() int64 {
	sl.mu.RLock()
	defer sl.mu.RUnlock()
	if sl.capture == nil {
		return 0
	}
	return int64(len(sl.capture.state))
}

func (c *capture) resizeState(size int64) error {
	if size < 0 || size > maxState {
		return syscall.EFBIG
	}
	kept := min(int(size), len(c.state))
	c.state = append(c.state[:kept], make([]byte, int(size)-kept)...)
	return nil
}

func (sl *slot) truncateState(size int64) error {
	return sl.withCapture(func(c *capture) error { return c.resizeState(size) })
}

func (sl *slot) writeState(p []byte, off int64) error {
	return sl.withCapture(func(c *capture) error {
		if off > maxState {
			return syscall.EFBIG
		}
		if err := c.resizeState(max(off+int64(len(p)), int64(len(c.state)))); err != nil {
			return err
		}
		copy(c.state[off:], p)
		return nil
	})
}
