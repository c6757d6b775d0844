package snapshots

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"agentenv/internal/byterange"
)

// The store's two mounts, and the files that a slot's folder has in each.
const (
	vmsMount    = "vms"
	imagesMount = "images"
	viewsDir    = ".views"

	consoleFile   = "console"      // takes the VMM's output
	memoryInFile  = "memory"       // guest RAM to map privately
	patchFile     = "memory.patch" // what to write over that mapping
	diskFile      = "disk"         // the writable drive
	stateFile     = "state"        // device state to load
	memoryOutFile = "memory.out"   // takes dirty pages during a capture
	stateOutFile  = "state.out"    // takes device state during a capture

	rootImageFile    = "root"
	modulesImageFile = "modules"
)

// slot is one VM's folder, and what the VM has changed since its last capture.
type slot struct {
	name          string
	dir, imageDir *node
	console       *console
	space         *space
	turns         *turns
	team          atomic.Pointer[string]
	owner         owner
	// platform is written with both mu and slotTable.mu held, so either is enough to read it.
	platform Platform

	mu     sync.RWMutex
	closed bool
	view   *view // nil until attached, and after closing
	// mapped is the view that the memory file shows: view itself, or its base if the VM is patched.
	mapped *view
	// memory and disk are the stacks of the last capture, which the next one is relative to.
	memory, disk *stack
	top          *draft // what has been written to the disk since then
	workingSet   workingSet
	// baseID becomes manifest.Base in the VM's pauses.
	baseID    string
	patchable bool
	// capturing is set while a capture is in progress, and capture too if that includes memory.
	capturing bool
	capture   *capture
	// diskWrites has the writes since that capture began.
	diskWrites []byterange.Range
	// lastPause is the last capture, if that was for a pause.
	lastPause *snapshot
	// pausing lets the slot's writes use the reserve.
	pausing bool
	// fullSince is when writes to the disk began to fail for lack of room. It is zero while they succeed.
	fullSince time.Time
	// needsFullCapture is set from the start of a capture until its commit. Taking a diff clears the VMM's dirty bits,
	// so after a diff has been lost only a full capture is correct. It need not be on disk: no VM outlives the store.
	needsFullCapture bool
}

// assignLocked records the slot as an owner of its layers. It must be called after each change of the stacks.
func (sl *slot) assignLocked() { sl.memory.set.assign(&sl.owner, sl.memory.layers, sl.disk.layers) }

func (sl *slot) label(a Attachment) {
	sl.console.label(a.Sandbox)
	sl.team.Store(&a.Team)
}

func (sl *slot) readDisk(p []byte, off int64) error {
	defer sl.turns.take(sl.team.Load())()
	sl.mu.RLock()
	defer sl.mu.RUnlock()
	if sl.closed {
		return syscall.ESTALE
	}
	return sl.console.logFailure("a read of the disk", readAt(sl.top.readBlocks, p, off))
}

// writeDisk waits a while for room, since a guest's filesystem does not survive a write that fails.
func (sl *slot) writeDisk(p []byte, off int64) error {
	for {
		wait, err := sl.tryWriteDisk(p, off)
		if !wait {
			return sl.console.logFailure("a write to the disk", err)
		}
		time.Sleep(roomPoll)
	}
}

func (sl *slot) tryWriteDisk(p []byte, off int64) (wait bool, err error) {
	defer sl.turns.take(sl.team.Load())()
	sl.mu.Lock()
	defer sl.mu.Unlock()
	switch {
	case sl.closed:
		return false, syscall.ESTALE
	case off > int64(sl.platform.DiskMiB)<<20-int64(len(p)):
		return false, syscall.ENOSPC
	}
	if sl.capturing && len(sl.diskWrites) < maxNotedWrites {
		sl.diskWrites = append(sl.diskWrites, byterange.Range{Offset: off, Size: int64(len(p))})
	}
	if !sl.top.overwrites(off, len(p)) {
		mayUseReserve := sl.pausing || sl.top.storedBytes() < allowance
		if err = sl.space.admit(len(p), mayUseReserve); err == nil {
			sl.fullSince = time.Time{}
		}
	}
	if err == nil {
		err = sl.top.writeAt(p, off)
	}
	if !errors.Is(err, syscall.ENOSPC) {
		return false, err
	}
	if sl.fullSince.IsZero() {
		sl.fullSince = time.Now()
	}
	return time.Since(sl.fullSince) < sl.space.maxWait, err
}

// unsealedBytes is the space that the disk's writes since the last capture take.
func (sl *slot) unsealedBytes() int64 {
	sl.mu.RLock()
	defer sl.mu.RUnlock()
	if sl.view == nil {
		return 0
	}
	return sl.top.storedBytes()
}
