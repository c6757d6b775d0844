package admission

import (
	"context"
	"fmt"
	"syscall"
	"time"

	"agentenv/internal/pace"
)

const (
	reserveInterval = time.Second
	// reserveStep rounds the reserve up, so that it seldom changes.
	reserveStep = 64 << 20
	// reserveRepeat is how many intervals pass before an unchanged reserve is sent again, for a service that may have restarted.
	reserveRepeat = 10
)

// diskShortage says why the disk cannot take so much more, if it cannot.
func (c *Controller) diskShortage(moreMiB int) string {
	disk, err := c.Host.Disk()
	if err != nil {
		return "" // the write itself will report what is wrong
	}
	free, kept := int(disk.FreeBytes>>20), int(c.reserve.Load()>>20)
	if free-kept-moreMiB >= c.MinFreeDiskMiB {
		return ""
	}
	return fmt.Sprintf("%d MiB are free, %d are kept for pauses, and limits.min_free_disk_mib is %d", free, kept, c.MinFreeDiskMiB)
}

// CheckStored refuses a team that would be over its quota of disk space with so many bytes more.
func (c *Controller) CheckStored(ctx context.Context, team string, more int64) error {
	limit := int64(c.Quota(team).StoredMiB)
	if limit == 0 {
		return nil
	}
	stored, err := c.Stored(ctx, team)
	if err != nil {
		return err
	}
	if stored+more >= limit<<20 {
		return fmt.Errorf("%w of %d MiB stored: it has %d; kill sandboxes, or delete snapshots and templates", ErrQuota, limit, stored>>20)
	}
	return nil
}

// CaptureGate returns what refuses a capture that would take a team over its quota of disk space, or nil if it has none.
// A capture that adds nothing always passes, so that a team which is over its quota can get below it.
func (c *Controller) CaptureGate(team string) func(ctx context.Context, bytes int64) (done func(), err error) {
	limit := int64(c.Quota(team).StoredMiB)
	if limit == 0 {
		return nil
	}
	return func(ctx context.Context, bytes int64) (func(), error) {
		if bytes <= 0 {
			return func() {}, nil
		}
		done, captured, err := c.Charge(ctx, team, bytes, limit<<20)
		if err == nil && done == nil {
			err = fmt.Errorf("%w of %d MiB stored: it has %d, and this would add %d; free memory or delete files in the sandbox, kill others, or delete snapshots and templates",
				ErrQuota, limit, captured>>20, (bytes-1)>>20+1)
		}
		return done, err
	}
}

// CheckWrite refuses a file that would take disk space which sandboxes need, or that its team may not store.
func (c *Controller) CheckWrite(ctx context.Context, team string, bytes int64) error {
	if shortage := c.diskShortage(int(bytes >> 20)); shortage != "" {
		return fmt.Errorf("%w: %s", syscall.ENOSPC, shortage)
	}
	return c.CheckStored(ctx, team, bytes)
}

// KeepReserve keeps enough of the disk free to pause every running sandbox, until ctx ends.
// needed estimates the bytes of those pauses, and tell passes the reserve on to the services that write.
func (c *Controller) KeepReserve(ctx context.Context, needed func() int64, tell func(ctx context.Context, bytes int64) error) {
	told := int64(-1)
	for round := 0; ; round++ {
		reserve := c.boundReserve(needed())
		c.reserve.Store(reserve)
		if reserve != told || round%reserveRepeat == 0 {
			telling, cancel := context.WithTimeout(ctx, reserveInterval)
			told = reserve
			if tell(telling, reserve) != nil {
				told = -1
			}
			cancel()
		}
		if !pace.Sleep(ctx, reserveInterval) {
			return
		}
	}
}

func (c *Controller) boundReserve(needed int64) int64 {
	disk, err := c.Host.Disk()
	if err != nil {
		return 0
	}
	rounded := (needed + reserveStep - 1) / reserveStep * reserveStep
	// A host with a small disk must still be able to run sandboxes.
	return min(rounded, disk.TotalBytes/2)
}
