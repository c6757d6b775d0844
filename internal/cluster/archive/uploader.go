package archive

import (
	"context"
	"log/slog"
	"maps"
	"sync"
	"time"

	"agentenv/internal/collector"
	"agentenv/internal/pace"
)

// uploadRetry is how long a snapshot is left alone after an upload of it has ended.
const uploadRetry = tidyInterval / 2

// uploader puts snapshots in the bucket in the background.
type uploader struct {
	archive  *Archive
	finished pace.Signal
	uploads  sync.WaitGroup

	mu       sync.Mutex
	underWay map[string]bool
	retryAt  map[string]time.Time
	failing  bool
}

func newUploader(a *Archive) *uploader {
	return &uploader{archive: a, finished: pace.NewSignal(), underWay: map[string]bool{}, retryAt: map[string]time.Time{}}
}

func (u *uploader) run(ctx context.Context, wanted func(visit func(string)), more <-chan struct{}) {
	defer u.uploads.Wait()
	for {
		began := time.Now()
		rest := 20 * time.Millisecond
		if failing := u.startMissing(ctx, wanted); failing { // during an outage, one try after another would only keep the CPU busy
			rest = time.Second
		}
		// However many records there are, looking through them takes at most a tenth of a CPU.
		pace.Sleep(ctx, max(rest, 9*time.Since(began)))
		select {
		case <-more:
		case <-u.finished:
		case <-time.After(uploadRetry):
		case <-ctx.Done():
			return
		}
	}
}

// startMissing begins uploads of wanted snapshots, and reports whether the last upload has failed.
func (u *uploader) startMissing(ctx context.Context, wanted func(visit func(string))) (failing bool) {
	a := u.archive
	u.mu.Lock()
	defer u.mu.Unlock()
	maps.DeleteFunc(u.retryAt, func(_ string, at time.Time) bool { return time.Now().After(at) })
	wanted(func(id string) {
		_, resting := u.retryAt[id]
		// A snapshot that nothing holds has been released since wanted began.
		if resting || u.underWay[id] || len(u.underWay) >= maxUploading || a.holds(id) || a.Holds.Count(id) == 0 {
			return
		}
		u.underWay[id] = true
		snapshot := a.Holds.Hold(id)
		u.uploads.Go(func() { u.upload(ctx, snapshot) })
	})
	return u.failing
}

func (u *uploader) upload(ctx context.Context, snapshot *collector.Hold) {
	defer u.finished.Notify()
	err := u.archive.UploadIfHere(ctx, snapshot.ID())
	snapshot.Close()
	u.mu.Lock()
	defer u.mu.Unlock()
	if err != nil && !u.failing && ctx.Err() == nil {
		slog.Warn("snapshots stay on this host alone until they can be uploaded", "error", err)
	}
	u.failing = err != nil
	delete(u.underWay, snapshot.ID())
	u.retryAt[snapshot.ID()] = time.Now().Add(uploadRetry)
}
