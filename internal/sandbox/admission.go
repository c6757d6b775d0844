package sandbox

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"agentenv/internal/auth"
)

// Limits decide when the host is full.
type Limits struct {
	// MaxRunning bounds the sandboxes that run at once. Paused ones do not count.
	MaxRunning int
	// MaxVCPUs bounds their CPUs together. Zero is no bound.
	MaxVCPUs int
	// Quota, if set, returns a team's.
	Quota func(team string) auth.Quota
	// No sandbox starts while the host has less available memory than this, or the filesystem of DataDir less free space.
	MinFreeMemoryMiB, MinFreeDiskMiB int
	DataDir                          string
	// MemoryOvercommit bounds the RAM of all running guests, as a multiple of the host's. Zero is no bound.
	MemoryOvercommit float64
	// Queue is how long a start waits for room before it is refused.
	Queue time.Duration
	// Peers is nil on a host that is on its own.
	Peers Peers
}

// admission counts the sandboxes that run or are starting.
type admission struct {
	Limits
	memory func() Memory
	// reserve is the disk space that is kept for pauses.
	reserve atomic.Int64

	// stored measures a team's use of the disk.
	stored func(ctx context.Context, team string) (int64, error)

	mu     sync.Mutex
	all    Load
	byTeam map[string]Load

	queue queue
}

// Load is what runs.
type Load struct {
	Sandboxes int `json:"sandboxes"`
	VCPUs     int `json:"vcpus"`
	MemoryMiB int `json:"memoryMiB"`
}

// Load is what a sandbox of this shape counts as while it runs.
func (s Shape) Load() Load { return Load{1, s.VCPUs, s.MemoryMiB} }

// Plus adds another load, or with -1 takes it away.
func (l Load) Plus(sign int, other Load) Load {
	return Load{l.Sandboxes + sign*other.Sandboxes, l.VCPUs + sign*other.VCPUs, l.MemoryMiB + sign*other.MemoryMiB}
}

// exceeds names the part of a quota that the load is over, if any.
func (l Load) exceeds(q auth.Quota) string {
	for _, part := range []struct {
		used, limit int
		unit        string
	}{{l.Sandboxes, q.Sandboxes, "running sandboxes"}, {l.VCPUs, q.VCPUs, "CPUs"}, {l.MemoryMiB, q.MemoryMiB, "MiB of memory"}} {
		if part.limit > 0 && part.used > part.limit {
			return fmt.Sprintf("%d %s", part.limit, part.unit)
		}
	}
	return ""
}

func (a *admission) quota(team string) auth.Quota {
	if a.Quota == nil {
		return auth.Quota{}
	}
	return a.Quota(team)
}

// Harnesses look for these words, and then wait for room instead of failing.
const fullWords = "you have reached the maximum number of concurrent sandboxes"

// floorMiB is the available memory below which nothing starts. It grows with the host, since a large one can fill faster.
func (a *admission) floorMiB(host Memory) int { return max(a.MinFreeMemoryMiB, host.TotalMiB/16) }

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

// RoomFor refuses a file that would eat into what sandboxes need of the disk, or that its team may not store.
func (m *Manager) RoomFor(ctx context.Context, team string, bytes int64) error {
	if shortage := m.admission.diskShortage(int(bytes >> 20)); shortage != "" {
		return fmt.Errorf("%w: %s", syscall.ENOSPC, shortage)
	}
	return m.admission.checkStored(ctx, team, bytes)
}

// MeasureStoredWith must be called before any operation, if there are quotas.
func (m *Manager) MeasureStoredWith(stored func(ctx context.Context, team string) (int64, error)) {
	m.admission.stored = stored
}

func (a *admission) checkStored(ctx context.Context, team string, more int64) error {
	limit := int64(a.quota(team).StoredMiB)
	if limit == 0 {
		return nil
	}
	stored, err := a.stored(ctx, team)
	if err == nil && stored+more >= limit<<20 {
		err = fmt.Errorf("%w of %d MiB stored: it has %d; kill sandboxes, or delete snapshots and templates", ErrQuota, limit, stored>>20)
	}
	return err
}

