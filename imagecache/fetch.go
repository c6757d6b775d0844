package imagecache

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"agentenv/imagecache/registry"
	"agentenv/imagecache/spans"
)

const (
	// maxFetches bounds the requests for spans that one registry has at once.
	maxFetches = 16
	// maxDetour is how many spans are unpacked only to reach another, before a layer counts as having no ranges.
	maxDetour = 4
	// maxLanded is how many fetched spans stay in memory, which keeps reads working when the disk has no room for them.
	maxLanded = 8
	// maxTries is for a span that arrives with the wrong content.
	maxTries = 3
)

// flight is the fetch of one span, which all its readers wait for.
type flight struct {
	repo registry.Repository
	done chan struct{}
	data []byte
	err  error
}

type flights struct {
	mu     sync.Mutex
	byName map[string]*flight
	landed []string
	sweeps map[string]*sweep // by layer
}

func (fs *flights) forgetLanded(keep int) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	for ; len(fs.landed) > keep; fs.landed = fs.landed[1:] {
		delete(fs.byName, fs.landed[0])
	}
}

// request returns the flight of span i, or nil if that is cached. One that it begins takes the missing spans that follow, up to last.
func (l *remoteLayer) request(i, last int) (f *flight, begun bool) {
	c := l.cache
	c.flights.mu.Lock()
	defer c.flights.mu.Unlock()
	ranged := i-l.Start(i) <= maxDetour && c.registries.Load().HasRanges(l.repo)
	var run []*flight
	for next := i; next <= last && c.flights.byName[l.spanFile(next)] == nil && !c.cached.Has(l.spanFile(next)); next++ {
		run = append(run, &flight{repo: l.repo, done: make(chan struct{})})
		c.flights.byName[l.spanFile(next)] = run[next-i]
	}
	switch {
	case run == nil:
		return c.flights.byName[l.spanFile(i)], false
	case ranged:
		c.work.Go(func() { l.fetch(i, run) })
	default:
		l.joinSweepLocked(i, run)
	}
	return run[0], true
}

// land ends the flight of span i.
func (l *remoteLayer) land(i int, f *flight, data []byte, err error) {
	fs := &l.cache.flights
	fs.mu.Lock()
	if f.data, f.err = data, err; err == nil {
		fs.landed = append(fs.landed, l.spanFile(i))
	} else {
		delete(fs.byName, l.spanFile(i))
	}
	fs.mu.Unlock()
	close(f.done)
	fs.forgetLanded(maxLanded)
}

// fetch gets the spans from first on, one for each flight, with one request.
func (l *remoteLayer) fetch(first int, run []*flight) {
	next, last := first, first+len(run)-1
	leave, err := l.cache.gates.Enter(l.cache.life, "fetch "+l.repo.RegistryStr(), maxFetches)
	if err == nil {
		defer leave()
		err = l.stream(l.Start(first), last, func(i int, data []byte) bool {
			if i == next {
				l.land(i, run[i-first], data, nil)
				next++
			}
			return true
		})
	}
	for ; next <= last; next++ {
		l.land(next, run[next-first], nil, err)
	}
}

// stream fetches and checks the spans from first, which has a restart, to last. It offers each to the cache, then to visit, until that returns false.
func (l *remoteLayer) stream(first, last int, visit func(int, []byte) bool) error {
	windows, err := os.Open(l.cache.cached.Path(layerStem(l.key) + windowsSuffix))
	if err != nil {
		return err
	}
	defer windows.Close()
	next, repo := first, l.repo
	for range maxTries {
		next = l.Start(next)
		blob := l.cache.registries.Load().Open(l.cache.life, repo, l.Digest, l.Spans[next].Restart.At, l.Spans[last].End)
		var reader *spans.Reader
		reader, err = l.NewReader(blob, next, windows)
		for more := true; err == nil && more && next <= last; {
			var data []byte
			if data, err = reader.Next(); err == nil {
				_ = l.cache.putSpan(l.spanFile(next), data) // its readers get it from memory
				more = visit(next, data)
				next++
			}
		}
		if _ = blob.Close(); !errors.Is(err, spans.ErrMalformed) {
			return err
		}
		repo.Direct = true // a mirror may be at fault
	}
	return fmt.Errorf("the registry keeps sending wrong bytes for %s@%s: %w", repo.Name(), l.Digest, err)
}
