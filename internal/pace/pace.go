// Package pace has what background work needs to keep out of the way: sleeping, signals and the number of workers.
package pace

import (
	"context"
	"runtime"
	"time"
)

// Sleep waits for d, and reports whether ctx is still alive.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Signal wakes one loop. Notifications that come while it is busy are merged into one.
type Signal chan struct{}

// NewSignal returns a signal that has not been notified.
func NewSignal() Signal { return make(Signal, 1) }

// Notify never blocks.
func (s Signal) Notify() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// BackgroundWorkers is how many jobs that nobody waits for may run at once.
func BackgroundWorkers() int { return max(1, runtime.NumCPU()/8) }

// BulkWorkers is how many sandboxes are paused or resumed at once. It is more than the CPUs, since each also waits for its guest and the disk.
func BulkWorkers() int { return max(4, 2*runtime.NumCPU()) }
