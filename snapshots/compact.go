package snapshots

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/keyed"
)

// maxDepth is the depth past which the upper layers of a stack are merged.
const maxDepth = 32

func tooDeep(layers []*layer) bool { return len(layers) > maxDepth }

// compactor merges layers in the background, so that a sandbox paused all week keeps few files and little dead data.
type compactor struct {
	views   *viewCache
	catalog *catalog
	layers  *layerSet
	space   *space

	signal chan struct{}
	stop   func() // ends the background work and waits for it
	// merging has a lock for each run that is being merged, named for the run's lowest layer.
	merging keyed.Locks
}

func newCompactor(views *viewCache, catalog *catalog, layers *layerSet, space *space) *compactor {
	return &compactor{views: views, catalog: catalog, layers: layers, space: space, signal: make(chan struct{}, 1), stop: func() {}}
}

func (c *compactor) wake() {
	select {
	case c.signal <- struct{}{}:
	default:
	}
}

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
			case <-ctx.Done():
				return
			}
		}
	}()
}

// compact goes once over the deep stacks. One that fails stays as it was, and is tried again at the next pass.
func (c *compactor) compact(ctx context.Context) {
	var g errgroup.Group
	g.SetLimit(max(1, runtime.NumCPU()/4))
	for _, o := range c.layers.deepOwners() {
		for stack := range len(o.stacks) {
			g.Go(func() error {
				if err := c.compactStack(ctx, o, stack); err != nil && ctx.Err() == nil {
					slog.Warn("cannot compact a stack of layers", "error", err)
				}
				return nil
			})
		}
	}
	_ = g.Wait()
}

func (c *compactor) compactStack(ctx context.Context, o *owner, stack int) error {
	layers := c.layers.holdIfDeep(o, stack)
	if layers == nil {
		return nil
	}
	// Stacks that share the run wait for each other, since one merge usually makes all of them shallow.
	unlock, err := c.merging.Lock(ctx, upperRun(layers)[0].id)
	c.layers.release(layers...)
	if err != nil {
		return err
	}
	defer unlock()
	layers = c.layers.holdIfDeep(o, stack)
	if layers == nil {
		return nil
	}
	defer c.layers.release(layers...)
	return c.mergeUpper(ctx, layers)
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

// mergeUpper replaces a run of layers with one that means the same over any base, wherever that run occurs.
func (c *compactor) mergeUpper(ctx context.Context, layers []*layer) error {
	old := upperRun(layers)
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
	d := newDraft(c.layers.empty())
	d.keepAll = true
	defer d.discard()
	buf := make([]byte, maxTransfer)
	for _, r := range source.runs {
		for block := r.Start; block < r.end(); {
			if err := cmp.Or(ctx.Err(), c.space.admit(maxTransfer, false), atMergeWrite.Reach()); err != nil {
				return nil, err
			}
			n := min(r.end()-block, maxTransfer/BlockSize)
			if err := source.readBlocks(buf[:n*BlockSize], block); err != nil {
				return nil, err
			}
			if err := d.writeBlocks(buf[:n*BlockSize], block); err != nil {
				return nil, err
			}
			block += n
		}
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
