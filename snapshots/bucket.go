package snapshots

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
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

func (c *catalog) export(id string) (Exported, error) {
	if err := c.sync(id); err != nil {
		return Exported{}, err
	}
	snap, err := c.lock(id)
	if err != nil {
		return Exported{}, err
	}
	defer snap.mu.Unlock()
	m, err := c.manifestLocked(snap)
	if err != nil {
		return Exported{}, err
	}
	encoded, err := encodeManifest(m)
	return Exported{Platform: m.Platform, Manifest: encoded, Layers: slices.Concat(m.Memory, m.Disk)}, err
}

// Shared is a snapshot in the bucket.
type Shared struct {
	ID       string                 `json:"id"`
	Manifest json.RawMessage        `json:"manifest"`
	Layers   map[string]bucket.File `json:"layers"`
}

func (c *catalog) adopt(shared Shared) error {
	m, err := decodeManifest("snapshot "+shared.ID, shared.Manifest)
	if err != nil {
		return err
	}
	if !ids.Valid(shared.ID) {
		return localrpc.Invalid("malformed snapshot ID %q", shared.ID)
	}
	c.adoptMu.Lock()
	defer c.adoptMu.Unlock()
	if _, err := c.describe(shared.ID); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	snap := c.fromManifest(shared.ID, m)
	layers := slices.Concat(snap.memory, snap.disk)
	if err := c.writeAdopted(shared, m, layers); err != nil {
		c.layers.release(layers...)
		return err
	}
	c.add(snap)
	return nil
}

// writeAdopted writes a stub for each missing layer, and then the manifest.
func (c *catalog) writeAdopted(shared Shared, m manifest, layers []*layer) error {
	for _, l := range layers {
		if err := c.layers.stubIfMissing(l, shared.Layers[l.id]); err != nil {
			return err
		}
	}
	path := c.manifestPath(shared.ID)
	if err := writeManifest(path, m); err != nil {
		_ = os.Remove(path) // the write may have failed after its rename
		return err
	}
	return nil
}

func (s *layerSet) stubIfMissing(l *layer, file bucket.File) error {
	s.namesMu.Lock()
	defer s.namesMu.Unlock()
	if _, err := os.Stat(l.path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if file.Size == 0 {
		return l.damaged("the bucket has no file for it")
	}
	return stubFiles.WriteFile(l.path, file.Stub(), 0o600)
}

// evict replaces a layer's file with a stub, unless the layer is open or not yet durable.
func (s *layerSet) evict(id string, file bucket.File) error {
	s.namesMu.Lock()
	defer s.namesMu.Unlock()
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
	if l.remote.Size == 0 {
		_, err := l.file.ReadAt(p, off)
		return err
	}
	for part := range slices.Chunk(p, maxTransfer) {
		for waited := time.Duration(0); ; waited += imageRetryDelay {
			err := l.reader.ReadFile(context.Background(), bucket.Read{File: l.remote, Offset: off, Patience: patience}, part)
			if err == nil {
				break
			}
			if patience != bucket.Wait || !errors.Is(err, localrpc.ErrUnavailable) || waited >= maxWaitForImages {
				return err
			}
			time.Sleep(imageRetryDelay)
		}
		off += int64(len(part))
	}
	return nil
}
