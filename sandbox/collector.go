package sandbox

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"agentenv/imagecache"
	"agentenv/snapshots"
)

const (
	minCollectDelay = 250 * time.Millisecond
	// collectShare keeps collection to a small part of the time, however large the store grows.
	collectShare = 20
)

// Collector deletes the snapshots and images that nothing holds. Every record holds what it
// names, and an operation holds a snapshot from before it is captured until a record does.
type Collector struct {
	store  *snapshots.Client
	images *imagecache.Client
	wake   chan struct{}

	// importing is held shared while an image may exist that nothing holds yet.
	importing  sync.RWMutex
	collecting sync.Mutex
	lastKept   []string // the images kept by the last pass; nil after an import

	mu    sync.Mutex
	holds map[string]int
}

// NewCollector returns a collector that does nothing until Run, which must wait until every record holds its own.
func NewCollector(store *snapshots.Client, images *imagecache.Client) *Collector {
	return &Collector{store: store, images: images, wake: make(chan struct{}, 1), holds: map[string]int{}}
}

// Hold keeps a snapshot or an image until the matching Release. The empty ID is ignored.
func (c *Collector) Hold(id string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if id != "" {
		c.holds[id]++
	}
}

// Release undoes a Hold.
func (c *Collector) Release(id string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.holds[id]--; c.holds[id] <= 0 {
		delete(c.holds, id)
		c.Wake()
	}
}

// Importing keeps all images until the result is called.
func (c *Collector) Importing() (done func()) {
	c.importing.RLock()
	c.mu.Lock()
	c.lastKept = nil
	c.mu.Unlock()
	return func() { c.importing.RUnlock(); c.Wake() }
}

// Wake asks for a pass soon.
func (c *Collector) Wake() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// Run collects whenever something has been let go, until ctx ends.
func (c *Collector) Run(ctx context.Context) {
	for {
		began := time.Now()
		if err := c.Collect(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("cannot collect unused snapshots and images", "error", err)
		}
		delay := max(minCollectDelay, collectShare*min(time.Since(began), time.Second))
		select {
		case <-c.wake:
		case <-ctx.Done():
			return
		}
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return
		}
	}
}

func (c *Collector) held() map[string]int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.holds)
}

// Collect makes one pass.
func (c *Collector) Collect(ctx context.Context) error {
	c.collecting.Lock()
	defer c.collecting.Unlock()
	// In this order: whatever is listed was held before it existed, so if it is not held now it has been let go.
	inventory, err := c.store.Inventory(ctx)
	if err != nil {
		return err
	}
	held := c.held()
	for id := range inventory.Snapshots {
		if held[id] == 0 {
			if err := c.store.Delete(ctx, id); err != nil {
				return err
			}
		}
	}
	return c.collectImages(ctx)
}

func (c *Collector) collectImages(ctx context.Context) error {
	if !c.importing.TryLock() {
		return nil // the import wakes us when it is done
	}
	defer c.importing.Unlock()
	held := c.held()
	inventory, err := c.store.Inventory(ctx)
	if err != nil || inventory.Damaged {
		return err
	}
	used := map[string]bool{}
	for id := range held {
		if _, isSnapshot := inventory.Snapshots[id]; !isSnapshot {
			used[id] = true
		}
	}
	for _, machines := range []map[string]snapshots.Machine{inventory.Snapshots, inventory.Slots} {
		for _, m := range machines {
			used[m.Image], used[m.Modules] = true, true
		}
	}
	delete(used, "")
	keep := append([]string{}, slices.Sorted(maps.Keys(used))...)
	if c.lastKept != nil && slices.Equal(keep, c.lastKept) {
		return nil
	}
	if err := c.images.Collect(ctx, keep); err != nil {
		return err
	}
	c.lastKept = keep
	return nil
}
