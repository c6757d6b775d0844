package snapshots

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"agentenv/internal/ids"
	"agentenv/internal/localrpc"
)

// maxState bounds a VMM's device state, which is some tens of KiB.
const maxState = 16 << 20

const gatherSize = 256 << 10

// capture gathers what a paused VMM writes to memory.out and state.out.
type capture struct {
	memory   *draft
	written  map[uint32]int // dirty pages by chunk
	state    []byte
	admitted int   // bytes that may be written before room is asked for again
	err      error // the first failed write, in case the VMM carries on regardless
}

// Begin starts a capture.
type Begin struct {
	Slot string `json:"slot"`
	// Pausing lets it use the reserve. So may the guest's writes from now on, which a pause has to wait for.
	Pausing bool `json:"pausing,omitempty"`
	// DiskOnly leaves the memory's output files alone.
	DiskOnly bool `json:"diskOnly,omitempty"`
}

// BeginCapture readies a slot's output files. It reports whether the VMM must write all of
// memory, because an earlier diff may have been lost.
func (s *Store) BeginCapture(b Begin) (full bool, err error) {
	sl, err := s.lockAttached(b.Slot)
	if err != nil {
		return false, err
	}
	defer sl.mu.Unlock()
	sl.abortCaptureLocked()
	// Before the guest is stopped and its dirty bits are taken, if there is plainly no room.
	if err := s.space.admit(0, b.Pausing); err != nil {
		return false, err
	}
	if sl.pausing = b.Pausing; b.DiskOnly {
		return false, nil
	}
	sl.capture = &capture{memory: newDraft(sl.memory), written: map[uint32]int{}}
	sl.capture.memory.gathered = make([]byte, 0, gatherSize)
	full, sl.doubt = sl.doubt, true
	return full, nil
}

// AbortCapture drops a capture in progress, and returns the error of any write to it that failed.
func (s *Store) AbortCapture(name string) error {
	sl, err := s.lockAttached(name)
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
	if sl.pausing = false; sl.capture != nil {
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

// CommitCapture turns what the paused VM wrote, and the top of its disk, into a snapshot.
// The snapshot can be restored at once, and survives a crash after Sync.
func (s *Store) CommitCapture(c Commit) (Captured, error) {
	if !ids.Valid(c.Snapshot) {
		return Captured{}, localrpc.Invalid("malformed snapshot ID %q", c.Snapshot)
	}
	sl, err := s.lockAttached(c.Slot)
	if err != nil {
		return Captured{}, err
	}
	defer sl.mu.Unlock()
	defer sl.abortCaptureLocked()
	switch {
	case c.DiskOnly:
	case sl.capture == nil:
		return Captured{}, localrpc.Invalid("slot %s has no capture in progress", c.Slot)
	case sl.capture.err != nil:
		return Captured{}, sl.capture.err
	case len(sl.capture.state) == 0:
		return Captured{}, errors.New("the VMM wrote no device state")
	default:
		if err := sl.capture.memory.flush(); err != nil {
			return Captured{}, fmt.Errorf("store the capture: %w", err)
		}
	}
	s.mu.Lock()
	taken := s.snapshots[c.Snapshot] != nil
	s.mu.Unlock()
	if taken {
		return Captured{}, localrpc.Invalid("snapshot %s exists", c.Snapshot)
	}

	added, snap := Captured{DiskBytes: sl.top.storedBytes()}, &snapshot{id: c.Snapshot, platform: sl.platform, unsynced: new(manifest)}
	disk := sl.top.seal()
	sl.disk.close()
	sl.disk, sl.top, snap.disk = disk, newDraft(disk), disk.layers
	if snap.platform.DiskOnly = c.DiskOnly; !c.DiskOnly {
		added.MemoryBytes = sl.capture.memory.storedBytes()
		sl.sealMemoryLocked()
		snap.memory, snap.unsynced.State, snap.unsynced.Hot = sl.memory.layers, sl.capture.state, sl.hot
	}
	snap.unsynced.Platform = snap.platform
	if sl.paused != nil { // that pause failed, and the VM went on
		close(sl.paused.settled)
	}
	if sl.paused = nil; sl.pausing && !c.DiskOnly {
		sl.paused, snap.settled, snap.unsynced.Base = snap, make(chan struct{}), sl.baseID
	}
	s.layers.hold(slices.Concat(snap.memory, snap.disk)...)
	sl.assignLocked()
	s.add(snap)
	s.captures.Add(1)
	if tooDeep(snap.memory) || tooDeep(snap.disk) {
		s.compactor.wake()
	}
	return added, nil
}

func (sl *slot) sealMemoryLocked() {
	memory := sl.capture.memory.seal()
	sl.memory.close()
	sl.memory, sl.doubt = memory, false
	// What a boot touched says nothing of what a restore needs.
	if sl.view.state != nil {
		sl.hot = sl.hot.next(sl.maps.Load().misses(), sl.capture.written)
	}
}

// capturing runs fn on the capture in progress and remembers its failure.
func (sl *slot) capturing(fn func(*capture) error) error {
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
	return sl.capturing(func(c *capture) error {
		if off > sl.view.size()-int64(len(p)) {
			return syscall.EFBIG
		}
		if err := atLayerWrite.Reach(); err != nil {
			return err
		}
		// Most writes are of a page or two, and asking for each would cost as much as storing it.
		if c.admitted -= len(p); c.admitted < 0 {
			c.admitted = maxTransfer
			if err := sl.space.admit(c.admitted+len(p), sl.pausing); err != nil {
				return err
			}
		}
		for at := off; at < off+int64(len(p)); at += BlockSize {
			c.written[uint32(at/chunkSize)]++
		}
		return c.memory.writeAt(p, off)
	})
}

// truncateMemory accepts Firecracker's setting of the size that the file already has.
func (sl *slot) truncateMemory(size int64) error {
	return sl.capturing(func(*capture) error {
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
	return sl.capturing(func(c *capture) error { return c.resizeState(size) })
}

func (sl *slot) writeState(p []byte, off int64) error {
	return sl.capturing(func(c *capture) error {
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
