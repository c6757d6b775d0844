package snapshots

import (
	"errors"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"sync"

	"agentenv/internal/durable"
	"agentenv/internal/localrpc"
)

// snapshot is a manifest in memory. It has a reference to each of its layers.
type snapshot struct {
	id       string
	platform Platform
	damage   error // set if the manifest could not be read
	// pauseDone is set only for a pause that this process has taken. It is closed once the VM has ended, or has been captured again.
	pauseDone chan struct{}
	owner     owner

	mu           sync.Mutex
	memory, disk []*layer
	// maybeInManifest has merged layers that are kept because a rewrite of the manifest failed, but may have reached the disk.
	maybeInManifest []*layer
	unsynced        *manifest // nil once the manifest is on disk
	view            *view     // nil unless the view cache has it open
	deleted         bool
}

// catalog has all snapshots, and keeps their manifests on disk.
type catalog struct {
	dir       string
	layers    *layerSet
	imageUses *imageUses
	// adoptMu lets one adoption run at a time, so that none adds a snapshot twice. It is taken before all other locks.
	adoptMu sync.Mutex

	mu      sync.Mutex
	byID    map[string]*snapshot
	damaged int // snapshots that could not be read
}

// openCatalog loads the manifests in dir, and removes the layers that none of them names.
func openCatalog(dir string, layers *layerSet, uses *imageUses) (*catalog, error) {
	c := &catalog{dir: dir, layers: layers, imageUses: uses, byID: map[string]*snapshot{}}
	layerFiles, err := durable.OpenDir(layers.dir)
	if err != nil {
		return nil, err
	}
	manifests, err := durable.OpenDir(dir)
	if err != nil {
		return nil, err
	}
	for _, id := range manifests {
		m, err := readManifest(c.manifestPath(id))
		if errors.Is(err, durable.ErrNewerFormat) {
			return nil, err
		}
		if err != nil {
			slog.Error("a snapshot cannot be read; leftover layers are kept in case they are its own", "error", err)
			c.add(&snapshot{id: id, damage: err})
			continue
		}
		c.add(c.fromManifest(id, m))
	}
	if c.damaged > 0 {
		return c, nil
	}
	return c, layers.sweep(layerFiles)
}

// fromManifest returns the snapshot that m describes, with its layers held.
func (c *catalog) fromManifest(id string, m manifest) *snapshot {
	return &snapshot{id: id, platform: m.Platform, memory: c.layers.holdStored(m.Memory), disk: c.layers.holdStored(m.Disk)}
}

func (c *catalog) manifestPath(id string) string { return filepath.Join(c.dir, id) }

// add registers a snapshot whose layers are held already.
func (c *catalog) add(snap *snapshot) {
	snap.owner.snap = snap
	c.layers.assign(&snap.owner, snap.memory, snap.disk)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.byID[snap.id] = snap
	c.imageUses.add(snap.platform, 1)
	if snap.damage != nil {
		c.damaged++
	}
}

// removeLocked deletes a snapshot's manifest and forgets it. The caller holds snap.mu, and releases the layers.
func (c *catalog) removeLocked(snap *snapshot) error {
	if err := durable.Remove(atManifestRemove, c.manifestPath(snap.id)); err != nil {
		return err
	}
	snap.deleted = true
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.byID, snap.id)
	c.imageUses.add(snap.platform, -1)
	if snap.damage != nil {
		c.damaged--
	}
	return nil
}

// find returns nil if there is no such snapshot.
func (c *catalog) find(id string) *snapshot {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byID[id]
}

func (c *catalog) all() []*snapshot {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.byID))
}

func (c *catalog) count() (all, damaged int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.byID), c.damaged
}

// lock returns an intact snapshot with its lock held.
func (c *catalog) lock(id string) (*snapshot, error) {
	if snap := c.find(id); snap != nil {
		if snap.damage != nil {
			return nil, snap.damage
		}
		snap.mu.Lock()
		if !snap.deleted {
			return snap, nil
		}
		snap.mu.Unlock()
	}
	return nil, localrpc.NotFound("snapshot %s is not in the store", id)
}

func (c *catalog) describe(id string) (Platform, error) {
	snap, err := c.lock(id)
	if err != nil {
		return Platform{}, err
	}
	defer snap.mu.Unlock()
	return snap.platform, nil
}

// openDisk opens a snapshot's disk, for the caller to close.
func (c *catalog) openDisk(id string) (*stack, error) {
	snap, err := c.lock(id)
	if err != nil {
		return nil, err
	}
	defer snap.mu.Unlock()
	return c.layers.openStack(snap.disk)
}

// manifestLocked returns the snapshot's manifest with its current layers. The caller holds snap.mu.
func (c *catalog) manifestLocked(snap *snapshot) (m manifest, err error) {
	if snap.unsynced != nil {
		m = *snap.unsynced
	} else if m, err = readManifest(c.manifestPath(snap.id)); err != nil {
		return m, err
	}
	m.Memory = layerIDs(snap.memory)
	m.Disk = layerIDs(snap.disk)
	return m, nil
}

// rewriteLocked makes the manifest on disk name other layers. The caller holds snap.mu.
func (c *catalog) rewriteLocked(snap *snapshot, memory, disk []*layer) error {
	m, err := c.manifestLocked(snap)
	if err != nil {
		return err
	}
	m.Memory = layerIDs(memory)
	m.Disk = layerIDs(disk)
	if err := writeManifest(c.manifestPath(snap.id), m); err != nil {
		return err
	}
	return atRewritten.Reach()
}

// sync makes a snapshot durable. The manifest is the commit point: layers that no manifest names are removed at the next start.
func (c *catalog) sync(id string) error {
	snap, err := c.lock(id)
	if err != nil {
		return err
	}
	defer snap.mu.Unlock()
	if snap.unsynced == nil {
		return nil
	}
	if err := c.layers.persist(slices.Concat(snap.memory, snap.disk)...); err != nil {
		return err
	}
	m, err := c.manifestLocked(snap)
	if err != nil {
		return err
	}
	if err := writeManifest(c.manifestPath(id), m); err != nil {
		return err
	}
	snap.unsynced = nil
	return nil
}
