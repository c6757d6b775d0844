package sandbox

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
)

// Limits decide when the host is full.
type Limits struct {
	// MaxRunning bounds the sandboxes that run at once. Paused ones do not count.
	MaxRunning int
	// No sandbox starts while the host has less available memory than this, or the filesystem of DataDir less free space.
	MinFreeMemoryMiB, MinFreeDiskMiB int
	DataDir                          string
}

// admission counts the sandboxes that run or are starting.
type admission struct {
	Limits

	// reserve is the disk space that is kept for pauses.
	reserve atomic.Int64

	mu      sync.Mutex
	running int
}

// Harnesses look for these words, and then wait for room instead of failing.
const fullWords = "you have reached the maximum number of concurrent sandboxes"

func (a *admission) admit() error {
	if free, known := AvailableMemoryMiB(); known && free < a.MinFreeMemoryMiB {
		return fmt.Errorf("%w: %s for its memory: %d MiB are available, and limits.min_free_memory_mib is %d",
			ErrFull, fullWords, free, a.MinFreeMemoryMiB)
	}
	var fs syscall.Statfs_t
	if syscall.Statfs(a.DataDir, &fs) == nil {
		if free, kept := int(fs.Bavail*uint64(fs.Bsize)>>20), int(a.reserve.Load()>>20); free-kept < a.MinFreeDiskMiB {
			return fmt.Errorf("%w: %s for its disk: %d MiB are free, %d are kept for pauses, and limits.min_free_disk_mib is %d",
				ErrFull, fullWords, free, kept, a.MinFreeDiskMiB)
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.running >= a.MaxRunning {
		return fmt.Errorf("%w: %s (%d); pause or kill some, or raise limits.max_running", ErrFull, fullWords, a.MaxRunning)
	}
	a.running++
	return nil
}

// add counts sandboxes that were not admitted here, or with a negative n those that have stopped.
func (a *admission) add(n int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.running += n
}

// AvailableMemoryMiB is the kernel's estimate of what can still be used without swapping.
func AvailableMemoryMiB() (mib int, known bool) {
	meminfo, _ := os.ReadFile("/proc/meminfo")
	_, rest, _ := strings.Cut(string(meminfo), "MemAvailable:")
	var kib int
	n, _ := fmt.Sscan(rest, &kib)
	return kib >> 10, n == 1
}
