// Package keyed has a lock for each of any number of names.
package keyed

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
)

// Locks takes memory only for the names that are in use.
type Locks struct {
	mu   sync.Mutex
	open map[string]*gate
}

type gate struct {
	*semaphore.Weighted
	users int
}

// Lock waits until nobody else has the name.
func (l *Locks) Lock(ctx context.Context, name string) (unlock func(), err error) {
	return l.Enter(ctx, name, 1)
}

// Enter waits until fewer than width others have entered with the name.
func (l *Locks) Enter(ctx context.Context, name string, width int64) (leave func(), err error) {
	l.mu.Lock()
	if l.open == nil {
		l.open = map[string]*gate{}
	}
	if l.open[name] == nil {
		l.open[name] = &gate{Weighted: semaphore.NewWeighted(width)}
	}
	it := l.open[name]
	it.users++
	l.mu.Unlock()
	forget := func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		it.users--
		if it.users == 0 {
			delete(l.open, name)
		}
	}
	if err := it.Acquire(ctx, 1); err != nil {
		forget()
		return nil, err
	}
	return func() {
		it.Release(1)
		forget()
	}, nil
}
