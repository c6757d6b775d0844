package snapshots

import (
	"cmp"

	"agentenv/internal/byterange"
	"agentenv/internal/localrpc"
)

// Attachment says what a slot's VM is made of.
type Attachment struct {
	Slot string `json:"slot"`
	// Sandbox, if set, is the ID under which the VM's console is logged.
	Sandbox string `json:"sandbox,omitempty"`
	// Team is whose turn the VM's disk uses.
	Team string `json:"team,omitempty"`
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
	// Patch has the parts of memory that differ from the memory file, and must be written over its mapping.
	// The patch's file has their content, one after another.
	Patch []byterange.Range `json:"patch,omitempty"`
}

func (t *slotTable) attach(a Attachment) (Attached, error) {
	sl, err := t.find(a.Slot)
	if err != nil {
		return Attached{}, err
	}
	sl.label(a)
	v, err := t.views.acquire(a)
	if err != nil {
		return Attached{}, err
	}
	mapped, err := t.fill(sl, v, a)
	if err != nil {
		t.views.release(v)
		return Attached{}, err
	}
	attached := Attached{View: mapped.file.name}
	if mapped != v {
		attached.Patch = ranges(v.patch.Load().parts)
	}
	return attached, nil
}

// fill gives an unused slot its stacks and files. It returns the view that the memory file shows.
// On success the slot takes over the caller's reference to v.
func (t *slotTable) fill(sl *slot, v *view, a Attachment) (*view, error) {
	disk, err := t.openDisk(v, a)
	if err != nil {
		return nil, err
	}
	defer disk.close()
	platform := a.Platform
	sl.mu.Lock()
	defer sl.mu.Unlock()
	switch {
	case sl.closed || sl.view != nil:
		return nil, localrpc.Invalid("slot %s has been used", sl.name)
	case platform.MemoryMiB != v.platform.MemoryMiB || platform.MemoryMiB <= 0:
		return nil, localrpc.Invalid("the snapshot has %d MiB of memory, not %d", v.platform.MemoryMiB, platform.MemoryMiB)
	case platform.DiskMiB < v.platform.DiskMiB || int64(platform.DiskMiB)<<20 > DriveSize:
		return nil, localrpc.Invalid("a disk of %d MiB does not fit this snapshot", platform.DiskMiB)
	}
	t.imageUses.add(platform, 1)
	t.mu.Lock()
	sl.platform = platform
	t.mu.Unlock()

	sl.view = v
	sl.workingSet = v.workingSet
	sl.baseID = cmp.Or(v.baseID, v.memory.top())
	sl.patchable = a.Patchable
	sl.mapped = v
	if p := v.patch.Load(); p != nil && a.Patchable {
		sl.mapped = p.base
	}
	sl.mapped.addConsole(sl.console)
	sl.memory = v.memory.clone()
	sl.disk = disk.clone()
	sl.top = newDraft(sl.disk)
	sl.assignLocked()
	t.linkFilesLocked(sl)
	return sl.mapped, nil
}

// openDisk opens the disk that an attachment asks for, which by default is that of its view.
func (t *slotTable) openDisk(v *view, a Attachment) (*stack, error) {
	if a.Disk != "" {
		return t.catalog.openDisk(a.Disk)
	}
	return v.disk.clone(), nil
}

// linkFilesLocked shows a VM's files in the folders of its slot. The caller holds sl.mu.
func (t *slotTable) linkFilesLocked(sl *slot) {
	v := sl.view
	link := func(name string, f *file) { t.vms.link(sl.dir, name, t.vms.newFile(f)) }
	if sl.mapped != v {
		readPatch := func(p []byte, off int64) error { return readAt(v.readPatch, p, off) }
		link(patchFile, &file{size: v.patch.Load().size, read: ignoreCancel(readPatch), reads: &t.reads.memory})
	}
	t.vms.link(sl.dir, memoryInFile, sl.mapped.file.node)
	link(diskFile, &file{size: driveSize, read: ignoreCancel(sl.readDisk), write: sl.writeDisk, reads: &t.reads.disk})
	link(stateFile, &file{size: v.stateSize, read: ignoreCancel(v.readState), reads: &t.reads.state, cached: true})
	link(memoryOutFile, &file{size: v.size, write: sl.writeMemory, truncate: sl.truncateMemory})
	link(stateOutFile, &file{size: sl.stateSize, write: sl.writeState, truncate: sl.truncateState})
	t.images.link(sl, rootImageFile, sl.platform.Image)
	t.images.link(sl, modulesImageFile, sl.platform.Modules)
}

func driveSize() int64 { return DriveSize }

func (t *slotTable) warm(name string) error {
	sl, err := t.lockAttached(name)
	if err != nil {
		return err
	}
	v := sl.view
	t.views.hold(v)
	sl.mu.Unlock()
	defer t.views.release(v)
	return t.views.warm(v, sl.patchable)
}

func ranges(parts []extent) (list []byterange.Range) {
	for _, part := range parts {
		list = append(list, part.bytes())
	}
	return list
}

func (t *slotTable) occupied(name string) (map[string][]byterange.Range, error) {
	sl, err := t.lockAttached(name)
	if err != nil {
		return nil, err
	}
	defer sl.mu.Unlock()
	found := map[string][]byterange.Range{}
	for file, layers := range map[string]*stack{memoryInFile: sl.memory, diskFile: sl.disk} {
		var parts []extent
		for _, r := range layers.runs {
			parts = appendRange(parts, r.Start, r.Count)
		}
		found[file] = ranges(parts)
	}
	return found, nil
}
