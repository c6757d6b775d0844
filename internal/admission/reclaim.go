package admission

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"slices"
	"time"

	"agentenv/internal/byterange"
)

const (
	// A guest is scanned for freed pages at most once in scanInterval, or in urgentInterval while the host is short of memory.
	scanInterval, urgentInterval = 5 * time.Second, 250 * time.Millisecond
	// The longer it has been idle, the less often it is scanned, down to once in idleScanInterval.
	idleScanInterval = time.Minute
	// minScanCPU is how long it must have run since the last scan. Freeing much memory takes longer than that.
	minScanCPU = 5 * time.Millisecond
	// minScanned is the least private memory that is worth a scan. A child of a fork that has done nothing has less, even on QEMU.
	minScanned = 48 << 20
	// minReleased is the least that a guest is stopped for, and maxReleased the most that is taken in one stop.
	minReleased, maxReleased = 8 << 20, 256 << 20
	// urgentIdleTime is how long a guest must have been idle to sleep while the host is short of memory.
	urgentIdleTime = 3 * time.Second
	// maxWaitForScans is how long scans may put off the pausing of sandboxes.
	maxWaitForScans = time.Second
	// sleepBackoff is how long a guest is left alone after a sleep, whether that worked or not.
	sleepBackoff = 10 * time.Second
)

func (g *watched) needsScan(urgent bool) bool {
	interval := scanInterval
	if urgent {
		interval = urgentInterval
	} else if g.freed == nil {
		interval = min(max(interval, g.scannedAt.Sub(g.activeAt)), idleScanInterval)
	}
	return g.job == nil && !g.asleep && g.cost.PrivateBytes >= minScanned && time.Since(g.scannedAt) >= interval &&
		(g.freed != nil || g.cost.CPU-g.scannedCPU >= minScanCPU)
}

// beginScanLocked releases the pages that the last scan found free too, since a busy guest soon uses the others again. If urgent, it takes all.
func (m *Monitor) beginScanLocked(ctx context.Context, g *watched, urgent bool) {
	before := g.freed
	g.scannedCPU = g.cost.CPU
	m.beginLocked(ctx, g, m.scanners, func() {
		left := release(ctx, g.Guest, func(freed byterange.Set) byterange.Set {
			if urgent {
				return freed
			}
			return freed.Intersect(before)
		})
		cost := g.Cost()
		m.mu.Lock()
		defer m.mu.Unlock()
		g.freed, g.scannedAt, g.cost = left, time.Now(), cost
	})
}

// release gives back what choose picks of a guest's freed pages. It returns the freed pages that are worth another look.
func release(ctx context.Context, g Guest, choose func(freed byterange.Set) byterange.Set) byterange.Set {
	freed, err := g.Freed(ctx)
	if err != nil {
		slog.Debug("cannot find a guest's freed memory", "error", err)
	}
	for chosen := choose(freed); chosen.Bytes() >= minReleased; {
		batch := chosen.First(maxReleased)
		if err := g.Release(ctx, batch); err != nil {
			slog.Debug("cannot release a guest's freed memory", "error", err)
			break
		}
		chosen, freed = chosen.Subtract(batch), freed.Subtract(batch)
	}
	if freed.Bytes() < minReleased {
		return nil
	}
	return freed
}

// maySleep is also true for a sleeping guest whose timers have brought much of its memory back.
func (g *watched) maySleep(idleTime time.Duration) bool {
	return g.job == nil && time.Since(g.activeAt) >= idleTime && time.Since(g.sleptAt) >= min(idleTime, sleepBackoff) &&
		(!g.asleep || g.cost.PrivateBytes > g.restingBytes+minEvictedBytes)
}

func (m *Monitor) beginSleepLocked(ctx context.Context, g *watched) {
	ctx, g.wake = context.WithCancel(ctx)
	g.sleptAt = time.Now()
	m.beginLocked(ctx, g, m.sleepers, func() {
		if m.Reclaim { // or freed pages would be written to swap
			release(ctx, g.Guest, slices.Clone)
		}
		err := g.Sleep(ctx)
		cost := g.Cost()
		m.mu.Lock()
		defer m.mu.Unlock()
		g.asleep, g.restingBytes, g.cost = err == nil && ctx.Err() == nil, cost.PrivateBytes, cost
		if err != nil && ctx.Err() == nil && cost.PrivateBytes > 0 {
			slog.Warn("cannot put an idle sandbox to sleep", "error", err)
			g.activeAt = time.Now().Add(failureBackoff)
		}
	})
}

// Relieve tries to make so much memory available without pausing anything. It takes what guests have freed, and then
// puts the largest idle ones to sleep. It returns the bytes that the sleeps under way are expected to free.
func (m *Monitor) Relieve(ctx context.Context, availableMiB int) (expected int64) {
	if time.Since(*m.readAt.Load()) >= urgentInterval {
		m.read()
	}
	m.scanAll(ctx)
	room := int64(m.Host.Swap().FreeMiB) << 20
	missing := min(int64(availableMiB-m.Host.Memory().AvailableMiB)<<20, room)
	m.mu.Lock()
	defer m.mu.Unlock()
	guests := slices.SortedFunc(maps.Values(m.guests), func(a, b *watched) int { return cmp.Compare(b.cost.PrivateBytes, a.cost.PrivateBytes) })
	for _, g := range guests {
		if g.wake != nil && time.Since(g.sleptAt) < sleepBackoff {
			expected += g.cost.PrivateBytes
		}
	}
	for _, g := range guests {
		if expected < missing && g.cost.PrivateBytes > minEvictedBytes && g.maySleep(urgentIdleTime) {
			m.beginSleepLocked(ctx, g)
			expected += g.cost.PrivateBytes
		}
	}
	return min(expected, room)
}

func (m *Monitor) scanAll(ctx context.Context) {
	var scans []chan struct{}
	m.mu.Lock()
	for _, g := range m.guests {
		if m.Reclaim && g.needsScan(true) {
			m.beginScanLocked(ctx, g, true)
			scans = append(scans, g.job)
		}
	}
	m.mu.Unlock()
	limit := time.After(maxWaitForScans)
	for _, done := range scans {
		select {
		case <-done:
		case <-limit:
			return
		}
	}
}
