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
	o.stacks = [2][]*layer{memory, disk}
	for _, l := range o.layers() {
		if l.owners == nil {
			l.owners = map[*owner]struct{}{}
		}
		l.owners[o] = struct{}{}
	}
	delete(s.deep, o)
	if tooDeep(memory) || tooDeep(disk) {
		s.deep[o] = struct{}{}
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

func (s *layerSet) deepOwners() []*owner {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.deep))
}

// holdIfDeep returns one of an owner's stacks for the caller to release, or nil if that needs no merge.
func (s *layerSet) holdIfDeep(o *owner, stack int) []*layer {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !tooDeep(o.stacks[stack]) {
		return nil
	}
	for _, l := range o.stacks[stack] {
		l.refs++
	}
	return o.stacks[stack]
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