// demand is a VM that a team wants to start, in place of one of the load less.
type demand struct {
	team     string
	vm, less Load
}

// admit counts a VM, after waiting up to patience for room. It is to replace one of the load less.
func (a *admission) admit(ctx context.Context, team string, vm, less Load, patience time.Duration) error {
	if over := vm.exceeds(a.quota(team)); over != "" {
		return fmt.Errorf("a sandbox of this size is %w of %s", ErrQuota, over)
	}
	d := demand{team, vm, less}
	if patience > 0 && vm != less {
		if a.queue.empty() && a.tryAdmit(d, a.resources()) == "" {
			return nil
		}
		if a.wait(ctx, d, patience) {
			return nil
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	if reason := a.tryAdmit(d, a.resources()); reason != "" {
		return fmt.Errorf("%w: %s %s", ErrFull, fullWords, reason)
	}
	return nil
}

// resources is a reading of the host's memory and disk.
type resources struct {
	Memory
	diskShortage string
}

func (a *admission) resources() resources { return resources{a.memory(), a.diskShortage(0)} }

// full reports whether no further VM fits, whatever its size and team.
func (a *admission) full(host resources) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return host.diskShortage != "" || host.AvailableMiB < a.floorMiB(host.Memory) || a.all.Sandboxes >= a.MaxRunning
}

// tryAdmit counts a VM, or says why there is no room for it.
func (a *admission) tryAdmit(d demand, host resources) (refusal string) {
	quota, elsewhere, floor := a.quota(d.team), a.Peers.LoadElsewhere(d.team), a.floorMiB(host.Memory)
	a.mu.Lock()
	defer a.mu.Unlock()
	all := a.all.Plus(1, d.vm).Plus(-1, d.less)
	over := a.byTeam[d.team].Plus(1, elsewhere).Plus(1, d.vm).Plus(-1, d.less).exceeds(quota)
	switch {
	case d.vm == d.less:
	case over != "":
		return fmt.Sprintf("for the team's quota of %s; pause or kill some", over)
	case host.diskShortage != "":
		return "for its disk: " + host.diskShortage
	case host.AvailableMiB < floor:
		return fmt.Sprintf("for its memory: %d MiB are available, and limits.min_free_memory_mib or a 16th of the host keeps %d free", host.AvailableMiB, floor)
	case all.Sandboxes > a.MaxRunning:
		return fmt.Sprintf("(%d); pause or kill some, or raise limits.max_running", a.MaxRunning)
	case a.MaxVCPUs != 0 && all.VCPUs > a.MaxVCPUs:
		return fmt.Sprintf("for its CPUs: guests would have %d, and limits.max_vcpus is %d", all.VCPUs, a.MaxVCPUs)
	case a.MemoryOvercommit != 0 && float64(all.MemoryMiB) > a.MemoryOvercommit*float64(host.TotalMiB):
		return fmt.Sprintf("for its memory: guests would have %d MiB, and limits.memory_overcommit allows %g times the host's %d", all.MemoryMiB, a.MemoryOvercommit, host.TotalMiB)
	}
	a.all, a.byTeam[d.team] = a.all.Plus(1, d.vm), a.byTeam[d.team].Plus(1, d.vm)
	return ""
}

// add counts a VM that was not admitted here, or with -1 one that has stopped.
func (a *admission) add(sign int, team string, vm Load) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.all, a.byTeam[team] = a.all.Plus(sign, vm), a.byTeam[team].Plus(sign, vm)
	if sign < 0 {
		a.queue.wake()
	}
}

// Load returns what a team runs.
func (m *Manager) Load(team string) Load {
	m.admission.mu.Lock()
	defer m.admission.mu.Unlock()
	return m.admission.byTeam[team]
}

// Admit counts a VM that is no sandbox against the limits, until release is called.
func (m *Manager) Admit(ctx context.Context, team string, shape Shape) (release func(), err error) {
	if err = m.admission.checkStored(ctx, team, 0); err == nil {
		err = m.admission.admit(ctx, team, shape.Load(), Load{}, m.admission.Queue)
	}
	return func() { m.admission.add(-1, team, shape.Load()) }, err
}
