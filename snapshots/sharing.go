package snapshots

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"

	"agentenv/internal/bucket"
	"agentenv/internal/ids"
	"agentenv/internal/localrpc"
)

// Exported is a snapshot as another store needs it, besides the files of its layers.
type Exported struct {
	Platform Platform        `json:"machine"`
	Manifest json.RawMessage `json:"manifest"`
	Layers   []string        `json:"layers"`
}

// Export makes a snapshot durable and describes it. A merge may replace some of its layers at any time.
func (s *Store) Export(id string) (e Exported, err error) {
	if err := s.Sync(id); err != nil {
		return e, err
	}
	snap, err := s.lockSnapshot(id)
	if err != nil {
		return e, err
	}
	defer snap.mu.Unlock()
	m, err := s.manifestLocked(snap)
	if err == nil {
		e.Manifest, err = encodeManifest(m)
	}
	e.Platform, e.Layers = m.Platform, slices.Concat(m.Memory, m.Disk)
	return e, err
}

// Shared is a snapshot in the bucket.
type Shared struct {
	ID       string                 `json:"id"`
	Manifest json.RawMessage        `json:"manifest"`
	Layers   map[string]bucket.File `json:"layers"`
}

// Adopt adds a snapshot from the bucket, with a stub for each layer that is not here. It fetches nothing.
func (s *Store) Adopt(shared Shared) error {
	m, err := decodeManifest("snapshot "+shared.ID, shared.Manifest)
	if err != nil {
		return err
	} else if !ids.Valid(shared.ID) {
		return localrpc.Invalid("malformed snapshot ID %q", shared.ID)
	}
	s.adopting.Lock()
	defer s.adopting.Unlock()
	if _, err := s.Describe(shared.ID); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	snap := &snapshot{id: shared.ID, platform: m.Platform, memory: s.layers.holdStored(m.Memory), disk: s.layers.holdStored(m.Disk)}
	layers := slices.Concat(snap.memory, snap.disk)
	for _, l := range layers {
		if err == nil {
			err = s.layers.stubIfMissing(l, shared.Layers[l.id])
		}
	}
	if err == nil {
		if err = writeManifest(s.manifestPath(snap.id), m); err != nil {
			_ = os.Remove(s.manifestPath(snap.id)) // it may have its name already
		}
	}
	if err != nil {
		s.layers.release(layers...)
		return err
	}
	s.add(snap)
	return nil
}

func (s *layerSet) stubIfMissing(l *layer, file bucket.File) error {
	s.naming.Lock()
	defer s.naming.Unlock()
	if _, err := os.Stat(l.path); !errors.Is(err, fs.ErrNotExist) {
		return err
	} else if file.Size == 0 {
		return l.damaged("the bucket has no file for it")
	}
	return stubFiles.WriteFile(l.path, file.Stub(), 0o600)
}

// Evict leaves only stubs of layers that the bucket has, except of those that a VM is using.
func (s *Store) Evict(files map[string]bucket.File) (err error) {
	// Twice, since a base is idle only once the views above it have gone.
	for _, id := range slices.Repeat(slices.Collect(maps.Keys(files)), 2) {
		for _, o := range s.layers.ownersOf(id) {
			if snap := o.snap; snap != nil {
				snap.mu.Lock()
				if snap.view != nil && snap.view.idle() {
					s.dropViewLocked(snap)
				}
				snap.mu.Unlock()
			}
		}
	}
	for id, file := range files {
		err = errors.Join(err, s.layers.evict(id, file))
	}
	return err
}

func (s *layerSet) evict(id string, file bucket.File) error {
	s.naming.Lock()
	defer s.naming.Unlock()
	s.mu.Lock()
	l := s.byID[id]
	s.mu.Unlock()
	if l == nil || !l.mu.TryLock() {
		return nil
	}
	defer l.mu.Unlock()
	if !l.durable || l.opens > 0 {
		return nil
	}
	return stubFiles.WriteFile(l.path, file.Stub(), 0o600)
}

// readFile reads the file of a layer, which may be in the bucket.
func (l *layer) readFile(p []byte, off int64, patience bucket.Patience) error {
	if l.far.Size == 0 {
		_, err := l.file.ReadAt(p, off)
		return err
	}
	for part := range slices.Chunk(p, maxTransfer) {
		for waited := time.Duration(0); ; waited += imageRetryDelay {
			err := l.reader.ReadFile(context.Background(), bucket.Read{File: l.far, Offset: off, Patience: patience}, part)
			if err == nil {
				break
			} else if patience != bucket.Wait || !errors.Is(err, localrpc.ErrUnavailable) || waited >= imagePatience {
				return err
			}
			time.Sleep(imageRetryDelay)
		}
		off += int64(len(part))
	}
	return nil
}
