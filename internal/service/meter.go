package service

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/sandbox"
)

const (
	// readingLife is how long a reading is trusted, since a burst of creates would otherwise each take one.
	readingLife = time.Second
	// If a reading takes longer than slowReading, callers get the last one while the next is taken in the background.
	slowReading = 50 * time.Millisecond
	// A reading is trusted for at least restFactor times as long as it took.
	restFactor = 20
	// staleReading is the age at which callers wait for a new reading, however slow.
	staleReading = time.Minute
)

// Meter measures the disk space that teams use.
type Meter struct {
	Index *sandbox.Index
	Cache *build.Cache
	Jobs  *build.Jobs

	byTeam sync.Map // of *gauge
}

// gauge has one team's last reading.
type gauge struct {
	reading sync.Mutex // held while one is taken
	last    atomic.Pointer[reading]
}

type reading struct {
	bytes int64
	at    time.Time
	took  time.Duration
}

func (r *reading) fresh() bool {
	return r != nil && time.Since(r.at) < max(readingLife, restFactor*r.took)
}

// Stored returns the disk space of a team's sandboxes, snapshots, templates and builds, beyond what is shared or only a cached image.
func (m *Meter) Stored(ctx context.Context, team string) (int64, error) {
	entry, _ := m.byTeam.LoadOrStore(team, new(gauge))
	g := entry.(*gauge)
	last := g.last.Load()
	if last == nil || last.took < slowReading || time.Since(last.at) > staleReading {
		g.reading.Lock()
		defer g.reading.Unlock()
		return m.refresh(ctx, g, team)
	}
	if !last.fresh() && g.reading.TryLock() {
		go func() {
			defer g.reading.Unlock()
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), staleReading)
			defer cancel()
			_, _ = m.refresh(ctx, g, team) // a failure that lasts reaches a caller once the last reading is stale
		}()
	}
	return last.bytes, nil
}

func (m *Meter) refresh(ctx context.Context, g *gauge, team string) (int64, error) {
	if last := g.last.Load(); last.fresh() {
		return last.bytes, nil
	}
	began := time.Now()
	bytes, err := m.measure(ctx, team)
	if err == nil {
		g.last.Store(&reading{bytes, time.Now(), time.Since(began)})
	}
	return bytes, err
}

func (m *Meter) measure(ctx context.Context, team string) (int64, error) {
	free, own := m.Cache.Snapshots(), []string{}
	templateIDs := map[string]bool{}
	for _, t := range m.Cache.Catalog.List(auth.Caller{Team: team}) {
		if t.Team == team {
			own = append(own, t.Snapshots()...)
			templateIDs[t.ID] = true
		} else {
			free = append(free, t.Snapshots()...)
		}
	}
	for s := range m.Index.Select(sandbox.Query{Team: team}) {
		own = append(own, s.Snapshot, s.Fallback.Snapshot, s.Slot)
	}
	own = append(own, m.Cache.Steps.SnapshotsOf(team)...)
	own = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(own))), func(id string) bool { return id == "" })
	// The store charges a layer to the first in the list that has it, so the team does not pay for those of free snapshots.
	shares, err := m.Cache.Store.Shares(ctx, append(free, own...))
	if err != nil {
		return 0, err
	}
	bytes := m.Jobs.UploadedBytes(team, templateIDs)
	for _, share := range shares[len(free):] {
		bytes += share.Bytes
	}
	return bytes, nil
}
