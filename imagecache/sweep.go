package imagecache

import (
	"maps"
	"slices"
	"time"

	"agentenv/imagecache/bounded"
)

const (
	// maxSweeps bounds them for one registry. Each may hold a large zstd window.
	maxSweeps = 8
	// parkTime is how long a sweep stays where it is, in case a later span is wanted next.
	parkTime = 5 * time.Second
)

// sweep streams a layer that allows no ranges, and serves every reader that waits for a span on its way.
type sweep struct {
	wanted map[int]*flight // guarded by flights.mu
	wake   chan struct{}
}

func (l *remoteLayer) joinSweepLocked(first int, run []*flight) {
	fs := &l.cache.flights
	s := fs.sweeps[l.key]
	if s == nil {
		s = &sweep{wanted: map[int]*flight{}, wake: make(chan struct{}, 1)}
		fs.sweeps[l.key] = s
		l.cache.work.Go(func() { l.sweep(s) })
	}
	for i, f := range run {
		s.wanted[first+i] = f
	}
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

func (l *remoteLayer) sweep(s *sweep) {
	c := l.cache
	leave, err := c.gates.Enter(c.life, "sweep "+l.repo.RegistryStr(), maxSweeps)
	if err == nil {
		defer leave()
	}
	for {
		c.flights.mu.Lock()
		wanted := slices.Sorted(maps.Keys(s.wanted))
		if err != nil || wanted == nil {
			delete(c.flights.sweeps, l.key)
			c.flights.mu.Unlock()
			for _, i := range wanted {
				s.wanted[i].repo = l.repo
				l.land(i, s.wanted[i], nil, err)
			}
			return
		}
		c.flights.mu.Unlock()
		first := 0 // the bytes before it would come anyway
		if c.registries.Load().HasRanges(l.repo) {
			first = l.Start(wanted[0])
		}
		err = l.stream(first, len(l.Spans)-1, func(i int, data []byte) bool { return l.pass(s, i, data) })
	}
}

// pass hands span i to its readers, and reports whether the sweep should go on.
func (l *remoteLayer) pass(s *sweep, i int, data []byte) bool {
	c := l.cache
	// A small layer is worth having whole, since any later miss would stream it again.
	small := l.Size() <= c.maxBytes()/bounded.PassingShare
	for parked := time.After(parkTime); ; {
		c.flights.mu.Lock()
		f := s.wanted[i]
		delete(s.wanted, i)
		wanted := slices.Sorted(maps.Keys(s.wanted))
		c.flights.mu.Unlock()
		if f != nil {
			l.land(i, f, data, nil)
		}
		if wanted != nil {
			return wanted[len(wanted)-1] > i
		}
		if small || i == len(l.Spans)-1 {
			return true
		}
		select {
		case <-s.wake:
		case <-parked:
			return false
		case <-c.life.Done():
			return false
		}
	}
}
