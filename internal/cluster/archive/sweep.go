package archive

import (
	"context"
	"encoding/binary"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/bucket"
)

const (
	sweepWorkers = 16
	// deleteTime is how long one turn of a sweep goes on starting deletions. Uploads then get sweepRest to finish.
	deleteTime, sweepRest = SweepTime - bucket.CallLimit - 5*time.Second, time.Minute
	indexLife             = 30 * 24 * time.Hour
)

// marks is what is known to be needed. A chunk is known by the start of its hash, since a collision only keeps garbage.
type marks struct {
	mu     sync.Mutex
	files  map[bucket.File]bool
	chunks map[uint64]struct{}
}

func short(h bucket.Hash) uint64 { return binary.LittleEndian.Uint64(h[:]) }

func (m *marks) has(h bucket.Hash) bool {
	_, marked := m.chunks[short(h)]
	return marked
}

// add reports whether the file is new.
func (m *marks) add(ctx context.Context, b *bucket.Bucket, f bucket.File) (bool, error) {
	m.mu.Lock()
	seen := m.files[f]
	m.files[f] = true
	m.mu.Unlock()
	if seen {
		return false, nil
	}
	return true, b.Walk(ctx, f, func(chunk bucket.File, _ bool) error {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.chunks[short(chunk.Hash)] = struct{}{}
		return nil
	})
}

// mark adds all that the ledger leads to. After an error the marks are of no use.
func (a *Archive) mark(ctx context.Context, m *marks) error {
	documents, err := a.Ledger.Documents(ctx)
	if err != nil {
		return err
	}
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(sweepWorkers)
	for _, file := range documents {
		g.Go(func() error {
			if isNew, err := m.add(ctx, a.Bucket, file); !isNew || err != nil {
				return err
			}
			d, err := a.readDocument(ctx, file)
			for _, p := range d.parts() {
				if err == nil {
					_, err = m.add(ctx, a.Bucket, p.File)
				}
			}
			return err
		})
	}
	return g.Wait()
}

// Sweep deletes the chunks that no snapshot needs. It spares those younger than minAge, only so that uploads under way need not send them again.
func (a *Archive) Sweep(ctx context.Context, minAge time.Duration) error {
	if err := a.ensureBound(ctx); err != nil {
		return err
	}
	// Most of the work is done while uploads go on.
	m := &marks{files: map[bucket.File]bool{}, chunks: map[uint64]struct{}{}}
	if err := a.mark(ctx, m); err != nil {
		return err
	}
	var garbage []bucket.Hash
	if err := a.Bucket.List(ctx, bucket.Chunks, func(key string, written time.Time) {
		var h bucket.Hash
		if h.UnmarshalText([]byte(strings.TrimPrefix(key, bucket.Chunks))) == nil && !m.has(h) && (minAge == 0 || time.Since(written) > minAge) {
			garbage = append(garbage, h)
		}
	}); err != nil {
		return err
	}
	for len(garbage) > 0 {
		var err error
		if garbage, err = a.deleteSome(ctx, m, garbage); err != nil {
			return err
		} else if len(garbage) == 0 {
			break
		}
		select {
		case <-time.After(sweepRest):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return a.dropOldIndexes(ctx)
}

// deleteSome takes one turn, and returns the garbage that is left.
func (a *Archive) deleteSome(ctx context.Context, m *marks, garbage []bucket.Hash) ([]bucket.Hash, error) {
	if err := a.mark(ctx, m); err != nil {
		return nil, err
	} else if garbage = slices.DeleteFunc(garbage, m.has); len(garbage) == 0 {
		return nil, nil
	}
	began, end, err := a.Ledger.BlockUploads(ctx)
	if err != nil {
		return nil, err
	}
	if err := a.mark(ctx, m); err != nil {
		end()
		return nil, err
	}
	garbage = slices.DeleteFunc(garbage, m.has)
	g, failed := errgroup.WithContext(ctx)
	g.SetLimit(sweepWorkers)
	// A deletion is never given up early, since it could then arrive at any time.
	deleting, cancel := context.WithDeadline(context.WithoutCancel(ctx), began.Add(deleteTime+bucket.CallLimit))
	defer cancel()
	n := 0
	for ; n < len(garbage) && time.Since(began) < deleteTime && failed.Err() == nil; n++ {
		key := garbage[n].Key()
		g.Go(func() error { return a.Bucket.Remove(deleting, key) })
	}
	if err := g.Wait(); err != nil {
		return nil, err // uploads stay out for the rest of the turn, in case that one is still on its way
	}
	end()
	slog.Info("bucket swept", "chunks", n)
	return garbage[n:], nil
}

func (a *Archive) dropOldIndexes(ctx context.Context) error {
	var old []string
	err := a.Bucket.List(ctx, bucket.Indexes, func(key string, written time.Time) {
		if time.Since(written) > indexLife {
			old = append(old, key)
		}
	})
	for _, key := range old {
		if err == nil {
			err = a.Bucket.Remove(ctx, key)
		}
	}
	return err
}
