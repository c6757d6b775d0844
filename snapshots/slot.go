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

	consoleFile   = "console"    // takes the VMM's output
	memoryFile    = "memory"     // guest RAM to map privately
	diskFile      = "disk"       // the writable drive
	stateFile     = "state"      // device state to load
	memoryOutFile = "memory.out" // takes dirty pages during a capture
	stateOutFile  = "state.out"  // takes device state during a capture

	rootImageFile    = "root"
	modulesImageFile = "modules"
)

// slot is one VM's folder, and what the VM has changed since its last capture.
type slot struct {
	name          string
	dir, imageDir *node
	console       *console
	space         *space
	// maps is the view, for a reader that must not wait for mu.
	maps atomic.Pointer[view]
	// machine is written with both Store.mu and mu held.
	machine Machine

	mu     sync.RWMutex
	closed bool
	view   *view // nil until attached, and after closing
	// memory and disk are the stacks of the last capture, which the next one is relative to.
	memory, disk *stack
	top          *draft
	hot          workingSet
	capture      *capture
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

// Attachment says what a slot's VM is made of.
type Attachment struct {
	Slot string `json:"slot"`
	// Sandbox, if set, is the ID under which the VM's console is logged.
	Sandbox string `json:"sandbox,omitempty"`
	// Snapshot is empty for a VM that will boot, which gets zeroed memory and disk.
	Snapshot string `json:"snapshot,omitempty"`
	// Disk, if set, is another snapshot whose disk the VM gets instead.
	Disk string `json:"disk,omitempty"`
	// Machine is recorded in the VM's captures. It differs from the snapshot's when a blank is given an image.
	Machine Machine `json:"machine"`
	// WriteOpens lets the VMM open the memory file for writing. Writes are refused all the same.
	WriteOpens bool `json:"writeOpens,omitempty"`
}

// Attach makes a VM's files appear in its slot. It copies nothing.
func (s *Store) Attach(a Attachment) error {
	sl, err := s.slot(a.Slot)
	if err != nil {
		return err
	}
	sl.console.label(a.Sandbox)
	v, err := s.useView(a)
	if err != nil {
		return err
	}
	disk, err := s.openDisk(v, a.Disk)
	if err == nil {
		defer disk.close()
		err = s.attach(sl, v, disk, a.Machine)
	}
	if err != nil {
		s.releaseView(v)
	}
	return err
}

// openDisk opens the disk of the snapshot named other, or else that of the view.
func (s *Store) openDisk(v *view, other string) (*stack, error) {
	if other == "" {
		return v.disk.clone(), nil
	}
	snap, err := s.lockSnapshot(other)
	if err != nil {
		return nil, err
	}
	defer snap.mu.Unlock()
	return s.layers.openStack(snap.disk)
}

func (s *Store) useView(a Attachment) (*view, error) {
	if a.Snapshot == "" {
		return s.openView(manifest{Machine: a.Machine}, nil, nil, a.WriteOpens)
	}
	snap, err := s.lockSnapshot(a.Snapshot)
	if err != nil {
		return nil, err
	}
	defer snap.mu.Unlock()
	if snap.machine.DiskOnly {
		return nil, localrpc.Invalid("snapshot %s has no memory", snap.id)
	}
	if snap.view == nil {
		m, err := s.manifestLocked(snap)
		if err != nil {
			return nil, err
		}
		if snap.view, err = s.openView(m, snap.memory, snap.disk, a.WriteOpens); err != nil {
			return nil, err
		}
		s.vms.link(s.views, snap.id, snap.view.node)
	}
	snap.view.users.Add(1)
	return snap.view, nil
}

func (s *Store) attach(sl *slot, v *view, disk *stack, machine Machine) error {
	sl.mu.Lock()
	defer sl.mu.Unlock()
	switch {
	case sl.closed || sl.view != nil:
		return localrpc.Invalid("slot %s has been used", sl.name)
	case machine.MemoryMiB != v.machine.MemoryMiB || machine.MemoryMiB <= 0:
		return localrpc.Invalid("the snapshot has %d MiB of memory, not %d", v.machine.MemoryMiB, machine.MemoryMiB)
	case machine.DiskMiB < v.machine.DiskMiB || int64(machine.DiskMiB)<<20 > DriveSize:
		return localrpc.Invalid("a disk of %d MiB does not fit this snapshot", machine.DiskMiB)
	}
	s.mu.Lock()
	sl.machine = machine
	s.mu.Unlock()
	sl.view, sl.hot = v, v.hot
	sl.maps.Store(v)
	sl.memory, sl.disk = v.memory.clone(), disk.clone()
	sl.top = newDraft(sl.disk)

	s.vms.link(sl.dir, memoryFile, v.node)
	for name, f := range map[string]*file{
		diskFile: {
			size: func() int64 { return DriveSize }, read: ignoreCancel(sl.readDisk), write: sl.writeDisk, reads: &s.reads.disk,
		},
		stateFile: {
			size:  func() int64 { return int64(len(v.state)) },
			read:  ignoreCancel(func(p []byte, off int64) error { copy(p, v.state[off:]); return nil }),
			reads: &s.reads.state,
		},
		memoryOutFile: {size: v.size, write: sl.writeMemory, truncate: sl.truncateMemory},
		stateOutFile:  {size: sl.stateSize, write: sl.writeState, truncate: sl.truncateState},
	} {
		s.vms.link(sl.dir, name, s.vms.newFile(f))
	}
	s.images.link(sl, rootImageFile, machine.Image)
	s.images.link(sl, modulesImageFile, machine.Modules)
	return nil
}

// Warm fills the cache with the pages that the slot's guest needs first.
// The kernel must know the inode, so the caller looks it up beforehand.
func (s *Store) Warm(name string) error {
	sl, err := s.lockAttached(name)
	if err != nil {
		return err
	}
	v := sl.view
	v.users.Add(1)
	sl.mu.Unlock()
	defer s.releaseView(v)
	return v.warm(s.vms)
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
	s.vms.unlink(s.vms.root, name)
	s.images.mount.unlink(s.images.mount.root, name)

	sl.mu.Lock()
	defer sl.mu.Unlock()
	sl.closed = true
	if sl.view == nil {
		return
	}
	sl.abortCaptureLocked()
	sl.top.discard()
	sl.memory.close()
	sl.disk.close()
	s.releaseView(sl.view)
	sl.view = nil
	s.images.release(sl, sl.machine.Image)
	s.images.release(sl, sl.machine.Modules)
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
	case off > int64(sl.machine.DiskMiB)<<20-int64(len(p)):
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
