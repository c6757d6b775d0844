package sandbox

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
)

const (
	// The host's memory is looked at more often once it is within four times the floor.
	calmPoll, tensePoll = time.Second, 100 * time.Millisecond
	// worthPausing is the least memory of its own that a sandbox is paused for.
	worthPausing = 32 << 20
	// answerGrace is how long a guest may take to answer before others are paused in its place.
	answerGrace = time.Second
	// failedRest is how long a sandbox whose pause has failed is left alone.
	failedRest = time.Minute
)

// relief is the state of RelievePressure.
type relief struct {
	*Manager
	pauses sync.WaitGroup

	mu       sync.Mutex
	attempts map[string]*attempt // by sandbox
	shed     []string            // the sandboxes to take back, the one that has waited longest first
}

// attempt is a pause for the host's memory that is under way, or has failed lately.
type attempt struct {
	id       string
	vm       machine
	bytes    int64
	began    time.Time
	answered atomic.Bool
	failed   time.Time // guarded by relief.mu
}

// promising reports whether the attempt can be expected to free its memory soon.
func (a *attempt) promising() bool {
	return a.failed.IsZero() && (a.answered.Load() || time.Since(a.began) < answerGrace)
}

func wasShed(s *Sandbox) bool { return s.Pause.Pressure && s.interrupted() }

// RelievePressure pauses the largest sandboxes while the host has under half its floor of memory available, before the OOM
// killer would act, and resumes them once it has twice the floor. Traffic resumes one sooner. It returns when ctx ends.
func (m *Manager) RelievePressure(ctx context.Context) {
	r := &relief{Manager: m, attempts: map[string]*attempt{}}
	defer r.pauses.Wait()
	earlier := m.List(wasShed)
	slices.SortFunc(earlier, func(a, b Sandbox) int { return a.EndAt.Compare(b.EndAt) })
	for _, s := range earlier {
		r.shed = append(r.shed, s.ID)
	}
	for {
		host := m.admission.memory()
		floor, wait := m.admission.floorMiB(host), calmPoll
		if host.AvailableMiB < floor/2 {
			r.free(ctx, int64(floor/2-host.AvailableMiB)<<20)
		}
		tookBack := host.AvailableMiB >= 2*floor && r.takeBack(ctx)
		if tookBack || host.AvailableMiB < 4*floor {
			wait = tensePoll
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return
		}
	}
}

// free begins as many pauses as it takes, beyond those under way, to free so many bytes.
func (r *relief) free(ctx context.Context, bytes int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.attempts, func(_ string, a *attempt) bool { return !a.failed.IsZero() && time.Since(a.failed) > failedRest })
	workers := bulkWorkers()
	for _, a := range r.attempts {
		if a.promising() {
			bytes, workers = bytes-a.bytes, workers-1
		}
	}
	if bytes <= 0 || workers <= 0 {
		return
	}
	for _, a := range r.candidates() {
		if bytes > 0 && workers > 0 && r.attempts[a.id] == nil {
			a.began, r.attempts[a.id] = time.Now(), a
			bytes, workers = bytes-a.bytes, workers-1
			r.pauses.Go(func() { r.try(ctx, a) })
		}
	}
}

// candidates lists the sandboxes that are worth pausing and in no other operation, those with the most memory of their own first.
func (m *Manager) candidates() (list []*attempt) {
	m.mu.RLock()
	for e := range m.running {
		if len(e.turn) == 0 {
			list = append(list, &attempt{id: e.record.ID, vm: e.vm})
		}
	}
	m.mu.RUnlock()
	for _, a := range list {
		a.bytes = a.vm.PrivateBytes()
	}
	list = slices.DeleteFunc(list, func(a *attempt) bool { return a.bytes <= worthPausing })
	slices.SortFunc(list, func(a, b *attempt) int { return cmp.Compare(b.bytes, a.bytes) })
	return list
}

func (r *relief) try(ctx context.Context, a *attempt) {
	// A guest that does not answer is left running, since nobody asked for a pause that may never be resumed.
	err := r.Pause(ctx, a.id, PauseOptions{RequireAnswer: true, interrupt: true, pressure: true, answered: func() { a.answered.Store(true) }})
	if err == nil {
		<-a.vm.Released()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if err != nil { // Pause has logged it
		a.failed = time.Now()
		return
	}
	delete(r.attempts, a.id)
	r.shed = append(r.shed, a.id)
}

// takeBack resumes the sandboxes that have waited longest, and reports whether any found room.
// It takes only a few, because a resumed guest's memory comes back gradually.
func (r *relief) takeBack(ctx context.Context) bool {
	r.mu.Lock()
	batch := slices.Clone(r.shed[:min(len(r.shed), backgroundWorkers())])
	r.mu.Unlock()
	noRoom := make([]bool, len(batch))
	var resumes sync.WaitGroup
	for i, id := range batch {
		resumes.Go(func() {
			err := r.resumeShed(ctx, id)
			noRoom[i] = errors.Is(err, ErrFull)
			if err != nil && !noRoom[i] && !errors.Is(err, ErrNotFound) && ctx.Err() == nil {
				slog.Warn("cannot resume a sandbox that was paused for the host's memory", "sandbox_id", id, "error", err)
			}
		})
	}
	resumes.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.shed = r.shed[len(batch):]
	for i, id := range batch {
		if noRoom[i] { // at the end, so that one team's full quota does not hold up the others
			r.shed = append(r.shed, id)
		}
	}
	return slices.Contains(noRoom, false)
}

func (m *Manager) resumeShed(ctx context.Context, id string) error {
	return m.during(ctx, id, func(ctx context.Context, e *entry) error {
		if !wasShed(&e.record) {
			return nil
		}
		err := m.resume(ctx, e, ConnectOptions{Timeout: e.record.Pause.Remaining, impatient: true})
		if err != nil && !errors.Is(err, ErrFull) { // it is not tried again unasked
			err = errors.Join(err, m.commit(e, configure, nil, func(s *Sandbox) { s.Pause.Pressure = false }))
		}
		return err
	})
}

// HasSpareMemory reports whether the host can afford VMs that nobody has asked for yet.
func (m *Manager) HasSpareMemory() bool {
	host := m.admission.memory()
	return host.AvailableMiB >= 2*m.admission.floorMiB(host)
}
