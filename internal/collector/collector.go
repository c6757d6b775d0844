// Package collector counts what holds each snapshot and image, and deletes those that nothing holds.
package collector

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"agentenv/imagecache"
	"agentenv/internal/fault"
	"agentenv/internal/pace"
	"agentenv/snapshots"
)

const (
	minDelay = 250 * time.Millisecond
	// restFactor is how many times as long as a pass took the collector rests, so that it stays cheap on a large store.
	restFactor = 20
	retryDelay = 5 * time.Second
	// sweepInterval is how often the whole store is listed. That finds a snapshot which the store finished after its caller had given up.
	sweepInterval = 10 * time.Minute
	// maxTrimDeletions is the most deletions that a trim waits for at a time.
	maxTrimDeletions = 32
)

var atListed, atDeleted = fault.New("gc.listed"), fault.New("gc.deleted")

// Store is the part of the store's client that a Collector uses.
type Store interface {
	Inventory(context.Context) (snapshots.Inventory, error)
	ImagesInUse(context.Context) (snapshots.ImageUse, error)
	Delete(ctx context.Context, snapshot string) error
}

// Images is the part of the image service's client that a Collector uses.
type Images interface {
	Leases(context.Context) (imagecache.Leases, error)
	Collect(context.Context, imagecache.Collection) error
}

// Config is what a Collector works with.
type Config struct {
	Holds  *Holds
	Store  Store
	Images Images
	// Trim releases the cached snapshots that there is no room for, and returns the bytes that the rest take.
	Trim func(context.Context) (bytes int64, err error)
	// Ready fails until everything that is in use has been held.
	Ready func() error
}

// Collector deletes the snapshots and images that nothing holds.
type Collector struct {
	Config
	// collecting is held for a whole pass. trimming is held for the last part of one, which MakeRoom also runs.
	collecting, trimming *semaphore.Weighted
	// lastTold is what the image service was last told to keep. It is guarded by trimming.
	lastTold imagecache.Collection
}

// New returns a collector that does nothing until it is called.
func New(config Config) *Collector {
	return &Collector{Config: config, collecting: semaphore.NewWeighted(1), trimming: semaphore.NewWeighted(1)}
}

// Run collects whenever something has been released, until ctx ends.
func (c *Collector) Run(ctx context.Context) {
	for {
		began := time.Now()
		if err := c.pass(ctx, false); err != nil && ctx.Err() == nil && c.Ready() == nil {
			slog.Warn("cannot collect unused snapshots and images", "error", err)
			time.AfterFunc(retryDelay, c.Holds.Wake)
		}
		rest := max(minDelay, restFactor*min(time.Since(began), time.Second))
		select {
		case <-c.Holds.wake:
		case <-time.After(sweepInterval):
		case <-ctx.Done():
		}
		if !pace.Sleep(ctx, rest) {
			return
		}
	}
}

// Collect deletes all that nothing holds.
func (c *Collector) Collect(ctx context.Context) error { return c.pass(ctx, true) }

// MakeRoom brings the cache within its limit. It does not wait for a pass, however much that has to delete.
func (c *Collector) MakeRoom(ctx context.Context) error {
	if err := c.Ready(); err != nil {
		return err
	}
	return c.trim(ctx)
}

func (c *Collector) pass(ctx context.Context, forceSweep bool) error {
	if err := c.Ready(); err != nil {
		return err
	}
	if err := c.collecting.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.collecting.Release(1)
	if c.Holds.beginSweep(forceSweep) {
		if err := c.sweep(ctx); err != nil {
			c.Holds.requestSweep()
			return err
		}
	}
	if err := c.deleteReleased(ctx, maxReleased); err != nil {
		return err
	}
	return c.trim(ctx)
}

// sweep relies on every snapshot being held before it exists: one that is listed and not held has been released.
func (c *Collector) sweep(ctx context.Context) error {
	inventory, err := c.Store.Inventory(ctx)
	if err != nil {
		return err
	}
	if err := atListed.Reach(); err != nil {
		return err
	}
	return c.deleteUnheld(ctx, slices.Collect(maps.Keys(inventory.Snapshots)))
}

func (c *Collector) deleteReleased(ctx context.Context, limit int) error {
	err := c.deleteUnheld(ctx, c.Holds.takeReleased(limit))
	if err != nil {
		c.Holds.requestSweep()
		c.Holds.Wake()
	}
	return err
}

func (c *Collector) deleteUnheld(ctx context.Context, list []string) error {
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(pace.BackgroundWorkers() + 1)
	for _, id := range list {
		if c.Holds.Count(id) == 0 {
			g.Go(func() error { return c.deleteIfUnheld(ctx, id) })
		}
	}
	return g.Wait()
}

func (c *Collector) deleteIfUnheld(ctx context.Context, id string) error {
	unlock, err := c.Holds.deleting.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	if c.Holds.Count(id) > 0 {
		return nil
	}
	if err := c.Store.Delete(ctx, id); err != nil {
		return err
	}
	return atDeleted.Reach()
}

// trim releases what the cache has no room for, and then deletes the images that nothing uses.
func (c *Collector) trim(ctx context.Context) error {
	if err := c.trimming.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.trimming.Release(1)
	// A released snapshot that is still in the store would make its template look as if it were in use.
	if err := c.deleteReleased(ctx, maxTrimDeletions); err != nil {
		return err
	}
	templateBytes, err := c.Trim(ctx)
	if err != nil {
		return err
	}
	if err := c.deleteReleased(ctx, maxTrimDeletions); err != nil {
		return err
	}
	return c.collectImages(ctx, templateBytes)
}

// collectImages reads the leases, then the store, then the holds. An image is handed from a lease to a hold,
// and to and fro between holds and the store, so in any other order one could be missed between two readings.
func (c *Collector) collectImages(ctx context.Context, templateBytes int64) error {
	leases, err := c.Images.Leases(ctx)
	if err != nil {
		return err
	}
	leases.Names = c.Holds.beginImagePass(leases.Names)
	stored, err := c.Store.ImagesInUse(ctx)
	if err != nil || stored.Damaged {
		return err
	}
	used := c.Holds.imagesHeldRecently()
	for _, image := range stored.Images {
		used[image] = true
	}
	now, last := imagecache.Collection{Ended: leases, Keep: slices.Sorted(maps.Keys(used)), TemplateBytes: templateBytes}, c.lastTold
	if len(leases.Names) == 0 && leases.Instance == last.Ended.Instance && templateBytes == last.TemplateBytes && slices.Equal(now.Keep, last.Keep) {
		return nil
	}
	c.lastTold = imagecache.Collection{}
	if err := c.Images.Collect(ctx, now); err != nil {
		return err
	}
	c.lastTold = now
	return nil
}
