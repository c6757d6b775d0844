package imagecache

import (
	"context"
	"sync"

	"agentenv/imagecache/bounded"
	"agentenv/imagecache/registry"
)

const (
	// A read counts as sequential once it has gone through this many spans in a row.
	sequentialAfter = 3
	maxAhead        = 32 << 20
)

// remoteLayer is a registry's layer, as one image reads it. It detects sequential reads, and fetches ahead of them.
type remoteLayer struct {
	layerTable
	fetcher *spanFetcher
	key     string
	repo    registry.Repository

	mu sync.Mutex
	// recent has the last spans read, each with how many before it were read in a row. Several guests may be reading at once.
	recent [32]struct{ span, streak int }
	next   int
}

func (l *remoteLayer) size() int64           { return l.Size() }
func (l *remoteLayer) spanFile(i int) string { return spanFile(l.repo.Tenant, &l.Spans[i]) }

// noteRead records a read of span i. It returns how many spans in a row have been read up to this one, and whether this read added to them.
func (l *remoteLayer) noteRead(i int) (streak int, grown bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range l.recent {
		if r.streak > 0 && r.span == i {
			return r.streak, false
		}
		if r.span == i-1 {
			streak = max(streak, r.streak)
		}
	}
	l.next = (l.next + 1) % len(l.recent)
	l.recent[l.next].span = i
	l.recent[l.next].streak = streak + 1
	return streak + 1, true
}

// lastWithin returns the last span that ends within bytes of the end of span i.
func (l *remoteLayer) lastWithin(i int, bytes int64) int {
	// More would evict what has been fetched and not yet read.
	bytes = min(bytes, maxAhead, l.fetcher.settings.maxBytes()/bounded.PassingShare/4)
	for i+1 < len(l.Spans) && bytes >= int64(l.Spans[i+1].Size) {
		i++
		bytes -= int64(l.Spans[i].Size)
	}
	return i
}

// readAhead requests the spans up to last once one in the nearer half of them is missing, so that requests are few and long.
func (l *remoteLayer) readAhead(i, last int) {
	for next := i + 1; next <= min(last, (i+last)/2+1); next++ {
		if _, started := l.fetcher.request(l, next, last); started {
			return
		}
	}
}

func (l *remoteLayer) readAt(ctx context.Context, p []byte, off int64) error {
	for len(p) > 0 {
		i := l.Find(off)
		within := int(off - l.Spans[i].Offset)
		n := min(len(p), l.Spans[i].Size-within)
		streak, grown := l.noteRead(i)
		last := i
		if grown && streak >= sequentialAfter {
			last = l.lastWithin(i, 4<<20<<min(streak-sequentialAfter, 8))
		}
		if err := l.fetcher.read(ctx, l, i, last, p[:n], within); err != nil {
			return err
		}
		l.fetcher.cached.Touch(l.spanFile(i), int64(within), int64(n), streak > sequentialAfter)
		l.readAhead(i, last)
		p, off = p[n:], off+int64(n)
	}
	return nil
}

// store returns once span i, which the caller holds, is in the cache and whole.
func (l *remoteLayer) store(ctx context.Context, i int) error {
	data := make([]byte, l.Spans[i].Size)
	last := l.lastWithin(i, maxAhead)
	if err := l.fetcher.read(ctx, l, i, last, data, 0); err != nil {
		return err
	}
	l.readAhead(i, last)
	return putSpan(l.fetcher.cached, l.spanFile(i), data)
}
