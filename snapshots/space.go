package snapshots

import (
	"fmt"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
)

const (
	// margin is left even by a pause, for the index, manifest and record that complete it.
	margin = 16 << 20
	// allowance is what a guest may write between captures even out of the reserve, so that another's flood does not break its filesystem.
	allowance = 16 << 20
	// roomPatience is how long a guest's write waits for room. The image cache and the collector give way within seconds.
	roomPatience = 30 * time.Second
	roomPoll     = 200 * time.Millisecond
	// While plenty is free, one look admits creditSize for creditLife. A look takes a lock of the filesystem, and visits every CPU's counters.
	plenty, creditSize, creditLife = 4 << 30, 256 << 20, 100 * time.Millisecond
)

// space admits writes against the free space of the store's filesystem.
type space struct {
	dir      string
	patience time.Duration
	reserve  atomic.Int64
	credit   atomic.Pointer[credit]
}

type credit struct {
	left  atomic.Int64
	given time.Time
}

// admit refuses a write that would eat into the reserve, unless it is entitled to that.
func (s *space) admit(size int, entitled bool) error {
	if c := s.credit.Load(); c != nil && c.left.Add(-int64(size)) > 0 && time.Since(c.given) < creditLife {
		return nil
	}
	var stat syscall.Statfs_t
	if err := syscall.Statfs(s.dir, &stat); err != nil {
		return err
	}
	free, kept := int64(stat.Bavail)*stat.Bsize, int64(margin)
	if free > s.reserve.Load()+plenty {
		c := &credit{given: time.Now()}
		c.left.Store(creditSize)
		s.credit.Store(c)
	}
	if !entitled {
		kept += s.reserve.Load()
	}
	if free-int64(size) < kept {
		return fmt.Errorf("%w: the data folder's filesystem has %s free, and %s is kept for pausing the running sandboxes",
			syscall.ENOSPC, humanize.IBytes(uint64(free)), humanize.IBytes(uint64(kept)))
	}
	return nil
}

// SetReserve says how much free space only pauses may use.
func (s *Store) SetReserve(bytes int64) error {
	s.space.reserve.Store(bytes)
	s.space.credit.Store(nil)
	return nil
}

// Reserve returns what that has to be for guests that have changed this much memory in all, and of which the largest has this much.
// The second part is there because any of them may change all of its memory at any moment.
func Reserve(guests int, changed, largest int64) int64 {
	return changed + largest + int64(guests)*allowance
}
