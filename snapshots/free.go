package snapshots

import (
	"agentenv/internal/byterange"
	"agentenv/internal/localrpc"
)

const (
	// diskPartSize is that of a group of ext4, for each of which the guest has to read a bitmap.
	diskPartSize = 128 << 20
	// maxNotedWrites bounds slot.diskWrites. A capture during which there are more leaves no blocks out.
	maxNotedWrites = 1 << 16
	// maxRepacked is the most live data that a capture copies to be rid of dead blocks. More is left to the compactor.
	maxRepacked = 32 << 20
)

// Free names what a guest does not use, for the capture in progress to leave out. It reads as zeros in the snapshot.
type Free struct {
	Slot string `json:"slot"`
	// Memory is free while the VM is stopped. It must be named before the VMM writes its pages.
	Memory []byterange.Range `json:"memory,omitempty"`
	// Disk was free at some moment since the capture began. What the guest has written since that beginning is kept.
	Disk []byterange.Range `json:"disk,omitempty"`
}

func (c *capturer) lockCapturing(name string) (*slot, error) {
	sl, err := c.slots.lockAttached(name)
	if err == nil && !sl.capturing {
		sl.mu.Unlock()
		return nil, localrpc.Invalid("slot %s has no capture in progress", name)
	}
	return sl, err
}

func (c *capturer) free(f Free) error {
	sl, err := c.lockCapturing(f.Slot)
	if err != nil {
		return err
	}
	defer sl.mu.Unlock()
	if sl.capture != nil && f.Memory != nil {
		sl.capture.free = byterange.Of(sl.view.size(), f.Memory).Inner(BlockSize)
		if err := sl.capture.memory.erase(sl.capture.free); err != nil {
			return err
		}
	}
	if f.Disk == nil || len(sl.diskWrites) == maxNotedWrites {
		return nil
	}
	if err := sl.top.erase(byterange.Of(DriveSize, f.Disk).Subtract(byterange.Of(DriveSize, sl.diskWrites)).Inner(BlockSize)); err != nil {
		return err
	}
	return sl.repackLocked()
}

// repackLocked replaces the top of the disk with a copy of its live blocks, if they are the smaller part of its file.
func (sl *slot) repackLocked() error {
	extents := sl.top.extents()
	live := dataBytes(extents)
	if live > maxRepacked || 2*live >= sl.top.storedBytes() {
		return nil
	}
	packed := newDraft(sl.disk)
	if err := packed.copyFrom(extents, sl.top.readBlocks, func() error { return sl.space.admit(maxTransfer, sl.pausing) }); err != nil {
		packed.discard()
		return err
	}
	sl.top.discard()
	sl.top = packed
	return nil
}

// diskParts returns the parts of a slot's disk in which any data is stored.
func (c *capturer) diskParts(name string) (byterange.Set, error) {
	sl, err := c.lockCapturing(name)
	if err != nil {
		return nil, err
	}
	defer sl.mu.Unlock()
	extents := append(sl.top.extents(), sl.disk.extents()...)
	var stored []byterange.Range
	for _, e := range extents {
		if e.Pos != zeroPos {
			stored = append(stored, e.bytes())
		}
	}
	return byterange.Of(DriveSize, stored).Outer(diskPartSize), nil
}

// Growth asks how much a capture that is about to be committed adds to what is stored, once its layers have been merged.
type Growth struct {
	Slot string `json:"slot"`
	// Replaces, if set, is a snapshot that will be deleted after the commit.
	Replaces string `json:"replaces,omitempty"`
}

func (c *capturer) growth(g Growth) (bytes int64, err error) {
	sl, err := c.lockCapturing(g.Slot)
	if err != nil {
		return 0, err
	}
	defer sl.mu.Unlock()
	own := c.layers.ownedOnlyBy(&sl.owner, c.catalog.find(g.Replaces))
	// hidden is the data in a part of a stack that nothing will need once it is covered.
	hidden := func(s *stack, part extent) (bytes int64) {
		for r := range s.dataIn(part) {
			if own[r.layer] {
				bytes += r.bytes().Size
			}
		}
		return bytes
	}
	drafts := []*draft{sl.top}
	if sl.capture != nil {
		drafts = append(drafts, sl.capture.memory)
	} else if sl.pausing {
		bytes -= hidden(sl.memory, extent{Count: uint32(sl.view.size() / BlockSize)})
	}
	for _, d := range drafts {
		extents := d.extents()
		bytes += dataBytes(extents)
		for _, e := range extents {
			bytes -= hidden(d.below, e)
		}
	}
	return bytes, nil
}
