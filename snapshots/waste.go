package snapshots

import (
	"os"

	"agentenv/internal/bucket"
)

// minWaste is the least dead data that a merge is made for.
const minWaste = 32 << 20

// wasteful reports whether a run of layers, which the caller holds, has over half as much dead data as live.
// A merge then writes at most twice what it frees, and what is stored stays within 1.5 times what is live.
func (c *compactor) wasteful(run []*layer) (bool, error) {
	top := run[len(run)-1]
	if lean := top.leanFrom.Load(); lean != nil && *lean == run[0].id {
		return false, nil
	}
	var stored int64
	for _, l := range run {
		info, err := os.Stat(l.path)
		if err != nil || info.Size() == bucket.StubSize { // a merge would have to fetch it, and would take more of this disk
			return false, err
		}
		stored += info.Size()
	}
	if stored >= c.minWaste {
		merged, err := c.layers.openStack(run)
		if err != nil {
			return false, err
		}
		defer merged.close()
		live := dataBytes(merged.extents())
		waste := -live
		for _, l := range run {
			waste += int64(len(l.sums)) * BlockSize
		}
		if waste >= max(c.minWaste, live/2) {
			return true, nil
		}
	}
	top.leanFrom.Store(new(run[0].id))
	return false, nil
}
