package service

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/imagecache"
	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/sandbox"
	"agentenv/snapshots"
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
	Index  *sandbox.Index
	Cache  *build.Cache
	Jobs   *build.Jobs
	Images ImportLister

	byTeam sync.Map // of *gauge
}

// ImportLister is the part of the image service's client that lists the layers of imported images.
type ImportLister interface {
	Imported(ctx context.Context, id string) (imagecache.Contents, error)
}

// gauge has one team's last reading.
type gauge struct {
	reading sync.Mutex // held while one is taken
	last    atomic.Pointer[reading]
	// images has those that the last reading looked at, since an image never changes. It is guarded by reading.
	images map[string]imagecache.Contents

	mu      sync.Mutex
	charges []*charge
}

// charge is a capture that the last reading may lack. doneAt is zero until it is in the store.
type charge struct {
	bytes  int64
	doneAt time.Time
}

type reading struct {
	bytes int64
	// unsealed is the part of bytes that running sandboxes have written since their last captures.
	unsealed int64
	at       time.Time
	took     time.Duration
}

func (r *reading) fresh() bool {
	return r != nil && time.Since(r.at) < max(readingLife, restFactor*r.took)
}

func (m *Meter) gauge(team string) *gauge {
	entry, _ := m.byTeam.LoadOrStore(team, new(gauge))
	return entry.(*gauge)
}

// Charge implements admission.Config.Charge. It refuses only on a new reading, since the team may just have made room.
func (m *Meter) Charge(ctx context.Context, team string, bytes, limit int64) (done func(), captured int64, err error) {
	g := m.gauge(team)
	if _, err := m.Stored(ctx, team); err != nil {
		return nil, 0, err
	}
	if done, captured = g.charge(bytes, limit); done != nil {
		return done, captured, nil
	}
	g.reading.Lock()
	defer g.reading.Unlock()
	if _, err := m.read(ctx, g, team); err != nil {
		return nil, 0, err
	}
	done, captured = g.charge(bytes, limit)
	return done, captured, nil
}

func (g *gauge) charge(bytes, limit int64) (done func(), captured int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	last := g.last.Load()
	began := last.at.Add(-last.took)
	g.charges = slices.DeleteFunc(g.charges, func(c *charge) bool { return !c.doneAt.IsZero() && c.doneAt.Before(began) })
	captured = last.bytes - last.unsealed
	for _, c := range g.charges {
		captured += c.bytes
	}
	if captured+bytes > limit {
		return nil, captured
	}
	c := &charge{bytes: bytes}
	g.charges = append(g.charges, c)
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		c.doneAt = time.Now()
	}, captured
}

// Stored returns the disk space of a team's sandboxes, snapshots, templates and builds, beyond what is shared or only a cached image.
func (m *Meter) Stored(ctx context.Context, team string) (int64, error) {
	g := m.gauge(team)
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
	return m.read(ctx, g, team)
}

// read takes a new reading. The caller holds g.reading.
func (m *Meter) read(ctx context.Context, g *gauge, team string) (int64, error) {
	began := time.Now()
	bytes, unsealed, err := m.measure(ctx, g, team)
	if err == nil {
		now := time.Now()
		g.last.Store(&reading{bytes, unsealed, now, now.Sub(began)})
	}
	return bytes, err
}

func (m *Meter) measure(ctx context.Context, g *gauge, team string) (bytes, unsealed int64, err error) {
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
		if own = append(own, s.Snapshot, s.Fallback.Snapshot, s.Slot); s.ParentID != "" { // any other started from a template, which may be everybody's
			own = append(own, s.Start)
		}
	}
	own = append(own, m.Cache.Steps.SnapshotsOf(team)...)
	own = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(own))), func(id string) bool { return id == "" })
	// The store charges a layer to the first in the list that has it, so the team does not pay for those of free snapshots.
	shares, err := m.Cache.Store.Shares(ctx, append(free, own...))
	if err != nil {
		return 0, 0, err
	}
	if bytes, err = m.builtBytes(ctx, g, shares, len(free)); err != nil {
		return 0, 0, err
	}
	bytes += m.Jobs.UploadedBytes(team, templateIDs)
	for _, share := range shares[len(free):] {
		bytes += share.Bytes
		unsealed += share.Unsealed
	}
	return bytes, unsealed, nil
}

// builtBytes returns the size of the layers that only the team's builds have. The first free of the shares are not the team's.
func (m *Meter) builtBytes(ctx context.Context, g *gauge, shares []snapshots.Share, free int) (bytes int64, err error) {
	images, own, imported := map[string]imagecache.Contents{}, map[string]int64{}, map[string]bool{}
	for i, share := range shares {
		contents, known := images[share.Image]
		if !known {
			contents, known = g.images[share.Image]
		}
		if !known && share.Image != "" {
			if contents, err = m.Images.Imported(ctx, share.Image); errors.Is(err, fs.ErrNotExist) {
				continue
			} else if err != nil {
				return 0, err
			}
		}
		images[share.Image] = contents
		for _, layer := range contents.Layers {
			if !contents.Image.Built {
				imported[layer.DiffID] = true
			} else if i >= free {
				own[layer.DiffID] = layer.Size
			}
		}
	}
	g.images = images
	for diffID, size := range own {
		if !imported[diffID] {
			bytes += size
		}
	}
	return bytes, nil
}
