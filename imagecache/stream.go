package imagecache

import (
	"maps"
	"slices"
	"time"

	"agentenv/imagecache/bounded"
)

const (
	// maxStreams bounds the layer streams of one registry. Each may hold a large zstd window.
	maxStreams = 8
	// streamIdleTime is how long a stream with no readers stays open, in case a later span is wanted next.
	streamIdleTime = 5 * time.Second
)

// layerStream reads in order a layer that cannot be fetched in ranges, and serves every reader that waits for a span on its way.
type layerStream struct {
	wanted map[int]*spanFetch // by span; guarded by spanFetcher.mu
	wake   chan struct{}
}

// joinStreamLocked hands run, the fetches of the spans from first on, to the layer's stream, which it starts if need be.
func (sf *spanFetcher) joinStreamLocked(l *remoteLayer, first int, run []*spanFetch) {
	s := sf.streams[l.key]
	if s == nil {
		s = &layerStream{wanted: map[int]*spanFetch{}, wake: make(chan struct{}, 1)}
		sf.streams[l.key] = s
		sf.background.Go(func() { sf.runStream(l, s) })
	}
	for i, f := range run {
		s.wanted[first+i] = f
	}
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// runStream goes through the layer as often as it takes, until no span is wanted or a download fails.
func (sf *spanFetcher) runStream(l *remoteLayer, s *layerStream) {
	leave, err := sf.streamLimits.Enter(sf.background.ctx, l.repo.RegistryStr(), maxStreams)
	if err == nil {
		defer leave()
	}
	for {
		sf.mu.Lock()
		wanted := slices.Sorted(maps.Keys(s.wanted))
		if err != nil || wanted == nil {
			delete(sf.streams, l.key)
			sf.mu.Unlock()
			for _, i := range wanted {
				s.wanted[i].repo = l.repo
				sf.finish(l, i, s.wanted[i], nil, err)
			}
			return
		}
		sf.mu.Unlock()
		first := 0 // a registry without ranges sends the blob from its start in any case
		if sf.settings.registries().HasRanges(l.repo) {
			first = l.Start(wanted[0])
		}
		err = sf.download(l, first, len(l.Spans)-1, func(i int, data []byte) bool { return sf.deliver(l, s, i, data) })
	}
}

// deliver hands span i to its readers, and reports whether the download should go on.
func (sf *spanFetcher) deliver(l *remoteLayer, s *layerStream, i int, data []byte) bool {
	// A small layer is worth having whole, since any later miss would stream it again.
	small := l.Size() <= sf.settings.maxBytes()/bounded.PassingShare
	idle := time.After(streamIdleTime)
	for {
		sf.mu.Lock()
		f := s.wanted[i]
		delete(s.wanted, i)
		wanted := slices.Sorted(maps.Keys(s.wanted))
		sf.mu.Unlock()
		if f != nil {
			sf.finish(l, i, f, data, nil)
		}
		if wanted != nil {
			return wanted[len(wanted)-1] > i
		}
		if small || i == len(l.Spans)-1 {
			return true
		}
		select {
		case <-s.wake:
		case <-idle:
			return false
		case <-sf.background.ctx.Done():
			return false
		}
	}
}
