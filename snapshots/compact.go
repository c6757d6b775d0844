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
	signal chan struct{}
	stop   func()
	// merging is locked by the lowest layer of a run.
	merging keyed.Locks
}

func (c *compactor) wake() {
	select {
	case c.signal <- struct{}{}:
	default:
	}
}

// StartCompactor begins the merging of deep stacks. It is apart from Open so that the caller can change its user first.
func (s *Store) StartCompactor() {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	s.compactor.stop = func() { cancel(); <-done }
	go func() {
		defer close(done)
		for {
			s.compact(ctx)
			select {
			case <-s.compactor.signal:
			case <-ctx.Done():
				return
			}
		}
	}()
}

// compact goes once over the deep stacks. One that fails stays as it was, and is tried again at the next pass.
func (s *Store) compact(ctx context.Context) {
	var g errgroup.Group
	g.SetLimit(max(1, runtime.NumCPU()/4))
	for _, o := range s.layers.deepOwners() {
		for stack := range len(o.stacks) {
			g.Go(func() error {
				if err := s.compactStack(ctx, o, stack); err != nil && ctx.Err() == nil {
					slog.Warn("cannot compact a stack of layers", "error", err)
				}
				return nil
			})
		}
	}
	_ = g.Wait()
}

func (s *Store) compactStack(ctx context.Context, o *owner, stack int) error {
	layers := s.layers.holdIfDeep(o, stack)
	if layers == nil {
		return nil
	}
	// Relatives take turns, since one merge most often serves them all.
	unlock, err := s.compactor.merging.Lock(ctx, upperRun(layers)[0].id)
	if s.layers.release(layers...); err != nil {
		return err
	}
	defer unlock()
	if layers = s.layers.holdIfDeep(o, stack); layers == nil {
		return nil
	}
	defer s.layers.release(layers...)
	return s.mergeUpper(ctx, layers)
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
func (s *Store) mergeUpper(ctx context.Context, layers []*layer) error {
	old := upperRun(layers)
	merged, err := s.merge(ctx, old)
	if err != nil {
		return err
	}
	defer merged.close()
	if err := s.layers.persist(merged.layers...); err != nil {
		return err
	}
	if err := atMerged.Reach(); err != nil {
		return err
	}
	// Slots first, so that the snapshots which they take meanwhile are among the rest.
	for _, o := range s.layers.ownersOf(old[len(old)-1].id) {
		if o.slot != nil {
			if err := o.slot.replaceRun(old, merged.layers); err != nil {
				return err
			}
		}
	}
	for _, o := range s.layers.ownersOf(old[len(old)-1].id) {
		if o.snap != nil {
			if err := s.replaceRun(o.snap, old, merged.layers); err != nil {
				return fmt.Errorf("rewrite snapshot %s: %w", o.snap.id, err)
			}
		}
	}
	return nil
}

func (s *Store) merge(ctx context.Context, layers []*layer) (*stack, error) {
	source, err := s.layers.openStack(layers)
	if err != nil {
		return nil, err
	}
	defer source.close()
	d := newDraft(s.layers.empty())
	d.keepAll = true
	defer d.discard()
	buf := make([]byte, maxTransfer)
	for _, r := range source.runs {
		for block := r.Start; block < r.end(); {
			if err := cmp.Or(ctx.Err(), s.space.admit(maxTransfer, false), atMergeWrite.Reach()); err != nil {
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

func (s *Store) replaceRun(snap *snapshot, old, merged []*layer) error {
	snap.mu.Lock()
	defer snap.mu.Unlock()
	memory, inMemory := replaced(snap.memory, old, merged)
	disk, inDisk := replaced(snap.disk, old, merged)
	if snap.deleted || !inMemory && !inDisk {
		return nil
	}
	s.layers.hold(merged...)
	if snap.unsynced == nil {
		m, err := s.manifestLocked(snap)
		if err == nil {
			m.Memory, m.Disk = layerIDs(memory), layerIDs(disk)
			err = writeManifest(s.manifestPath(snap.id), m)
		}
		if err == nil {
			err = atRewritten.Reach()
		}
		if err != nil { // the new manifest may have reached the disk even so
			snap.maybe = append(snap.maybe, merged...)
			return err
		}
		defer s.layers.release(snap.maybe...)
		snap.maybe = nil
	}
	snap.memory, snap.disk = memory, disk
	s.layers.assign(&snap.owner, memory, disk)
	// An open view would hand the deep stack to the next VM.
	s.dropViewLocked(snap)
	s.layers.release(old...)
	return nil
}
