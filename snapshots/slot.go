package snapshots

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"agentenv/internal/ids"
	"agentenv/internal/localrpc"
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
	owner         owner
	// maps is the view that its memory file shows, for a reader that must not wait for mu.
	maps atomic.Pointer[view]
	// platform is written with both Store.mu and mu held.
	platform Platform

	mu     sync.RWMutex
	closed bool
	view   *view // nil until attached, and after closing
	// memory and disk are the stacks of the last capture, which the next one is relative to.
	memory, disk *stack
	top          *draft
	hot          workingSet
	// baseID is for the manifests of its pauses.
	baseID    string
	patchable bool
	capture   *capture
	// paused is its last capture, if that was for a pause.
	paused *snapshot
	// pausing entitles its writes to the reserve.
	pausing bool
	// fullSince is when its disk's writes began to find no room.
	fullSince time.Time
	// doubt is the recorded intent of a capture. Taking a diff clears the VMM's dirty bits, so
	// until one is committed only a full capture is safe. It need not be on disk: no VM outlives the store.
	doubt bool
}

// OpenSlot makes the empty folders of a slot, so that a unit can bind them before it has a VM.
func (s *Store) OpenSlot(name string) error {
	if !ids.Valid(name) {
		return localrpc.Invalid("malformed slot name %q", name)
	}
	sl := &slot{name: name, dir: s.vms.newDir(), imageDir: s.images.mount.newDir(), console: newConsole(s.consoleRate), space: s.space}
	sl.owner.slot = sl
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.slots[name] != nil {
		return localrpc.Invalid("slot %s is already open", name)
	}
	s.slots[name] = sl
	s.vms.link(sl.dir, consoleFile, s.vms.newFile(sl.console.file()))
	s.vms.link(s.vms.root, name, sl.dir)
	s.images.mount.link(s.images.mount.root, name, sl.imageDir)
	return nil
}

func (s *Store) slot(name string) (*slot, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if sl := s.slots[name]; sl != nil {
		return sl, nil
	}
	return nil, localrpc.NotFound("slot %s is not in the store", name)
}

// lockAttached returns a slot that has a VM's files, with its lock held.
func (s *Store) lockAttached(name string) (*slot, error) {
	sl, err := s.slot(name)
	if err != nil {
		return nil, err
	}
	sl.mu.Lock()
	if sl.view == nil {
		sl.mu.Unlock()
		return nil, localrpc.Invalid("slot %s has nothing attached", name)
	}
	return sl, nil
}

// CloseSlot removes a slot and what its VM wrote since the last capture.
func (s *Store) CloseSlot(name string) {
	s.mu.Lock()
	sl := s.slots[name]
	delete(s.slots, name)
	s.mu.Unlock()
	if sl == nil {
		return
	}
	if v, paused := s.closeSlot(sl); v != nil {
		if paused != nil {
			paused.mu.Lock()
			s.passOn(paused, v, sl.patchable)
			paused.mu.Unlock()
			close(paused.settled)
		}
		s.releaseView(v)
		s.trimViews()
	}
	s.vms.unlink(s.vms.root, name)
	s.images.mount.unlink(s.images.mount.root, name)
}

// closeSlot hands the slot's view, and its last pause, to the caller.
func (s *Store) closeSlot(sl *slot) (*view, *snapshot) {
	sl.mu.Lock()
	defer sl.mu.Unlock()
	v := sl.view
	if sl.closed, sl.view = true, nil; v == nil {
		return nil, nil
	}
	sl.abortCaptureLocked()
	sl.top.discard()
	s.layers.assign(&sl.owner, nil, nil)
	s.mu.Lock()
	s.imageUses.add(sl.platform, -1)
	s.mu.Unlock()
	sl.memory.close()
	sl.disk.close()
	s.images.release(sl, sl.platform.Image)
	s.images.release(sl, sl.platform.Modules)
	return v, sl.paused
}

// assignLocked follows each change of the slot's stacks.
func (sl *slot) assignLocked() { sl.memory.set.assign(&sl.owner, sl.memory.layers, sl.disk.layers) }

// Label sets the ID under which a slot's console is logged.
func (s *Store) Label(a Attachment) error {
	sl, err := s.slot(a.Slot)
	if err == nil {
		sl.console.label(a.Sandbox)
	}
	return err
}

func (sl *slot) readDisk(p []byte, off int64) error {
	sl.mu.RLock()
	defer sl.mu.RUnlock()
	if sl.closed {
		return syscall.ESTALE
	}
	return sl.console.explain("a read of the disk", readAt(sl.top.readBlocks, p, off))
}

// writeDisk waits a while for room, since a guest's filesystem does not survive a write that fails.
func (sl *slot) writeDisk(p []byte, off int64) error {
	for {
		wait, err := sl.tryWriteDisk(p, off)
		if !wait {
			return sl.console.explain("a write to the disk", err)
		}
		time.Sleep(roomPoll)
	}
}

func (sl *slot) tryWriteDisk(p []byte, off int64) (wait bool, err error) {
	sl.mu.Lock()
	defer sl.mu.Unlock()
	switch {
	case sl.closed:
		return false, syscall.ESTALE
	case off > int64(sl.platform.DiskMiB)<<20-int64(len(p)):
		return false, syscall.ENOSPC
	}
	if !sl.top.overwrites(off, len(p)) {
		if err = sl.space.admit(len(p), sl.pausing || sl.top.storedBytes() < allowance); err == nil {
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
	return time.Since(sl.fullSince) < sl.space.patience, err
}
