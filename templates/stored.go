package templates

import (
	"context"
	"strings"
	"sync"
	"time"

	"agentenv/auth"
	"agentenv/sandbox"
)

// measureLife is how long a measure is trusted, since a burst of creates would otherwise each take one.
const measureLife = time.Second

type measures struct{ byTeam sync.Map }

type measure struct {
	mu    sync.Mutex
	bytes int64
	at    time.Time
}

// Stored measures the disk space of a team's sandboxes, snapshots, templates and builds, beyond what is shared or only a cached image.
func (c *Catalog) Stored(ctx context.Context, team string) (int64, error) {
	entry, _ := c.measures.byTeam.LoadOrStore(team, new(measure))
	m := entry.(*measure)
	m.mu.Lock()
	defer m.mu.Unlock()
	if time.Since(m.at) < measureLife {
		return m.bytes, nil
	}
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
	m.bytes, m.at = bytes, time.Now()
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
