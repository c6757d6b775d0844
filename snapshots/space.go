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
	// allowance is what a guest may write between captures even out of the reserve, so that one guest filling the disk does not break the filesystems of others.
	allowance = 16 << 20
	// maxWaitForRoom is how long a guest's write waits for room. The image cache and the collector give way within seconds.
	maxWaitForRoom = 30 * time.Second
	roomPoll       = 200 * time.Millisecond
	// While more than plenty is free, one statfs admits creditSize bytes for creditLife. The call is costly: it locks the filesystem and reads every CPU's counters.
	plenty, creditSize, creditLife = 4 << 30, 256 << 20, 100 * time.Millisecond
)

// space admits writes against the free space of the store's filesystem.
type space struct {
	dir     string
	maxWait time.Duration
	reserve atomic.Int64
	credit  atomic.Pointer[credit]
}

// credit is what may be written without checking the free space again.
type credit struct {
	left  atomic.Int64
	given time.Time
}

// admit returns ENOSPC for a write that would use the margin, or the reserve without being allowed to.
func (s *space) admit(size int, mayUseReserve bool) error {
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
	if !mayUseReserve {
		kept += s.reserve.Load()
	}
	if free-int64(size) < kept {
		return fmt.Errorf("%w: the data folder's filesystem has %s free, and %s is kept for pausing the running sandboxes",
			syscall.ENOSPC, humanize.IBytes(uint64(free)), humanize.IBytes(uint64(kept)))
	}
	return nil
}

func (s *space) setReserve(bytes int64) {
	s.reserve.Store(bytes)
	s.credit.Store(nil)
}

// Reserve returns the free space that pausing all guests needs. changed is the memory that they have changed in all.
// largest, the memory of the largest guest, is added because any guest may change all of its memory at any moment.
func Reserve(guests int, changed, largest int64) int64 {
	return changed + largest + int64(guests)*allowance
}
