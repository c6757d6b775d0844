package archive

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/bucket"
	"agentenv/internal/cluster"
	"agentenv/internal/localrpc"
)

// SweepTime is the longest that a sweep keeps uploads out. It starts no deletion that could outlast this.
const SweepTime = 2 * bucket.CallLimit

// ErrSwept refuses an upload that a sweep may have taken chunks from.
var ErrSwept = errors.New("the bucket was swept during the upload")

// Ledger lists the snapshots that are whole in the bucket, and which hosts depend on each. An upload skips the chunks
// that it finds, and a sweep deletes those that no entry leads to, so the ledger takes no upload that overlapped a sweep.
type Ledger interface {
	// WaitForSweep waits until no sweep is deleting, and returns the token for Add.
	WaitForSweep(ctx context.Context) (token int64, err error)
	// Add enters a snapshot, held by this host.
	Add(ctx context.Context, snapshot string, e cluster.Upload, token int64) error
	// BlockSweeps makes sweeps wait until end is called, so that one after another cannot keep an upload from ever finishing.
	BlockSweeps(ctx context.Context) (end func(), err error)
	// Hold keeps a snapshot for this host, or fails with fs.ErrNotExist.
	Hold(ctx context.Context, snapshot string) (cluster.Upload, error)
	Release(ctx context.Context, snapshot string) error
	Has(snapshot string) bool
	Held() []string
	// Leads reports whether the regular sweep falls to this host.
	Leads() bool
	// Documents drops the entries that nothing needs, and returns those of the rest.
	Documents(ctx context.Context) ([]bucket.File, error)
	// BlockUploads keeps Add from succeeding for SweepTime from began, or until end is called.
	BlockUploads(ctx context.Context) (began time.Time, end func(), err error)
}

// hostLedger is that of a host on its own, whose records are the only ones.
type hostLedger struct {
	sweeping    sync.RWMutex
	sweeps      int64
	sweepBlocks atomic.Int64

	mu      sync.Mutex
	entries map[string]cluster.Upload
}

func newHostLedger(stored map[string]Stored) *hostLedger {
	l := &hostLedger{entries: map[string]cluster.Upload{}}
	for id, s := range stored {
		l.entries[id] = s.Upload
	}
	return l
}

func (l *hostLedger) WaitForSweep(context.Context) (int64, error) {
	l.sweeping.RLock()
	defer l.sweeping.RUnlock()
	return l.sweeps, nil
}

func (l *hostLedger) Add(_ context.Context, snapshot string, e cluster.Upload, token int64) error {
	l.sweeping.RLock()
	defer l.sweeping.RUnlock()
	if token != l.sweeps {
		return ErrSwept
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries[snapshot] = e
	return nil
}

func (l *hostLedger) BlockSweeps(context.Context) (func(), error) {
	l.sweepBlocks.Add(1)
	return func() { l.sweepBlocks.Add(-1) }, nil
}

func (l *hostLedger) Hold(_ context.Context, snapshot string) (cluster.Upload, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if e, found := l.entries[snapshot]; found {
		return e, nil
	}
	return cluster.Upload{}, notUploaded(snapshot)
}

// notUploaded is the error for a snapshot that the ledger lacks.
func notUploaded(snapshot string) error {
	return localrpc.NotFound("snapshot %s is neither in the store nor in the bucket", snapshot)
}

func (l *hostLedger) Release(_ context.Context, snapshot string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.entries, snapshot)
	return nil
}

func (l *hostLedger) Has(snapshot string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.entries[snapshot] != cluster.Upload{}
}

func (l *hostLedger) Held() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.entries))
}

func (l *hostLedger) Leads() bool { return true }

func (l *hostLedger) Documents(context.Context) (documents []bucket.File, _ error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range l.entries {
		documents = append(documents, e.Document)
	}
	return documents, nil
}

func (l *hostLedger) BlockUploads(ctx context.Context) (time.Time, func(), error) {
	for ; l.sweepBlocks.Load() > 0; time.Sleep(100 * time.Millisecond) {
		if ctx.Err() != nil {
			return time.Time{}, nil, context.Cause(ctx)
		}
	}
	l.sweeping.Lock()
	l.sweeps++
	began, end := time.Now(), sync.OnceFunc(l.sweeping.Unlock)
	time.AfterFunc(SweepTime, end)
	return began, end, nil
}
