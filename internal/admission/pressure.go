package admission

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/pace"
)

const (
	// The host's memory is read at tensePoll once less than four times the floor is available.
	calmPoll, tensePoll = time.Second, 100 * time.Millisecond
	// minEvictedBytes is the least private memory that a sandbox is paused for.
	minEvictedBytes = 32 << 20
	// answerGrace is how long a guest may take to answer before others are paused in its place.
	answerGrace = time.Second
	// failureBackoff is how long a sandbox whose pause has failed is left alone.
	failureBackoff = time.Minute
)

// Candidate is a running sandbox that could be evicted.
type Candidate struct {
	ID           string
	PrivateBytes int64
}

// Evictor pauses sandboxes to free the host's memory, which is called evicting them, and resumes them.
type Evictor interface {
	Candidates() []Candidate
	// Evict returns once the sandbox's memory is free. It calls answered when the guest has frozen its processes.
	Evict(ctx context.Context, id string, answered func()) error
	// Evicted lists the sandboxes that wait to be resumed, the one that has waited longest first.
	Evicted() []string
	// Readmit resumes a sandbox that still waits, or fails with ErrFull.
	Readmit(ctx context.Context, id string) error
}

// relief is the state of RelievePressure.
type relief struct {
	evictor Evictor
	pauses  sync.WaitGroup

	mu       sync.Mutex
	attempts map[string]*attempt // by sandbox
	evicted  []string
}

// attempt is an eviction that is under way, or has failed lately.
type attempt struct {
	Candidate
	began    time.Time
	answered atomic.Bool
	failedAt time.Time // guarded by relief.mu
}

// promising reports whether the attempt can be expected to free its memory soon.
func (a *attempt) promising() bool {
	return a.failedAt.IsZero() && (a.answered.Load() || time.Since(a.began) < answerGrace)
}

// RelievePressure acts before the OOM killer would, until ctx ends. While the host has under twice its floor of memory
// available, the monitor frees what it can. Under half the floor the largest sandboxes are evicted, unless evictor is nil.
// They are resumed once there is twice the floor again.
func (c *Controller) RelievePressure(ctx context.Context, monitor *Monitor, evictor Evictor) {
	r := &relief{evictor: evictor, attempts: map[string]*attempt{}}
	if evictor != nil {
		r.evicted = evictor.Evicted()
	}
	defer r.pauses.Wait()
	for {
		host := c.Host.Memory()
		floor := c.floorMiB(host)
		var expected int64
		if host.AvailableMiB < 2*floor {
			expected = monitor.Relieve(ctx, 2*floor)
			host = c.Host.Memory()
		}
		if missing := int64(floor/2-host.AvailableMiB)<<20 - expected; missing > 0 && evictor != nil {
			r.free(ctx, missing)
		}
		readmitted := host.AvailableMiB >= 2*floor && r.readmitSome(ctx)
		poll := calmPoll
		if readmitted || host.AvailableMiB < 4*floor {
			poll = tensePoll
		}
		if !pace.Sleep(ctx, poll) {
			return
		}
	}
}

// free begins as many evictions as it takes, beyond those under way, to free so many bytes.
func (r *relief) free(ctx context.Context, bytes int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.attempts, func(_ string, a *attempt) bool {
		return !a.failedAt.IsZero() && time.Since(a.failedAt) > failureBackoff
	})
	workers := pace.BulkWorkers()
	for _, a := range r.attempts {
		if a.promising() {
			bytes -= a.PrivateBytes
			workers--
		}
	}
	if bytes <= 0 || workers <= 0 {
		return
	}
	candidates := r.evictor.Candidates()
	slices.SortFunc(candidates, func(a, b Candidate) int { return cmp.Compare(b.PrivateBytes, a.PrivateBytes) })
	for _, candidate := range candidates {
		if bytes <= 0 || workers <= 0 || candidate.PrivateBytes <= minEvictedBytes {
			return
		}
		if r.attempts[candidate.ID] != nil {
			continue
		}
		a := &attempt{Candidate: candidate, began: time.Now()}
		r.attempts[a.ID] = a
		bytes -= a.PrivateBytes
		workers--
		r.pauses.Go(func() { r.evict(ctx, a) })
	}
}

func (r *relief) evict(ctx context.Context, a *attempt) {
	err := r.evictor.Evict(ctx, a.ID, func() { a.answered.Store(true) })
	r.mu.Lock()
	defer r.mu.Unlock()
	if err != nil { // the pause has logged it
		a.failedAt = time.Now()
		return
	}
	delete(r.attempts, a.ID)
	r.evicted = append(r.evicted, a.ID)
}

// readmitSome resumes the sandboxes that have waited longest, and reports whether any found room.
// It takes only a few, because a resumed guest's memory comes back gradually.
func (r *relief) readmitSome(ctx context.Context) bool {
	r.mu.Lock()
	batch := slices.Clone(r.evicted[:min(len(r.evicted), pace.BackgroundWorkers())])
	r.mu.Unlock()
	noRoom := make([]bool, len(batch))
	var resumes sync.WaitGroup
	for i, id := range batch {
		resumes.Go(func() {
			err := r.evictor.Readmit(ctx, id)
			noRoom[i] = errors.Is(err, ErrFull)
			if err != nil && !noRoom[i] && ctx.Err() == nil {
				slog.Warn("cannot resume a sandbox that was paused for the host's memory", "sandbox_id", id, "error", err)
			}
		})
	}
	resumes.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.evicted = r.evicted[len(batch):]
	for i, id := range batch {
		if noRoom[i] { // it goes to the end, so that one team's full quota does not hold up the others
			r.evicted = append(r.evicted, id)
		}
	}
	return slices.Contains(noRoom, false)
}
