package snapshots

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/keyed"
	"agentenv/internal/pace"
)

const (
	// maxDepth is the depth past which the upper layers of a stack are merged.
	maxDepth = 32
	// compactDelay lets the sync, the deletion and the resume that follow a capture go first.
	compactDelay = time.Second
)

// compactor merges layers in the background, so that a sandbox paused all week keeps few files and little dead data.
type compactor struct {
	views    *viewCache
	catalog  *catalog
	layers   *layerSet
	space    *space
	minWaste int64

	signal  pace.Signal
	stop    func() // ends the background work and waits for it
	working atomic.Bool
	// merging has a lock for each run that is being merged, named for the run's lowest layer.
	merging keyed.Locks
}

func newCompactor(views *viewCache, catalog *catalog, layers *layerSet, space *space) *compactor {
	return &compactor{views: views, catalog: catalog, layers: layers, space: space, minWaste: minWaste, signal: pace.NewSignal(), stop: func() {}}
}

func (c *compactor) wake() { c.signal.Notify() }

func (c *compactor) start() {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	c.stop = func() { cancel(); <-done }
	go func() {
		defer close(done)
		for {
			c.compact(ctx)
			select {
			case <-c.signal:
				pace.Sleep(ctx, compactDelay)
			case <-ctx.Done():
				return
			}
		}
	}()
}

// compact goes once over the stacks that have changed. One that fails stays as it was, and is tried again at the next pass.
func (c *compactor) compact(ctx context.Context) {
	c.working.Store(true)
	defer c.working.Store(false)
	var g errgroup.Group
	g.SetLimit(max(1, runtime.NumCPU()/4))
	for _, o := range c.layers.takeSuspects() {
		for stack := range len(o.stacks) {
			g.Go(func() error {
				if err := c.compactStack(ctx, o, stack); err != nil && ctx.Err() == nil {
					slog.Warn("cannot compact a stack of layers", "error", err)
					c.layers.suspect(o)
				}
				return nil
			})
		}
	}
	_ = g.Wait()
}

func (c *compactor) compactStack(ctx context.Context, o *owner, stack int) error {
	for ctx.Err() == nil {
		runs := c.layers.holdRuns(o, stack)
		run, err := c.choose(runs)
		if run != nil {
			err = c.mergeEverywhere(ctx, run)
		}
		c.layers.release(slices.Concat(runs...)...)
		if run == nil || err != nil {
			return err
		}
	}
	return nil
}

// choose returns the next layers of a stack to merge, or nil.
func (c *compactor) choose(runs [][]*layer) ([]*layer, error) {
	if layers := slices.Concat(runs...); len(layers) > maxDepth {
		return upperRun(layers), nil
	}
	for _, run := range runs {
		if wasteful, err := c.wasteful(run); wasteful != nil || err != nil {
			return wasteful, err
		}
	}
	return nil, nil
}

// upperRun picks the layers to merge: the upper part of the stack, and below it each layer
// that is no larger than those taken so far. Big shared layers such as a template's thus stay shared.
func upperRun(layers []*layer) []*layer {
	var taken int64
	start := len(layers)
	for ; start > 0; start-- {
		var size int64
		if info, err := os.Stat(layers[start-1].path); err == nil {
			size = info.Size()
		}
		if start <= maxDepth/2 && size > taken {
			break
		}
		taken += size
	}
	return layers[start:]
}

// mergeEverywhere replaces a run of layers with one that means the same over any base, wherever that run occurs.
func (c *compactor) mergeEverywhere(ctx context.Context, old []*layer) error {
	// Stacks that share the run wait for each other, since one merge usually serves all of them.
	unlock, err := c.merging.Lock(ctx, old[0].id)
	if err != nil {
		return err
	}
	defer unlock()
	if !c.layers.occurs(old) {
		return nil
	}
	merged, err := c.merge(ctx, old)
	if err != nil {
		return err
	}
	defer merged.close()
	if err := c.layers.persist(merged.layers...); err != nil {
		return err
	}
	if err := atMerged.Reach(); err != nil {
		return err
	}
	// Slots go first. A snapshot that one of them takes meanwhile is then found by the second loop.
	for _, o := range c.layers.ownersOf(old[len(old)-1].id) {
		if o.slot != nil {
			if err := o.slot.replaceRun(old, merged.layers); err != nil {
				return err
			}
		}
	}
	for _, o := range c.layers.ownersOf(old[len(old)-1].id) {
		if o.snap != nil {
			if err := c.replaceInSnapshot(o.snap, old, merged.layers); err != nil {
				return fmt.Errorf("rewrite snapshot %s: %w", o.snap.id, err)
			}
		}
	}
	return nil
}

func (c *compactor) merge(ctx context.Context, layers []*layer) (*stack, error) {
	source, err := c.layers.openStack(layers)
	if err != nil {
		return nil, err
	}
	defer source.close()
	// A merge that cannot finish would only take the last free space from the guests for a while.
	if err := c.space.admit(int(dataBytes(source.extents())), false); err != nil {
		return nil, err
	}
	d := newDraft(c.layers.empty())
	d.keepAll = true
	defer d.discard()
	if err := d.copyFrom(source.extents(), source.readBlocks, func() error {
		return cmp.Or(ctx.Err(), c.space.admit(maxTransfer, false), atMergeWrite.Reach())
	}); err != nil {
		return nil, err
	}
	return d.seal(), nil
}

// replaced returns layers with the run old exchanged for merged, or false if it lacks that run.
func replaced(layers, old, merged []*layer) ([]*layer, bool) {
	i := slices.Index(layers, old[0])
	if i < 0 || len(layers) < i+len(old) || !slices.Equal(layers[i:i+len(old)], old) {
		return layers, false
	}
	return slices.Concat(layers[:i], merged, layers[i+len(old):]), true
}

func (sl *slot) replaceRun(old, merged []*layer) error {
	sl.mu.Lock()
	defer sl.mu.Unlock()
	if sl.view == nil {
		return nil
	}
	for _, head := range []**stack{&sl.memory, &sl.disk} {
		layers, ok := replaced((*head).layers, old, merged)
		if !ok {
			continue
		}
		shallow, err := (*head).set.openStack(layers)
		if err != nil {
			return err
		}
		deep := *head
		*head = shallow
		sl.assignLocked()
		deep.close()
		sl.top.below = sl.disk
		if sl.capture != nil {
			sl.capture.memory.below = sl.memory
		}
	}
	return nil
}

// replaceInSnapshot exchanges the run old for merged in a snapshot's stacks, and in its manifest if that is on disk.
func (c *compactor) replaceInSnapshot(snap *snapshot, old, merged []*layer) error {
	snap.mu.Lock()
	defer snap.mu.Unlock()
	memory, inMemory := replaced(snap.memory, old, merged)
	disk, inDisk := replaced(snap.disk, old, merged)
	if snap.deleted || !inMemory && !inDisk {
		return nil
	}
	c.layers.hold(merged...)
	if snap.unsynced == nil {
		if err := c.catalog.rewriteLocked(snap, memory, disk); err != nil {
			snap.maybeInManifest = append(snap.maybeInManifest, merged...)
			return err
		}
		defer c.layers.release(snap.maybeInManifest...)
		snap.maybeInManifest = nil
	}
	snap.memory = memory
	snap.disk = disk
	c.layers.assign(&snap.owner, memory, disk)
	// An open view would hand the deep stack to the next VM.
	c.views.dropLocked(snap)
	c.layers.release(old...)
	return nil
}
