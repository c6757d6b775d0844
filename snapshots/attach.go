package snapshots

import (
	"cmp"

	"agentenv/internal/localrpc"
)

// Attachment says what a slot's VM is made of.
type Attachment struct {
	Slot string `json:"slot"`
	// Sandbox, if set, is the ID under which the VM's console is logged.
	Sandbox string `json:"sandbox,omitempty"`
	// Snapshot is empty for a VM that will boot, which gets zeroed memory and disk.
	Snapshot string `json:"snapshot,omitempty"`
	// Disk, if set, is another snapshot whose disk the VM gets instead.
	Disk string `json:"disk,omitempty"`
	// Platform is recorded in the VM's captures. It differs from the snapshot's when a blank is given an image.
	Platform Platform `json:"machine"`
	// WriteOpens lets the VMM open the memory file for writing. Writes are refused all the same.
	WriteOpens bool `json:"writeOpens,omitempty"`
	// Patchable says that the caller can write a patch over the VMM's mapping of the memory file.
	Patchable bool `json:"patchable,omitempty"`
}

// Attached is what a VMM's start has to know of its files.
type Attached struct {
	// View is the name of the memory's inode in the folder of views.
	View string `json:"view"`
	// Patch has the parts of memory that the memory file shows wrongly. The patch's file has their content, one after another.
	Patch []Range `json:"patch,omitempty"`
}

// Attach makes a VM's files appear in its slot. It copies nothing.
func (s *Store) Attach(a Attachment) (attached Attached, err error) {
	sl, err := s.slot(a.Slot)
	if err != nil {
		return attached, err
	}
	sl.console.label(a.Sandbox)
	v, err := s.useView(a)
	if err != nil {
		return attached, err
	}
	disk, err := s.openDisk(v, a.Disk)
	if err == nil {
		defer disk.close()
		err = s.attach(sl, v, disk, a)
	}
	if err != nil {
		s.releaseView(v)
		return attached, err
	}
	mapped := sl.maps.Load()
	if attached.View = mapped.file.name; mapped != v {
		attached.Patch = ranges(v.patch.Load().parts)
	}
	return attached, nil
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
	if a.Snapshot != "" {
		return s.useViewOf(a)
	}
	v, err := s.openView(manifest{Platform: a.Platform}, nil, nil)
	if err == nil {
		v.file = s.newMemoryFile(v, a.WriteOpens)
	}
	return v, err
}

func (s *Store) attach(sl *slot, v *view, disk *stack, a Attachment) error {
	platform := a.Platform
	sl.mu.Lock()
	defer sl.mu.Unlock()
	switch {
	case sl.closed || sl.view != nil:
		return localrpc.Invalid("slot %s has been used", sl.name)
	case platform.MemoryMiB != v.platform.MemoryMiB || platform.MemoryMiB <= 0:
		return localrpc.Invalid("the snapshot has %d MiB of memory, not %d", v.platform.MemoryMiB, platform.MemoryMiB)
	case platform.DiskMiB < v.platform.DiskMiB || int64(platform.DiskMiB)<<20 > DriveSize:
		return localrpc.Invalid("a disk of %d MiB does not fit this snapshot", platform.DiskMiB)
	}
	s.mu.Lock()
	sl.platform = platform
	s.imageUses.add(platform, 1)
	s.mu.Unlock()
	sl.view, sl.hot, sl.baseID, sl.patchable = v, v.hot, cmp.Or(v.baseID, v.memory.top()), a.Patchable
	mapped := v
	if p := v.patch.Load(); p != nil && a.Patchable {
		mapped = p.base
		s.vms.link(sl.dir, patchFile, s.vms.newFile(&file{size: p.size, reads: &s.reads.memory, read: ignoreCancel(func(p []byte, off int64) error {
			return readAt(v.readPatch, p, off)
		})}))
	}
	sl.maps.Store(mapped)
	sl.memory, sl.disk = v.memory.clone(), disk.clone()
	sl.top = newDraft(sl.disk)
	sl.assignLocked()

	s.vms.link(sl.dir, memoryInFile, mapped.file.node)
	for name, f := range map[string]*file{
		diskFile: {
			size: func() int64 { return DriveSize }, read: ignoreCancel(sl.readDisk), write: sl.writeDisk, reads: &s.reads.disk,
		},
		stateFile: {
			size:  func() int64 { return int64(len(v.state)) },
			read:  ignoreCancel(func(p []byte, off int64) error { copy(p, v.state[off:]); return nil }),
			reads: &s.reads.state, cached: true,
		},
		memoryOutFile: {size: v.size, write: sl.writeMemory, truncate: sl.truncateMemory},
		stateOutFile:  {size: sl.stateSize, write: sl.writeState, truncate: sl.truncateState},
	} {
		s.vms.link(sl.dir, name, s.vms.newFile(f))
	}
	s.images.link(sl, rootImageFile, platform.Image)
	s.images.link(sl, modulesImageFile, platform.Modules)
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
	s.holdView(v)
	sl.mu.Unlock()
	defer s.releaseView(v)
	return s.warm(v.mapped(sl.patchable))
}

// Range is a part of a device, in bytes.
type Range struct{ Offset, Size int64 }

func ranges(parts []extent) (list []Range) {
	for _, part := range parts {
		list = append(list, Range{int64(part.Start) * BlockSize, int64(part.Count) * BlockSize})
	}
	return list
}

// Occupied returns the parts of a slot's memory and disk that its layers have. The rest is zeros.
func (s *Store) Occupied(name string) (map[string][]Range, error) {
	sl, err := s.lockAttached(name)
	if err != nil {
		return nil, err
	}
	defer sl.mu.Unlock()
	found := map[string][]Range{}
	for file, layers := range map[string]*stack{memoryInFile: sl.memory, diskFile: sl.disk} {
		var parts []extent
		for _, r := range layers.runs {
			parts = appendRange(parts, r.Start, r.Count)
		}
		found[file] = ranges(parts)
	}
	return found, nil
}
