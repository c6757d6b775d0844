package snapshots

import (
	"bytes"
	"iter"
	"slices"
	"sort"

	"agentenv/internal/bucket"
)

// run is an extent that no higher layer covers.
type run struct {
	extent
	layer *layer
}

// stack is a pile of layers read as one device. It is immutable, and keeps its layers
// open and on disk until it is closed. Blocks that no layer has read as zeros.
type stack struct {
	set    *layerSet
	layers []*layer // lowest first
	runs   []run    // sorted, disjoint; a read costs the same at any depth
}

// openStack opens layers, which the caller must be holding.
func (s *layerSet) openStack(layers []*layer) (*stack, error) {
	return s.empty().with(layers...)
}

func (s *layerSet) empty() *stack { return &stack{set: s} }

// top is the ID of the highest layer, which stands for the content of all. It is empty if there is none.
func (s *stack) top() string {
	if len(s.layers) == 0 {
		return ""
	}
	return s.layers[len(s.layers)-1].id
}

// with returns a new stack that has more layers on top. The receiver stays open.
func (s *stack) with(above ...*layer) (*stack, error) {
	out := &stack{set: s.set, runs: s.runs}
	for _, l := range slices.Concat(s.layers, above) {
		if err := l.open(); err != nil {
			out.close()
			return nil, err
		}
		s.set.hold(l)
		out.layers = append(out.layers, l)
	}
	for _, l := range above {
		out.runs = overlay(out.runs, l)
	}
	return out, nil
}

// withLoaded is like with, for layers that are loaded already and so cannot fail to open.
func (s *stack) withLoaded(loaded ...*layer) *stack {
	out, err := s.with(loaded...)
	if err != nil {
		panic("snapshots: a loaded layer failed to open: " + err.Error())
	}
	return out
}

func (s *stack) clone() *stack { return s.withLoaded() }

func (s *stack) close() {
	for _, l := range s.layers {
		l.close()
	}
	s.set.release(s.layers...)
}

// overlay returns below with the extents of top laid over it.
func overlay(below []run, top *layer) []run {
	out := make([]run, 0, len(below)+len(top.extents))
	var done uint32 // blocks before this one are decided
	keepUntil := func(limit uint32) {
		for len(below) > 0 && below[0].Start < limit {
			r := below[0]
			if start, end := max(r.Start, done), min(r.end(), limit); start < end {
				part := r.from(start)
				part.Count = end - start
				out = append(out, run{part, r.layer})
			}
			if r.end() > limit {
				return
			}
			below = below[1:]
		}
	}
	for _, e := range top.extents {
		keepUntil(e.Start)
		out = append(out, run{e, top})
		done = e.end()
	}
	keepUntil(zeroPos)
	return out
}

// runsFrom returns the runs that end after block.
func (s *stack) runsFrom(block uint32) []run {
	return s.runs[sort.Search(len(s.runs), func(i int) bool { return s.runs[i].end() > block }):]
}

// dataIn yields what the stack has in a part of the device, other than zeros.
func (s *stack) dataIn(part extent) iter.Seq[run] {
	return func(yield func(run) bool) {
		for _, r := range s.runsFrom(part.Start) {
			if r.Start >= part.end() {
				return
			}
			within := r.from(max(r.Start, part.Start))
			within.Count = min(within.Count, part.end()-within.Start)
			if r.Pos != zeroPos && !yield(run{within, r.layer}) {
				return
			}
		}
	}
}

func (s *stack) extents() []extent {
	extents := make([]extent, len(s.runs))
	for i, r := range s.runs {
		extents[i] = r.extent
	}
	return extents
}

// readBlocks fills p, a whole number of blocks, from block on.
func (s *stack) readBlocks(p []byte, block uint32) error { return s.readWith(p, block, bucket.Wait) }

func (s *stack) readWith(p []byte, block uint32, patience bucket.Patience) error {
	end := block + uint32(len(p)/BlockSize)
	for _, r := range s.runsFrom(block) {
		if r.Start >= end {
			break
		}
		part := r.from(max(r.Start, block))
		gap := int(part.Start-block) * BlockSize
		clear(p[:gap])
		block = min(part.end(), end)
		n := int(block-part.Start) * BlockSize
		if err := r.layer.read(p[gap:gap+n], part.Pos, patience); err != nil {
			return err
		}
		p = p[gap+n:]
	}
	clear(p)
	return nil
}

// hasContent reports whether block already has the content data. sum is the checksum of data, and zero says that it is all zeros.
func (s *stack) hasContent(block uint32, data []byte, sum uint32, zero bool) bool {
	runs := s.runsFrom(block)
	if len(runs) == 0 || runs[0].Start > block || runs[0].Pos == zeroPos {
		return zero
	}
	l := runs[0].layer
	pos := runs[0].from(block).Pos
	if l.sums[pos] != sum {
		return false
	}
	// An unreadable block counts as different: storing it again is always right.
	var stored [BlockSize]byte
	return l.read(stored[:], pos, bucket.CachedOnly) == nil && bytes.Equal(stored[:], data)
}

// readAt serves a read at any offset from a source of whole blocks.
func readAt(readBlocks func([]byte, uint32) error, p []byte, off int64) error {
	lead := int(off % BlockSize)
	if lead == 0 && len(p)%BlockSize == 0 {
		return readBlocks(p, uint32(off/BlockSize))
	}
	whole := make([]byte, roundUp(lead+len(p)))
	if err := readBlocks(whole, uint32(off/BlockSize)); err != nil {
		return err
	}
	copy(p, whole[lead:])
	return nil
}

func roundUp(n int) int { return (n + BlockSize - 1) / BlockSize * BlockSize }
