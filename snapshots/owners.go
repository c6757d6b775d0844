package snapshots

import (
	"maps"
	"slices"
)

// owner is a snapshot or a slot, as a user of layers. Each layer lists its owners, so that a merge need not search the whole store.
type owner struct {
	// One of these is set.
	snap *snapshot
	slot *slot
	// stacks has its memory and its disk. It is guarded by layerSet.mu.
	stacks [2][]*layer
}

func (o *owner) layers() []*layer { return slices.Concat(o.stacks[:]...) }

// assign records an owner's stacks. It takes no references, so call it before releasing the layers of the previous stacks.
func (s *layerSet) assign(o *owner, memory, disk []*layer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range o.layers() {
		delete(l.owners, o)
	}
	before := o.stacks
	o.stacks = [2][]*layer{memory, disk}
	for _, l := range o.layers() {
		if l.owners == nil {
			l.owners = map[*owner]struct{}{}
		}
		l.owners[o] = struct{}{}
	}
	delete(s.suspects, o)
	if memory != nil || disk != nil {
		s.suspects[o] = struct{}{}
	}
	s.suspectHeirLocked(before[0])
	s.suspectHeirLocked(before[1])
}

// suspectHeirLocked notes an owner of the highest layer that still has any, of a stack that has lost one.
// That layer may now have the same owners as the one above it, and any of them would show that.
func (s *layerSet) suspectHeirLocked(layers []*layer) {
	for _, l := range slices.Backward(layers) {
		for heir := range l.owners {
			s.suspects[heir] = struct{}{}
			return
		}
	}
}

func (s *layerSet) ownersOf(id string) []*owner {
	s.mu.Lock()
	defer s.mu.Unlock()
	if l := s.byID[id]; l != nil {
		return slices.Collect(maps.Keys(l.owners))
	}
	return nil
}

func (s *layerSet) takeSuspects() []*owner {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer clear(s.suspects)
	return slices.Collect(maps.Keys(s.suspects))
}

func (s *layerSet) suspect(o *owner) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.suspects[o] = struct{}{}
}

// holdRuns returns one of an owner's stacks for the caller to release, cut into the runs of layers that have the same owners.
// Merging one of those frees all its dead data, since nothing needs only a part of it.
func (s *layerSet) holdRuns(o *owner, stack int) (runs [][]*layer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, l := range o.stacks[stack] {
		l.refs++
		// Whatever has a layer has those below it too, so equal counts mean the same owners.
		if i == 0 || len(l.owners) != len(o.stacks[stack][i-1].owners) {
			runs = append(runs, nil)
		}
		runs[len(runs)-1] = append(runs[len(runs)-1], l)
	}
	return runs
}

// occurs reports whether any stack still has a run.
func (s *layerSet) occurs(run []*layer) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for o := range run[len(run)-1].owners {
		if _, found := replaced(o.layers(), run, nil); found {
			return true
		}
	}
	return false
}

// ownedOnlyBy returns the layers of an owner that no other has, except perhaps one snapshot, which may be nil.
func (s *layerSet) ownedOnlyBy(o *owner, except *snapshot) map[*layer]bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	own := map[*layer]bool{}
	for _, l := range o.layers() {
		others := len(l.owners) - 1
		if except != nil {
			if _, shared := l.owners[&except.owner]; shared {
				others--
			}
		}
		own[l] = others == 0
	}
	return own
}

// owned returns an owner's layers, and how many owners each has.
func (s *layerSet) owned(o *owner) (layers []*layer, owners []int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	layers = o.layers()
	for _, l := range layers {
		owners = append(owners, len(l.owners))
	}
	return layers, owners
}
