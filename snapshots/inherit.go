package snapshots

// maxInherited is the most blocks that are worth replacing in an inode. Beyond it, warming a new one is quicker.
const maxInherited = 8192

// keepPagesFor opens the view of a pause so that its resume finds the pages that the ended VM ran on still cached.
// from is that VM's view. The new view becomes a patch over its base if it can, and otherwise inherits the memory file of from.
func (c *viewCache) keepPagesFor(pause *snapshot, from *view, patchable bool) {
	pause.mu.Lock()
	defer pause.mu.Unlock()
	if pause.view != nil || pause.deleted || !patchable && from.pause == nil {
		return
	}
	v, err := c.openLocked(pause)
	if err != nil {
		return // the resume will fail in the same way, and report it
	}
	if patchable && c.findPatch(v) != nil {
		c.publish(v, false)
	} else if !c.inherit(v, from) {
		c.release(v)
		return
	}
	c.setLocked(pause, v)
}

// inherit gives v the memory file of the pause before it, with the changed pages replaced. It fails if anything else maps that file.
func (c *viewCache) inherit(v, from *view) bool {
	old := from.pause
	if old == nil || !old.mu.TryLock() {
		return false
	}
	defer old.mu.Unlock()
	// The two users are the old snapshot and the closing slot. No third can be added while old.mu is held.
	if old.view != from || from.users.Load() != 2 {
		return false
	}
	parts, total := changedBlocks(from.memory, v.memory, uint32(v.size()/BlockSize))
	if total > maxInherited {
		return false
	}
	c.dropLocked(old)
	// Switch the file before pushing, so that a page which a late read brings in is either new or overwritten.
	v.file = from.file
	v.file.view.Store(v)
	accepted, _ := c.files.push(v, parts)
	return accepted
}

// changedBlocks returns the ranges below end that two stacks do not take from the same place, and their total.
func changedBlocks(a, b *stack, end uint32) (parts []extent, total uint32) {
	// source returns the layer and position of a block, and the first block that does not follow on from there. It drops the runs before block.
	source := func(runs *[]run, block uint32) (*layer, uint32, uint32) {
		for len(*runs) > 0 && (*runs)[0].end() <= block {
			*runs = (*runs)[1:]
		}
		switch {
		case len(*runs) == 0:
			return nil, 0, end
		case (*runs)[0].Start > block:
			return nil, 0, (*runs)[0].Start
		}
		r := (*runs)[0]
		return r.layer, r.from(block).Pos, r.end()
	}
	runsA, runsB := a.runs, b.runs
	for block := uint32(0); block < end; {
		layerA, posA, endA := source(&runsA, block)
		layerB, posB, endB := source(&runsB, block)
		next := min(endA, endB)
		if layerA != layerB || posA != posB {
			parts = appendRange(parts, block, next-block)
			total += next - block
		}
		block = next
	}
	return parts, total
}
