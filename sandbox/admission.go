package sandbox

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// Limits decide when the host is full.
type Limits struct {
	// MaxRunning bounds the sandboxes that run at once. Paused ones do not count.
	MaxRunning int
	// No sandbox starts while the host has less available memory than this, or the filesystem of DataDir less free space.
	MinFreeMemoryMiB, MinFreeDiskMiB int
	DataDir                          string
	// MemoryOvercommit bounds the RAM of all running guests, as a multiple of the host's. Zero is no bound.
	MemoryOvercommit float64
	// Queue is how long a start waits for memory before it is refused.
	Queue time.Duration
}

// queuePoll is how often a start that waits looks again. Nothing reports that the host's memory has been freed.
const queuePoll = 50 * time.Millisecond

// admission counts the sandboxes that run or are starting.
type admission struct {
	Limits
	memory func() Memory
	// reserve is the disk space that is kept for pauses.
	reserve atomic.Int64

	mu                   sync.Mutex
	running, promisedMiB int
}

// Harnesses look for these words, and then wait for room instead of failing.
const fullWords = "you have reached the maximum number of concurrent sandboxes"

// floorMiB is the available memory below which nothing starts. It grows with the host, since a large one can fill faster.
func (a *admission) floorMiB(host Memory) int { return max(a.MinFreeMemoryMiB, host.TotalMiB/16) }

func (a *admission) awaitMemory(ctx context.Context) (Memory, error) {
	for deadline := time.Now().Add(a.Queue); ; {
		host := a.memory()
		if host.AvailableMiB >= a.floorMiB(host) {
			return host, nil
		}
		if time.Now().After(deadline) {
			return host, fmt.Errorf("%w: %s for its memory: %d MiB are available, and limits.min_free_memory_mib or a 16th of the host keeps %d free",
				ErrFull, fullWords, host.AvailableMiB, a.floorMiB(host))
		}
		select {
		case <-time.After(queuePoll):
		case <-ctx.Done():
			return host, context.Cause(ctx)
		}
	}
}

// diskShortage says why the disk cannot take so much more, if it cannot.
func (a *admission) diskShortage(moreMiB int) string {
	var fs syscall.Statfs_t
	if syscall.Statfs(a.DataDir, &fs) == nil {
		if free, kept := int(fs.Bavail*uint64(fs.Bsize)>>20), int(a.reserve.Load()>>20); free-kept-moreMiB < a.MinFreeDiskMiB {
			return fmt.Sprintf("%d MiB are free, %d are kept for pauses, and limits.min_free_disk_mib is %d", free, kept, a.MinFreeDiskMiB)
		}
	}
	return ""
}

// RoomFor refuses a file that would eat into what sandboxes need of the disk.
func (m *Manager) RoomFor(bytes int64) error {
	if shortage := m.admission.diskShortage(int(bytes >> 20)); shortage != "" {
		return fmt.Errorf("%w: %s", syscall.ENOSPC, shortage)
	}
	return nil
}

func (a *admission) admit(ctx context.Context, memoryMiB int) error {
	if shortage := a.diskShortage(0); shortage != "" {
		return fmt.Errorf("%w: %s for its disk: %s", ErrFull, fullWords, shortage)
	}
	host, err := a.awaitMemory(ctx)
	if err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.running >= a.MaxRunning {
		return fmt.Errorf("%w: %s (%d); pause or kill some, or raise limits.max_running", ErrFull, fullWords, a.MaxRunning)
	}
	if a.MemoryOvercommit != 0 && float64(a.promisedMiB+memoryMiB) > a.MemoryOvercommit*float64(host.TotalMiB) {
		return fmt.Errorf("%w: %s for its memory: guests would have %d MiB, and limits.memory_overcommit allows %g times the host's %d",
			ErrFull, fullWords, a.promisedMiB+memoryMiB, a.MemoryOvercommit, host.TotalMiB)
	}
	a.running, a.promisedMiB = a.running+1, a.promisedMiB+memoryMiB
	return nil
}

// add counts a sandbox that was not admitted here, or with -1 one that has stopped.
func (a *admission) add(sign, memoryMiB int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.running, a.promisedMiB = a.running+sign, a.promisedMiB+sign*memoryMiB
}

// Admit counts a VM that is no sandbox against the host's limits, until release is called.
func (m *Manager) Admit(ctx context.Context, memoryMiB int) (release func(), err error) {
	return func() { m.admission.add(-1, memoryMiB) }, m.admission.admit(ctx, memoryMiB)
}
