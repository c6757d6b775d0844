package snapshots

import (
	"os"

	"agentenv/internal/bucket"
)

// minWaste is the least dead data that a merge is made for.
const minWaste = 32 << 20

// wasteful returns the layers of a run, which the caller holds, if they have half as much dead data as live, and otherwise nil.
// A merge then writes at most twice what it frees, and what is stored stays within 1.5 times what is live.
// It leaves out the layers up to the last stub, which a merge would have to fetch.
func (c *compactor) wasteful(run []*layer) ([]*layer, error) {
	top, first := run[len(run)-1], run[0].id
	if lean := top.leanFrom.Load(); lean != nil && *lean == first {
		return nil, nil
	}
	var local []*layer
	var stored int64
	for _, l := range run {
		info, err := os.Stat(l.path)
		if err != nil {
			return nil, err
		}
		local, stored = append(local, l), stored+info.Size()
		if info.Size() == bucket.StubSize {
			local, stored = nil, 0
		}
	}
	if stored >= c.minWaste {
		merged, err := c.layers.openStack(local)
		if err != nil {
			return nil, err
		}
		defer merged.close()
		live := dataBytes(merged.extents())
		waste := -live
		for _, l := range local {
			waste += int64(len(l.sums)) * BlockSize
		}
		if waste >= max(c.minWaste, live/2) {
			return local, nil
		}
	}
	top.leanFrom.Store(&first)
	return nil, nil
}
