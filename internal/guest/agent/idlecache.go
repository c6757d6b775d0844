package agent

import (
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"agentenv/internal/guest"
)

const (
	// A guest is idle while it uses less than idlePercent of one CPU. Its cache is left alone for the first cacheIdleTime of that.
	idlePercent   = 5
	cacheIdleTime = time.Minute
	// keptCache is how much of the inactive cache stays, and cacheStep the most that is freed after one sample.
	keptCache, cacheStep = 64 << 20, 64 << 20
)

// idleCache frees the page cache that an idle guest has not used lately, so that the host can take those pages back.
type idleCache struct {
	// cgroup is the top one, which covers the files that the agent has written too.
	cgroup  *os.Root
	idleFor time.Duration
	// latest is the size of the cache at the last sample, and inherited what it was at the last restore.
	latest, inherited atomic.Uint64
}

// restored notes that the present cache is now part of a snapshot, where it costs the host nothing.
func (c *idleCache) restored() { c.inherited.Store(c.latest.Load()) }

func (c *idleCache) after(s guest.Sample) {
	c.latest.Store(s.MemCache)
	c.idleFor += sampleInterval
	if s.CPUUsedPct*float64(s.CPUs) >= idlePercent {
		c.idleFor = 0
	}
	// The kernel frees the oldest pages first, which are the inherited ones. That pays only if they are the smaller part.
	if inherited := c.inherited.Load(); c.idleFor < cacheIdleTime || s.MemCache < inherited+max(inherited, keptCache) {
		return
	}
	if excess := counter(c.cgroup, "memory.stat", "inactive_file") - keptCache; excess >= cacheStep/16 {
		_ = c.cgroup.WriteFile("memory.reclaim", fmt.Append(nil, min(excess, cacheStep), " swappiness=0"), 0) // fails if it frees less
	}
}
