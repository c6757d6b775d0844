package templates

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/sandbox"
)

const (
	// measureLife is how long a measure is trusted, since a burst of creates would otherwise each take one.
	measureLife = time.Second
	// A team whose measure takes longer than quickMeasure gets its last one while the next is taken, for one part in measureShare of the time.
	quickMeasure = 50 * time.Millisecond
	measureShare = 20
	// staleMeasure is the age at which a measure is no longer good enough for that.
	staleMeasure = time.Minute
)

type measures struct{ byTeam sync.Map }

type measure struct {
	// taking is held while one is taken.
	taking sync.Mutex
	last   atomic.Pointer[measured]
}

type measured struct {
	bytes int64
	at    time.Time
	took  time.Duration
}

func (m *measured) fresh() bool {
	return m != nil && time.Since(m.at) < max(measureLife, measureShare*m.took)
}

func (m *measure) get(ctx context.Context, take func(context.Context) (int64, error)) (int64, error) {
	renew := func(ctx context.Context) (int64, error) {
		defer m.taking.Unlock()
		if last := m.last.Load(); last.fresh() {
			return last.bytes, nil
		}
		began := time.Now()
		bytes, err := take(ctx)
		if err == nil {
			m.last.Store(&measured{bytes, time.Now(), time.Since(began)})
		}
		return bytes, err
	}
	last := m.last.Load()
	if last == nil || last.took < quickMeasure || time.Since(last.at) > staleMeasure {
		m.taking.Lock()
		return renew(ctx)
	}
	if !last.fresh() && m.taking.TryLock() {
		go func() {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), staleMeasure)
			defer cancel()
			_, _ = renew(ctx) // a failure that lasts reaches a caller once the last measure is stale
		}()
	}
	return last.bytes, nil
}

// Stored measures the disk space of a team's sandboxes, snapshots, templates and builds, beyond what is shared or only a cached image.
func (c *Catalog) Stored(ctx context.Context, team string) (int64, error) {
	entry, _ := c.measures.byTeam.LoadOrStore(team, new(measure))
	return entry.(*measure).get(ctx, func(ctx context.Context) (int64, error) { return c.measure(ctx, team) })
}

func (c *Catalog) measure(ctx context.Context, team string) (int64, error) {
	var free, own []string
	templateIDs := map[string]bool{}
	for _, s := range c.spares() {
		free = append(free, s.snapshot)
	}
	for _, t := range c.List(auth.Caller{Team: team}) {
		for _, b := range t.Builds {
			if t.Team == team {
				own, templateIDs[t.ID] = append(own, b.Snapshot), true
			} else {
				free = append(free, b.Snapshot)
			}
		}
	}
	for _, s := range c.sandboxes.ListWithLost(func(s *sandbox.Sandbox) bool { return s.Team == team }) {
		own = append(own, s.Snapshot, s.Fallback.Snapshot, s.Slot)
	}
	steps, bytes := c.Builder.storedBy(team, templateIDs)
	// What is listed first takes the layers that it has in common with the rest.
	shares, err := c.launcher.Shares(ctx, append(free, distinct(append(own, steps...))...))
	if err != nil {
		return 0, err
	}
	for _, share := range shares[len(free):] {
		bytes += share.Bytes
	}
	return bytes, nil
}

func distinct(ids []string) (once []string) {
	seen := map[string]bool{"": true}
	for _, id := range ids {
		if !seen[id] {
			seen[id], once = true, append(once, id)
		}
	}
	return once
}

// storedBy returns a team's cached steps, and the size of its uploads.
func (b *Builder) storedBy(team string, templateIDs map[string]bool) (steps []string, uploaded int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, j := range b.jobs {
		templateIDs[j.TemplateID] = templateIDs[j.TemplateID] || j.Team == team
	}
	b.steps.mu.Lock()
	defer b.steps.mu.Unlock()
	for _, s := range b.steps.byKey {
		if s.Team == team {
			steps = append(steps, s.Snapshot)
		}
	}
	b.uploads.mu.Lock()
	defer b.uploads.mu.Unlock()
	for name, f := range b.uploads.files {
		if parts := strings.Split(name, "-"); len(parts) > 1 && templateIDs[parts[1]] {
			uploaded += f.size
		}
	}
	return steps, uploaded
}
