package snapshots

import (
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/durable"
	"agentenv/internal/ids"
)

// layerSet is the folder of layers. It counts who needs each one and removes it with its last holder.
type layerSet struct {
	dir    string
	reader ImageReader
	// namesMu is locked to write a stub, and read-locked to remove a file. Without it, a layer
	// that is adopted from the bucket while its old file is being removed could lose its new stub.
	namesMu sync.RWMutex

	mu        sync.Mutex
	byID      map[string]*layer
	suspects  map[*owner]struct{} // the owners whose stacks the compactor has yet to look at
	undeleted []string            // the paths of unused layers whose removal failed
}

func newLayerSet(dir string, reader ImageReader) *layerSet {
	return &layerSet{dir: dir, reader: reader, byID: map[string]*layer{}, suspects: map[*owner]struct{}{}}
}

func (s *layerSet) count() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.byID)
}

// create returns a new, empty layer, held once.
func (s *layerSet) create() (*layer, error) {
	if err := atLayerCreate.Reach(); err != nil {
		return nil, err
	}
	l := &layer{id: ids.New(), refs: 1, reader: s.reader}
	l.path = filepath.Join(s.dir, l.id)
	f, err := os.OpenFile(l.path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	l.file = f
	s.mu.Lock()
	defer s.mu.Unlock()
	s.byID[l.id] = l
	return l, nil
}

// holdStored holds the layers that a manifest on disk names.
func (s *layerSet) holdStored(names []string) []*layer {
	s.mu.Lock()
	defer s.mu.Unlock()
	layers := make([]*layer, len(names))
	for i, id := range names {
		if s.byID[id] == nil {
			s.byID[id] = &layer{id: id, path: filepath.Join(s.dir, id), durable: true, reader: s.reader}
		}
		layers[i] = s.byID[id]
		layers[i].refs++
	}
	return layers
}

// hold adds a holder to layers that are held already.
func (s *layerSet) hold(layers ...*layer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range layers {
		l.refs++
	}
}

func (s *layerSet) release(layers ...*layer) {
	var unused []*layer
	s.mu.Lock()
	for _, l := range layers {
		l.refs--
		if l.refs == 0 {
			delete(s.byID, l.id)
			unused = append(unused, l)
		}
	}
	s.mu.Unlock()
	for _, l := range unused {
		l.mu.Lock()
		l.unloadLocked()
		l.mu.Unlock()
		s.remove(l.path)
	}
}

// remove deletes a file, and any that could not be deleted before.
func (s *layerSet) remove(path string) {
	s.namesMu.RLock()
	defer s.namesMu.RUnlock()
	s.mu.Lock()
	paths := slices.DeleteFunc(append(s.undeleted, path), func(path string) bool { return s.byID[filepath.Base(path)] != nil })
	s.undeleted = nil
	s.mu.Unlock()
	for _, path := range paths {
		if err := durable.Remove(atLayerRemove, path); err != nil {
			slog.Warn("cannot remove an unused layer", "error", err)
			s.mu.Lock()
			s.undeleted = append(s.undeleted, path)
			s.mu.Unlock()
		}
	}
}

// persist makes layers and their names durable.
func (s *layerSet) persist(layers ...*layer) error {
	var g errgroup.Group
	g.SetLimit(4)
	for _, l := range layers {
		g.Go(l.persist)
	}
	if err := g.Wait(); err != nil {
		return err
	}
	return durable.Step(atLayerSyncDir, func() error { return durable.SyncDir(s.dir) })
}

// sweep removes those of the named files that nothing holds: the remains of a crash.
func (s *layerSet) sweep(names []string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, name := range names {
		if s.byID[name] == nil {
			if err := os.Remove(filepath.Join(s.dir, name)); err != nil {
				return err
			}
		}
	}
	return nil
}

func layerIDs(layers []*layer) []string {
	names := make([]string, len(layers))
	for i, l := range layers {
		names[i] = l.id
	}
	return names
}
