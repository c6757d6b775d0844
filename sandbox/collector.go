package sandbox

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"agentenv/imagecache"
	"agentenv/internal/ids"
	"agentenv/snapshots"
)

const (
	minCollectDelay = 250 * time.Millisecond
	// collectShare keeps collection to a small part of the time, however large the store grows.
	collectShare = 20
	retryDelay   = 5 * time.Second
)

// Collector deletes the snapshots and images that nothing holds. Every record holds what it
// names, and an operation holds a snapshot from before it is captured until a record does.
type Collector struct {
	store  *snapshots.Client
	images *imagecache.Client
	wake   chan struct{}

	// Trim, if set before Run, lets go of the automatic templates that the cache has no room for, and returns what the rest take.
	Trim func(context.Context) (bytes int64, err error)
	// Ready, if set before Run, refuses a pass until all that is in use is held.
	Ready func() error

	// deleting keeps Revive from coming between a look at the holds and the deletion.
	deleting   sync.RWMutex
	collecting sync.Mutex
	last       imagecache.Collection // what the image service was last told

	mu    sync.Mutex
	holds map[string]int
}

// NewCollector returns a collector that does nothing until Run, which must wait until every record holds its own.
func NewCollector(store *snapshots.Client, images *imagecache.Client) *Collector {
	return &Collector{store: store, images: images, wake: make(chan struct{}, 1), holds: map[string]int{}}
}

// Hold keeps snapshots or images until the matching Release. The empty ID is ignored.
func (c *Collector) Hold(list ...string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, id := range list {
		if id != "" {
			c.holds[id]++
		}
	}
}

// Revive is Hold for a snapshot that may have been let go, and is to come back from the bucket if it is gone.
func (c *Collector) Revive(id string) {
	c.deleting.RLock()
	defer c.deleting.RUnlock()
	c.Hold(id)
}

// Release undoes a Hold.
func (c *Collector) Release(list ...string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, id := range list {
		if c.holds[id]--; c.holds[id] <= 0 {
			delete(c.holds, id)
			c.Wake()
		}
	}
}

// Holders counts the holds on a snapshot or an image.
func (c *Collector) Holders(id string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.holds[id]
}

// AddImage calls add with a lease under which the image service keeps a new image. It returns the image held.
func (c *Collector) AddImage(add func(lease string) (imagecache.Image, error)) (imagecache.Image, error) {
	lease := ids.New()
	c.Hold(lease)
	defer c.Release(lease)
	image, err := add(lease)
	if err == nil {
		c.Hold(image.ID)
	}
	return image, err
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
		if err := c.Collect(ctx); err != nil && ctx.Err() == nil && (c.Ready == nil || c.Ready() == nil) {
			slog.Warn("cannot collect unused snapshots and images", "error", err)
			time.AfterFunc(retryDelay, c.Wake)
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
	if c.Ready != nil {
		if err := c.Ready(); err != nil {
			return err
		}
	}
	c.collecting.Lock()
	defer c.collecting.Unlock()
	var templateBytes int64
	err := c.collectSnapshots(ctx)
	// After that, since a template can look as if it were in use by a snapshot that is about to go.
	if err == nil && c.Trim != nil {
		if templateBytes, err = c.Trim(ctx); err == nil {
			err = c.collectSnapshots(ctx)
		}
	}
	if err != nil {
		return err
	}
	return c.collectImages(ctx, templateBytes)
}

func (c *Collector) collectSnapshots(ctx context.Context) error {
	// In this order: whatever is listed was held before it existed, so if it is not held now it has been let go.
	inventory, err := c.store.Inventory(ctx)
	if err := then(err, atListed); err != nil {
		return err
	}
	held := c.held()
	for id := range inventory.Snapshots {
		if held[id] == 0 {
			if err := then(c.deleteUnheld(ctx, id), atDeleted); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *Collector) deleteUnheld(ctx context.Context, id string) error {
	c.deleting.Lock()
	defer c.deleting.Unlock()
	if c.Holders(id) > 0 {
		return nil
	}
	return c.store.Delete(ctx, id)
}

func (c *Collector) collectImages(ctx context.Context, templateBytes int64) error {
	// In the same order, and for the same reason.
	leases, err := c.images.Leases(ctx)
	if err != nil {
		return err
	}
	held := c.held()
	inventory, err := c.store.Inventory(ctx)
	if err != nil || inventory.Damaged {
		return err
	}
	used := map[string]bool{}
	for id := range held {
		if imagecache.IsID(id) {
			used[id] = true
		}
	}
	for _, machines := range []map[string]snapshots.Machine{inventory.Snapshots, inventory.Slots} {
		for _, m := range machines {
			used[m.Image], used[m.Modules] = true, true
		}
	}
	delete(used, "")
	leases.Names = slices.DeleteFunc(leases.Names, func(lease string) bool { return held[lease] > 0 })
	now := imagecache.Collection{Ended: leases, Keep: slices.Sorted(maps.Keys(used)), TemplateBytes: templateBytes}
	if len(leases.Names) == 0 && leases.Instance == c.last.Ended.Instance && templateBytes == c.last.TemplateBytes && slices.Equal(now.Keep, c.last.Keep) {
		return nil
	}
	c.last = imagecache.Collection{}
	if err := c.images.Collect(ctx, now); err != nil {
		return err
	}
	c.last = now
	return nil
}
