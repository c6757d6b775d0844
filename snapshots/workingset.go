package snapshots

import (
	"cmp"
	"maps"
	"slices"
)

const (
	chunkBlocks = 16
	chunkSize   = chunkBlocks * BlockSize

	// These bound the work of one restore, in chunks of 64 KiB.
	maxCore         = 1024
	maxRecent       = 384
	maxRecentMisses = 128
)

// workingSet lists the chunks of memory that a restored guest is expected to touch first.
type workingSet struct {
	// Core is what a template needed to wake and run a command. All its descendants inherit it,
	// because a warmed page never misses and so could not be seen to be needed again.
	Core []uint32 `json:"core,omitempty"`
	// Recent is what the last few generations missed or wrote, newest first.
	Recent []uint32 `json:"recent,omitempty"`
}

// next returns the working set of a capture. missed lists the chunks read on demand, in order;
// written counts the dirty pages of each chunk. The first capture after a blank's makes the core.
func (w workingSet) next(missed []uint32, written map[uint32]int) workingSet {
	// Thinly written chunks hold the structures of the kernel and runtimes. Full ones are bulk data.
	dirty := slices.SortedFunc(maps.Keys(written), func(a, b uint32) int {
		return cmp.Or(cmp.Compare(written[a], written[b]), cmp.Compare(a, b))
	})
	if w.Core == nil {
		return workingSet{Core: firstDistinct(slices.Concat(missed, dirty), nil, maxCore)}
	}
	missed = missed[:min(len(missed), maxRecentMisses)]
	return workingSet{Core: w.Core, Recent: firstDistinct(slices.Concat(missed, dirty, w.Recent), w.Core, maxRecent)}
}

// chunks returns the whole set in ascending order.
func (w workingSet) chunks() []uint32 { return union(w.Core, w.Recent) }

func union(a, b []uint32) []uint32 {
	all := slices.Concat(a, b)
	slices.Sort(all)
	return slices.Compact(all)
}

func firstDistinct(chunks, except []uint32, limit int) []uint32 {
	seen := make(map[uint32]bool, len(except)+limit)
	for _, c := range except {
		seen[c] = true
	}
	var out []uint32
	for _, c := range chunks {
		if len(out) == limit {
			break
		}
		if !seen[c] {
			seen[c] = true
			out = append(out, c)
		}
	}
	return out
}
