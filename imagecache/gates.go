package imagecache

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
)

// gates bound work by a key, so that one registry that stalls holds up no other.
type gates struct {
	mu   sync.Mutex
	open map[string]*gate
}

type gate struct {
	*semaphore.Weighted
	users int
}

// enter waits until fewer than width others have entered with this key.
func (g *gates) enter(ctx context.Context, key string, width int64) (leave func(), err error) {
	g.mu.Lock()
	if g.open == nil {
		g.open = map[string]*gate{}
	}
	if g.open[key] == nil {
		g.open[key] = &gate{Weighted: semaphore.NewWeighted(width)}
	}
	it := g.open[key]
	it.users++
	g.mu.Unlock()
	forget := func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		if it.users--; it.users == 0 {
			delete(g.open, key)
		}
	}
	if err := it.Acquire(ctx, 1); err != nil {
		forget()
		return nil, err
	}
	return func() { it.Release(1); forget() }, nil
}
