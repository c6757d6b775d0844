package sandbox

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/imagecache"
	"agentenv/internal/ids"
	"agentenv/internal/keyed"
	"agentenv/snapshots"
)

const (
	minCollectDelay = 250 * time.Millisecond
	// collectShare keeps collection to a small part of the time, however large the store grows.
	collectShare = 20
	retryDelay   = 5 * time.Second
	// sweepInterval is for a snapshot that the store finished only after its caller had given up and let it go.
	sweepInterval = 10 * time.Minute
	// maxReleased bounds the queue while nothing can be deleted. A sweep finds what it had no room for.
	maxReleased = 1 << 16
	// roomDeletions is the most that a trim waits for at a time.
	roomDeletions = 32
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
	deleting keyed.Locks
	// collecting is held for a whole pass, and trimming for its last part, which MakeRoom also does.
	collecting, trimming sync.Mutex
	last                 imagecache.Collection // what the image service was last told

	mu    sync.Mutex
	holds map[string]int
	// heldImages has those that were held at any time since the last collection of images began.
	heldImages map[string]bool
	// released has what has lost its last hold since a pass began, the latest last.
	released []string
	// swept is when the whole store was last compared with the holds. It is zero if released may lack something.
	swept time.Time
}

// NewCollector returns a collector that does nothing until Run, which must wait until every record holds its own.
func NewCollector(store *snapshots.Client, images *imagecache.Client) *Collector {
	return &Collector{store: store, images: images, wake: make(chan struct{}, 1), holds: map[string]int{}, heldImages: map[string]bool{}}
}

// Hold keeps snapshots or images until the matching Release. The empty ID is ignored.
func (c *Collector) Hold(list ...string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, id := range list {
		if id != "" {
			c.holds[id]++
		}
		if imagecache.IsID(id) {
			c.heldImages[id] = true
		}
	}
}

// Revive is Hold for a snapshot that may have been let go, and is to come back from the bucket if it is gone.
func (c *Collector) Revive(id string) {
	unlock, _ := c.deleting.Lock(context.Background(), id) // fails only when the context ends
	defer unlock()
	c.Hold(id)
}

// Release undoes a Hold.
func (c *Collector) Release(list ...string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, id := range list {
		if c.holds[id]--; c.holds[id] > 0 {
			continue
		}
		delete(c.holds, id)
		switch c.Wake(); {
		case c.heldImages[id] || id == "":
		case len(c.released) < maxReleased:
			c.released = append(c.released, id)
		default:
			c.swept = time.Time{}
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
		if err := c.pass(ctx, false); err != nil && ctx.Err() == nil && c.ready() == nil {
			slog.Warn("cannot collect unused snapshots and images", "error", err)
			time.AfterFunc(retryDelay, c.Wake)
		}
		delay := max(minCollectDelay, collectShare*min(time.Since(began), time.Second))
		select {
		case <-c.wake:
		case <-time.After(sweepInterval):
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

// Collect deletes all that nothing holds.
func (c *Collector) Collect(ctx context.Context) error { return c.pass(ctx, true) }

// MakeRoom brings the cache within its limit. It does not wait for a pass, however much that has to delete.
func (c *Collector) MakeRoom(ctx context.Context) error {
	if err := c.ready(); err != nil {
		return err
	}
	return c.trim(ctx)
}

func (c *Collector) ready() error {
	if c.Ready == nil {
		return nil
	}
	return c.Ready()
}

func (c *Collector) pass(ctx context.Context, sweep bool) error {
	if err := c.ready(); err != nil {
		return err
	}
	c.collecting.Lock()
	defer c.collecting.Unlock()
	if c.beginSweep(sweep) {
		// Whatever is listed was held before it existed, so if it is not held now it has been let go.
		inventory, err := c.store.Inventory(ctx)
		if err = then(err, atListed); err == nil {
			err = c.deleteUnheld(ctx, slices.Collect(maps.Keys(inventory.Snapshots)))
		}
		if err != nil {
			return c.sweepAgain(err)
		}
	}
	if err := c.deleteReleased(ctx, maxReleased); err != nil {
		return err
	}
	return c.trim(ctx)
}

func (c *Collector) beginSweep(asked bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !asked && time.Since(c.swept) < sweepInterval {
		return false
	}
	c.swept, c.released = time.Now(), nil
	return true
}

func (c *Collector) sweepAgain(err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.swept = time.Time{}
	return err
}

// deleteReleased deletes up to limit of the snapshots that were let go last.
func (c *Collector) deleteReleased(ctx context.Context, limit int) error {
	c.mu.Lock()
	rest := max(0, len(c.released)-limit)
	taken := slices.Clone(c.released[rest:])
	c.released = c.released[:rest]
	c.mu.Unlock()
	if err := c.deleteUnheld(ctx, taken); err != nil {
		c.Wake()
		return c.sweepAgain(err)
	}
	return nil
}

func (c *Collector) deleteUnheld(ctx context.Context, list []string) error {
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(backgroundWorkers() + 1)
	for _, id := range list {
		if c.Holders(id) > 0 {
			continue
		}
		g.Go(func() error {
			unlock, err := c.deleting.Lock(ctx, id)
			if err != nil {
				return err
			}
			defer unlock()
			if c.Holders(id) > 0 {
				return nil
			}
			return then(c.store.Delete(ctx, id), atDeleted)
		})
	}
	return g.Wait()
}

// trim lets go of what the cache has no room for, and then of the images that nothing uses.
func (c *Collector) trim(ctx context.Context) error {
	c.trimming.Lock()
	defer c.trimming.Unlock()
	// First too, since a template can look as if it were in use by a snapshot that is about to go.
	err := c.deleteReleased(ctx, roomDeletions)
	var templateBytes int64
	if err == nil && c.Trim != nil {
		if templateBytes, err = c.Trim(ctx); err == nil {
			err = c.deleteReleased(ctx, roomDeletions)
		}
	}
	if err != nil {
		return err
	}
	return c.collectImages(ctx, templateBytes)
}

func (c *Collector) collectImages(ctx context.Context, templateBytes int64) error {
	// In this order, since an image passes from a lease to a hold, and to and fro between holds and the store.
	leases, err := c.images.Leases(ctx)
	if err != nil {
		return err
	}
	c.mu.Lock()
	leases.Names = slices.DeleteFunc(leases.Names, func(lease string) bool { return c.holds[lease] > 0 })
	maps.DeleteFunc(c.heldImages, func(id string, _ bool) bool { return c.holds[id] == 0 })
	c.mu.Unlock()
	stored, err := c.store.ImagesInUse(ctx)
	if err != nil || stored.Damaged {
		return err
	}
	c.mu.Lock()
	used := maps.Clone(c.heldImages)
	c.mu.Unlock()
	for _, image := range stored.Images {
		used[image] = true
	}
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
