package admission

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"agentenv/internal/byterange"
	"agentenv/internal/pace"
	"agentenv/vmunit"
)

const (
	monitorInterval = time.Second
	// An idle guest uses, or waits for, at most one part in idleShare of a CPU, in bursts of up to idleBurst.
	idleShare, idleBurst = 20, 200 * time.Millisecond
)

// Guest is a running sandbox, as a Monitor sees it. A sandbox that is resumed becomes another Guest, and equal values are the same one.
type Guest interface {
	Team() string
	Cost() vmunit.Cost
	// UsedAt is when a client's request last came for it.
	UsedAt() time.Time
	// Freed estimates which of the host's pages it has freed. Release gives back those of some pages that are free.
	Freed(context.Context) (byterange.Set, error)
	Release(context.Context, byterange.Set) error
	// Sleep moves its own pages to swap.
	Sleep(context.Context) error
	SetCPUWeight(ctx context.Context, weight int) error
}

// MonitorConfig is what a Monitor works with.
type MonitorConfig struct {
	Host   Host
	Guests func() []Guest
	// Reclaim takes back the memory that guests have freed.
	Reclaim bool
	// SleepAfter is how long a guest is idle before it sleeps. With zero it sleeps only when the host is short of memory.
	SleepAfter time.Duration
}

// Monitor watches what guests use. It takes back the memory that they have freed, puts idle ones to sleep, and shares the CPUs among teams.
type Monitor struct {
	MonitorConfig
	jobs   sync.WaitGroup
	readAt atomic.Pointer[time.Time]
	// weighing is held while weights are set.
	weighing sync.Mutex
	// Sleeps wait for the disk, so they have workers of their own.
	scanners, sleepers *semaphore.Weighted

	mu     sync.Mutex
	guests map[Guest]*watched
}

// watched is what a Monitor knows of a guest. Monitor.mu guards it.
type watched struct {
	Guest
	cost vmunit.Cost
	// demand is the time that it had run or waited for a CPU at readAt, and excess is how far that has lately been over its idle share.
	demand, excess time.Duration
	readAt         time.Time
	busy           bool
	activeAt       time.Time // when it was last busy or used
	// weight is its weight for the CPUs, or zero if that is not known.
	weight int

	// job is closed when the scan or the sleep that is under way has ended. It is nil if there is none.
	job chan struct{}
	// freed is what the last scan found and left, at scannedAt, when the guest had run for scannedCPU.
	freed      byterange.Set
	scannedAt  time.Time
	scannedCPU time.Duration
	// wake ends the sleep that is under way, if there is one.
	wake context.CancelFunc
	// sleptAt is when its last sleep began, and restingBytes the RAM that it had left after that.
	sleptAt      time.Time
	restingBytes int64
	asleep       bool
}

// NewMonitor returns a monitor that does nothing until Run.
func NewMonitor(config MonitorConfig) *Monitor {
	workers := int64(max(2, runtime.NumCPU()/4))
	return &Monitor{MonitorConfig: config, scanners: semaphore.NewWeighted(workers), sleepers: semaphore.NewWeighted(workers)}
}

// Run returns when ctx ends. relieve runs beside it, and may call Relieve.
func (m *Monitor) Run(ctx context.Context, relieve func()) {
	defer m.jobs.Wait()
	m.read()
	m.jobs.Go(relieve)
	for pace.Sleep(ctx, monitorInterval) {
		m.read()
		sleeps := m.SleepAfter > 0 && m.Host.Swap().FreeMiB > 0
		m.mu.Lock()
		m.shareCPUsLocked(ctx)
		for _, g := range m.guests {
			if sleeps && g.maySleep(m.SleepAfter) {
				m.beginSleepLocked(ctx, g)
			} else if m.Reclaim && g.needsScan(false) {
				m.beginScanLocked(ctx, g, false)
			}
		}
		m.mu.Unlock()
	}
}

// read brings the list of guests and their figures up to date.
func (m *Monitor) read() {
	costs := map[Guest]vmunit.Cost{}
	for _, guest := range m.Guests() {
		costs[guest] = guest.Cost()
	}
	now := time.Now()
	m.readAt.Store(&now)
	m.mu.Lock()
	defer m.mu.Unlock()
	guests := make(map[Guest]*watched, len(costs))
	for guest, cost := range costs {
		g := m.guests[guest]
		if g == nil {
			g = &watched{Guest: guest, demand: cost.CPU + cost.Waited, readAt: now, activeAt: now}
			if m.guests != nil { // an earlier process may have changed the weights of those that were there at the start
				g.weight = vmunit.DefaultCPUWeight
			}
		}
		g.update(cost, now)
		guests[guest] = g
	}
	m.guests = guests
}

func (g *watched) update(cost vmunit.Cost, now time.Time) {
	excess := g.excess + cost.CPU + cost.Waited - g.demand - now.Sub(g.readAt)/idleShare
	g.busy, g.excess = excess > idleBurst, min(max(excess, 0), idleBurst)
	g.cost, g.demand, g.readAt = cost, cost.CPU+cost.Waited, now
	if g.busy {
		g.activeAt = now
	}
	if used := g.UsedAt(); used.After(g.activeAt) {
		g.activeAt = used
	}
	if g.activeAt.After(g.sleptAt) {
		g.asleep = false
		if g.wake != nil {
			g.wake()
		}
	}
}

// Asleep reports whether a guest has been put to sleep, and has been neither used nor busy since.
func (m *Monitor) Asleep(guest Guest) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	g := m.guests[guest]
	return g != nil && g.asleep && !guest.UsedAt().After(g.sleptAt)
}

// beginLocked runs work in the background as a guest's only job, once it has one of the workers.
func (m *Monitor) beginLocked(ctx context.Context, g *watched, workers *semaphore.Weighted, work func()) {
	done := make(chan struct{})
	g.job = done
	m.jobs.Go(func() {
		defer close(done)
		if workers.Acquire(ctx, 1) == nil {
			work()
			workers.Release(1)
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		if g.wake != nil {
			g.wake()
		}
		g.job, g.wake = nil, nil
	})
}
