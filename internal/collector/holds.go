package collector

import (
	"context"
	"log/slog"
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/imagecache"
	"agentenv/internal/ids"
	"agentenv/internal/keyed"
	"agentenv/internal/pace"
)

// maxReleased bounds the queue of released snapshots while nothing can be deleted. A sweep finds what it had no room for.
const maxReleased = 1 << 16

// Holds counts the users of each snapshot and image. Every record holds what it names,
// and an operation holds a snapshot from before it is captured until a record does.
type Holds struct {
	wake pace.Signal
	// deleting has a lock for each snapshot, which keeps Revive from coming between a look at the count and the deletion.
	deleting keyed.Locks
	closed   atomic.Bool

	mu     sync.Mutex
	counts map[string]int
	// recentImages has the images that were held at any time since the last collection of images began.
	recentImages map[string]bool
	// released has the snapshots that have lost their last hold since a pass began, the latest last.
	released []string
	// sweptAt is when the whole store was last compared with the counts. It is zero if released may lack something.
	sweptAt time.Time
}

// NewHolds returns an empty set of holds.
func NewHolds() *Holds {
	return &Holds{wake: pace.NewSignal(), counts: map[string]int{}, recentImages: map[string]bool{}}
}

// Hold keeps snapshots or images from being deleted until it is closed. A nil Hold holds nothing.
type Hold struct {
	holds    *Holds
	ids      []string
	closed   atomic.Bool
	leakTrap runtime.Cleanup
}

// Hold keeps snapshots or images, which need not exist yet. Empty IDs are ignored.
func (h *Holds) Hold(list ...string) *Hold {
	list = slices.DeleteFunc(slices.Clone(list), func(id string) bool { return id == "" })
	if len(list) == 0 {
		return nil
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, id := range list {
		h.counts[id]++
		if imagecache.IsID(id) {
			h.recentImages[id] = true
		}
	}
	hold := &Hold{holds: h, ids: list}
	hold.leakTrap = runtime.AddCleanup(hold, h.reportLeak, list)
	return hold
}

func (h *Holds) reportLeak(list []string) {
	if !h.closed.Load() {
		slog.Error("a hold was dropped without being closed, so its data stays until the next start", "ids", list)
	}
}

// Revive is like Hold for snapshots that may be being deleted. Afterwards each is either
// safe in the store or wholly gone, in which case the caller can fetch it from the bucket.
func (h *Holds) Revive(list ...string) *Hold {
	for _, id := range slices.Compact(slices.Sorted(slices.Values(list))) {
		unlock, _ := h.deleting.Lock(context.Background(), id) // fails only when the context ends
		defer unlock()
	}
	return h.Hold(list...)
}

// AddImage calls add with a lease under which the image service keeps a new image, and returns that image held.
func (h *Holds) AddImage(add func(lease string) (imagecache.Image, error)) (imagecache.Image, *Hold, error) {
	lease := h.Hold(ids.New())
	defer lease.Close()
	image, err := add(lease.ID())
	if err != nil {
		return image, nil, err
	}
	return image, h.Hold(image.ID), nil
}

// Count returns the number of holds on a snapshot or an image.
func (h *Holds) Count(id string) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.counts[id]
}

// Wake asks the collector for a pass soon.
func (h *Holds) Wake() { h.wake.Notify() }

// Close says that the server has stopped, so that the holds of its records are not reported as leaks.
func (h *Holds) Close() { h.closed.Store(true) }

// ID returns the first thing that is held, or the empty ID.
func (hold *Hold) ID() string {
	if hold == nil {
		return ""
	}
	return hold.ids[0]
}

// Close ends the hold. Only the first call has an effect.
func (hold *Hold) Close() {
	if hold == nil || hold.closed.Swap(true) {
		return
	}
	hold.leakTrap.Stop()
	h := hold.holds
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, id := range hold.ids {
		h.releaseLocked(id)
	}
}

func (h *Holds) releaseLocked(id string) {
	h.counts[id]--
	if h.counts[id] > 0 {
		return
	}
	delete(h.counts, id)
	h.Wake()
	switch {
	case h.recentImages[id]: // images are collected all together
	case len(h.released) < maxReleased:
		h.released = append(h.released, id)
	default:
		h.sweptAt = time.Time{}
	}
}

// takeReleased returns up to limit of the snapshots that were released last.
func (h *Holds) takeReleased(limit int) []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	rest := max(0, len(h.released)-limit)
	taken := slices.Clone(h.released[rest:])
	h.released = h.released[:rest]
	return taken
}

// beginSweep reports whether the whole store should be compared with the counts now.
func (h *Holds) beginSweep(forced bool) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !forced && time.Since(h.sweptAt) < sweepInterval {
		return false
	}
	h.sweptAt = time.Now()
	h.released = nil
	return true
}

// requestSweep makes the next pass a sweep, after a failure that may have left something behind.
func (h *Holds) requestSweep() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.sweptAt = time.Time{}
}

// beginImagePass forgets the images that are not held now, and returns those of the leases that have ended.
func (h *Holds) beginImagePass(leases []string) (ended []string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.recentImages, func(id string, _ bool) bool { return h.counts[id] == 0 })
	return slices.DeleteFunc(leases, func(lease string) bool { return h.counts[lease] > 0 })
}

func (h *Holds) imagesHeldRecently() map[string]bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return maps.Clone(h.recentImages)
}
