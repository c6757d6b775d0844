package sandbox

import (
	"context"
	"errors"
	"syscall"
	"time"

	"agentenv/snapshots"
)

const (
	reserveInterval = time.Second
	// reserveStep rounds the reserve up, so that it seldom changes.
	reserveStep = 64 << 20
	// reserveRepeat is how many intervals pass before a helper that may have restarted is told again.
	reserveRepeat = 10
)

// KeepReserve keeps enough of the disk free to pause every running sandbox, until ctx ends.
func (m *Manager) KeepReserve(ctx context.Context, b *Launcher) {
	told := int64(-1)
	for round := 0; ; round++ {
		reserve := m.neededReserve(b.pool.Usage().PrivateBytes)
		if m.admission.reserve.Store(reserve); reserve != told || round%reserveRepeat == 0 {
			telling, cancel := context.WithTimeout(ctx, reserveInterval)
			if told = reserve; errors.Join(b.store.SetReserve(telling, reserve), b.Images.SetReserve(telling, reserve)) != nil {
				told = -1
			}
			cancel()
		}
		select {
		case <-time.After(reserveInterval):
		case <-ctx.Done():
			return
		}
	}
}

func (m *Manager) neededReserve(changed int64) int64 {
	var guests, largest int
	m.mu.RLock()
	for e := range m.running {
		guests, largest = guests+1, max(largest, e.record.MemoryMiB)
	}
	m.mu.RUnlock()
	var fs syscall.Statfs_t
	if guests == 0 || syscall.Statfs(m.admission.DataDir, &fs) != nil {
		return 0
	}
	reserve := (snapshots.Reserve(guests, changed, int64(largest)<<20) + reserveStep - 1) / reserveStep * reserveStep
	// A host with a small disk must still be able to run sandboxes.
	return min(reserve, int64(fs.Blocks)*fs.Bsize/2)
}
