package imagecache

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"

	"agentenv/imagecache/bounded"
	"agentenv/imagecache/registry"
	"agentenv/imagecache/spans"
	"agentenv/internal/keyed"
)

const (
	// maxFetches bounds the range requests that one registry has at once.
	maxFetches = 16
	// maxDetour is the most spans that are unpacked only to reach a wanted one. Beyond it the layer is streamed instead.
	maxDetour = 4
	// maxRecent is how many fetched spans stay in memory, which keeps reads working when the disk has no room for them.
	maxRecent = 8
	// maxTries is how often a span that arrives with the wrong content is asked for.
	maxTries = 3
)

// spanFetch is the fetch of one span, which all its readers wait for.
type spanFetch struct {
	repo registry.Repository
	done chan struct{} // closed once data or err is set
	data []byte
	err  error
}

// spanFetcher reads the spans of registries' layers, from the cache if it has them. Concurrent readers of a span share one fetch.
type spanFetcher struct {
	cached     *bounded.Folder
	settings   *settings
	background *background
	// These bound the requests by registry, so that one that stalls holds up no other.
	rangeLimits, streamLimits keyed.Locks

	hits, misses atomic.Int64

	mu      sync.Mutex
	fetches map[string]*spanFetch   // by span file; those under way, and the recent ones
	recent  []string                // the span files of finished fetches, oldest first
	streams map[string]*layerStream // by layer key
}

func newSpanFetcher(cached *bounded.Folder, settings *settings, background *background) *spanFetcher {
	return &spanFetcher{cached: cached, settings: settings, background: background, fetches: map[string]*spanFetch{}, streams: map[string]*layerStream{}}
}

// read fills p from span i of a layer. If that has to be fetched, so are the missing spans that follow, up to last.
func (sf *spanFetcher) read(ctx context.Context, l *remoteLayer, i, last int, p []byte, off int) error {
	name := l.spanFile(i)
	counter := &sf.hits
	for {
		if sf.cached.Has(name) {
			err := readSpan(sf.cached, name, l.Spans[i].Size, p, off)
			if err == nil {
				counter.Add(1)
				return nil
			}
			if !errors.Is(err, fs.ErrNotExist) {
				slog.Warn("fetching a span again", "file", name, "error", err)
			}
			if err := sf.cached.Remove(name); err != nil {
				return err
			}
		}
		counter = &sf.misses
		data, err := sf.await(ctx, l, i, last)
		if data != nil || err != nil {
			counter.Add(1)
			copy(p, data[min(off, len(data)):])
			return err
		}
	}
}

// await returns the content of span i once it has been fetched, or nil if the cache has it.
func (sf *spanFetcher) await(ctx context.Context, l *remoteLayer, i, last int) ([]byte, error) {
	for {
		f, _ := sf.request(l, i, last)
		if f == nil {
			return nil, nil
		}
		select {
		case <-f.done:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		// If the fetch failed with another image's repository or login, try again with ours.
		if f.err == nil || f.repo == l.repo {
			return f.data, f.err
		}
	}
}

// request returns the fetch of span i, or nil if the span is cached. If it has to start one, that also covers the missing spans that follow, up to last.
func (sf *spanFetcher) request(l *remoteLayer, i, last int) (f *spanFetch, started bool) {
	sf.mu.Lock()
	defer sf.mu.Unlock()
	var run []*spanFetch
	for next := i; next <= last; next++ {
		name := l.spanFile(next)
		if sf.fetches[name] != nil || sf.cached.Has(name) {
			break
		}
		sf.fetches[name] = &spanFetch{repo: l.repo, done: make(chan struct{})}
		run = append(run, sf.fetches[name])
	}
	if run == nil {
		return sf.fetches[l.spanFile(i)], false
	}
	if i-l.Start(i) <= maxDetour && sf.settings.registries().HasRanges(l.repo) {
		sf.background.Go(func() { sf.fetchRange(l, i, run) })
	} else {
		sf.joinStreamLocked(l, i, run)
	}
	return run[0], true
}

// finish ends the fetch of span i, and wakes its readers.
func (sf *spanFetcher) finish(l *remoteLayer, i int, f *spanFetch, data []byte, err error) {
	sf.mu.Lock()
	f.data = data
	f.err = err
	if err == nil {
		sf.recent = append(sf.recent, l.spanFile(i))
	} else {
		delete(sf.fetches, l.spanFile(i))
	}
	sf.mu.Unlock()
	close(f.done)
	sf.trimRecent(maxRecent)
}

func (sf *spanFetcher) trimRecent(keep int) {
	sf.mu.Lock()
	defer sf.mu.Unlock()
	for len(sf.recent) > keep {
		delete(sf.fetches, sf.recent[0])
		sf.recent = sf.recent[1:]
	}
}

// fetchRange finishes run, the fetches of the spans from first on, with one request.
func (sf *spanFetcher) fetchRange(l *remoteLayer, first int, run []*spanFetch) {
	next, last := first, first+len(run)-1
	leave, err := sf.rangeLimits.Enter(sf.background.ctx, l.repo.RegistryStr(), maxFetches)
	if err == nil {
		defer leave()
		err = sf.download(l, l.Start(first), last, func(i int, data []byte) bool {
			if i == next {
				sf.finish(l, i, run[i-first], data, nil)
				next++
			}
			return true
		})
	}
	for ; next <= last; next++ {
		sf.finish(l, next, run[next-first], nil, err)
	}
}

// download fetches and verifies the spans from first to last. It offers each to the cache and then to visit, until that returns false.
func (sf *spanFetcher) download(l *remoteLayer, first, last int, visit func(int, []byte) bool) error {
	windows, err := os.Open(sf.cached.Path(layerStem(l.key) + windowsSuffix))
	if err != nil {
		return err
	}
	defer windows.Close()
	next, repo := first, l.repo
	unpack := func(blob io.Reader) error {
		reader, err := l.NewReader(blob, next, windows)
		if err != nil {
			return err
		}
		for more := true; more && next <= last; next++ {
			data, err := reader.Next()
			if err != nil {
				return err
			}
			_ = putSpan(sf.cached, l.spanFile(next), data) // if this fails, readers still get it from memory
			more = visit(next, data)
		}
		return nil
	}
	for range maxTries {
		next = l.Start(next)
		blob := sf.settings.registries().Open(sf.background.ctx, repo, l.Digest, l.Spans[next].Restart.At, l.Spans[last].End)
		err = unpack(blob)
		_ = blob.Close()
		if !errors.Is(err, spans.ErrMalformed) {
			return err
		}
		repo.Direct = true // a mirror may be at fault
	}
	return fmt.Errorf("the registry keeps sending wrong bytes for %s@%s: %w", repo.Name(), l.Digest, err)
}
