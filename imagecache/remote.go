package imagecache

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"sync"

	"agentenv/imagecache/bounded"
	"agentenv/imagecache/registry"
)

const (
	// A reader that has gone through this many spans in a row is taken to go on.
	sequentialAfter = 3
	maxAhead        = 32 << 20
)

// remoteLayer is a registry's layer, as one image reads it.
type remoteLayer struct {
	layerTable
	cache *Cache
	key   string
	repo  registry.Repository

	mu sync.Mutex
	// recent has the last spans read, each with how many before it were read in a row. Several guests may be reading at once.
	recent [32]struct{ span, streak int }
	next   int
}

func (c *Cache) openRemoteLayers(index imageIndex) (layers []content, err error) {
	repo, err := c.repositoryOf(index.Image)
	for _, key := range index.Layers {
		if err == nil {
			l := &remoteLayer{cache: c, key: key, repo: repo}
			l.layerTable, err = c.readTable(key)
			layers = append(layers, l)
		}
	}
	return layers, err
}

func (l *remoteLayer) size() int64           { return l.Size() }
func (l *remoteLayer) spanFile(i int) string { return spanFile(l.repo.Tenant, &l.Spans[i]) }

// enter notes a read of span i. It returns the length of the streak that this is part of, and whether it has made that longer.
func (l *remoteLayer) enter(i int) (streak int, grown bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range l.recent {
		if r.streak > 0 && r.span == i {
			return r.streak, false
		} else if r.span == i-1 {
			streak = max(streak, r.streak)
		}
	}
	l.next = (l.next + 1) % len(l.recent)
	l.recent[l.next].span, l.recent[l.next].streak = i, streak+1
	return streak + 1, true
}

// reach returns the last span that is within some bytes after span i.
func (l *remoteLayer) reach(i int, bytes int64) int {
	// More would evict what has been fetched and not yet read.
	bytes = min(bytes, maxAhead, l.cache.maxBytes()/bounded.PassingShare/4)
	for i+1 < len(l.Spans) && bytes >= int64(l.Spans[i+1].Size) {
		i, bytes = i+1, bytes-int64(l.Spans[i+1].Size)
	}
	return i
}

// readAhead fetches up to span last once less than half of that is left, so that requests are few and long.
func (l *remoteLayer) readAhead(i, last int) {
	for next := i + 1; next <= min(last, (i+last)/2+1); next++ {
		if _, begun := l.request(next, last); begun {
			return
		}
	}
}

func (l *remoteLayer) readAt(ctx context.Context, p []byte, off int64) error {
	for len(p) > 0 {
		i := l.Find(off)
		within := int(off - l.Spans[i].Offset)
		n := min(len(p), l.Spans[i].Size-within)
		streak, grown := l.enter(i)
		last := i
		if grown && streak >= sequentialAfter {
			last = l.reach(i, 4<<20<<min(streak-sequentialAfter, 8))
		}
		if err := l.readSpan(ctx, i, last, p[:n], within); err != nil {
			return err
		}
		l.cache.cached.Touch(l.spanFile(i), int64(within), int64(n), streak > sequentialAfter)
		l.readAhead(i, last)
		p, off = p[n:], off+int64(n)
	}
	return nil
}

// readSpan fills p from span i. If that has to be fetched, so are those up to last.
func (l *remoteLayer) readSpan(ctx context.Context, i, last int, p []byte, off int) error {
	c, name := l.cache, l.spanFile(i)
	for outcome := &c.hits; ; outcome = &c.misses {
		if c.cached.Has(name) {
			err := c.readSpan(name, l.Spans[i].Size, p, off)
			if err == nil {
				outcome.Add(1)
				return nil
			}
			if !errors.Is(err, fs.ErrNotExist) {
				slog.Warn("fetching a span again", "file", name, "error", err)
			}
			if err := c.cached.Remove(name); err != nil {
				return err
			}
		}
		data, err := l.await(ctx, i, last)
		if data != nil || err != nil {
			c.misses.Add(1)
			copy(p, data[min(off, len(data)):])
			return err
		}
	}
}

// await returns the content of span i once it has been fetched, or nil if the cache has it.
func (l *remoteLayer) await(ctx context.Context, i, last int) ([]byte, error) {
	for {
		f, _ := l.request(i, last)
		if f == nil {
			return nil, nil
		}
		select {
		case <-f.done:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		// Another image's fetch may have failed where ours would not.
		if f.err == nil || f.repo == l.repo {
			return f.data, f.err
		}
	}
}

// store returns once span i, which the caller holds, is in the cache and whole.
func (l *remoteLayer) store(ctx context.Context, i int) error {
	data, last := make([]byte, l.Spans[i].Size), l.reach(i, maxAhead)
	if err := l.readSpan(ctx, i, last, data, 0); err != nil {
		return err
	}
	l.readAhead(i, last)
	return l.cache.putSpan(l.spanFile(i), data)
}
