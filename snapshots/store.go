// Package snapshots stores VMs' memory and disks as stacks of immutable layers,
// and shows them to VMMs as ordinary files through FUSE.
//
// Locks are taken in this order: snapshot.mu, slot.mu, Store.mu, then those of layers and mounts.
package snapshots

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"agentenv/bucket"
	"agentenv/internal/durable"
	"agentenv/internal/localrpc"
)

// DriveSize is the size that every drive shows. It is fixed so that one blank snapshot fits any image and disk.
const DriveSize = 1 << 40

// ImageReader reads the block device of an image, and the files of the bucket.
type ImageReader interface {
	ReadImage(ctx context.Context, image string, p []byte, off int64) error
	ReadFile(ctx context.Context, r bucket.Read, p []byte) error
}

// Store owns a folder of snapshots and the mounts that serve them.
type Store struct {
	dir    string
	layers *layerSet
	images *imageFiles
	vms    *mount
	views  *node // the folder that keeps each view's inode, and so its pages, cached between VMs

	reads    struct{ memory, disk, state atomic.Int64 }
	captures atomic.Int64
	uses     atomic.Int64 // a clock for the order in which views were used

	space        *space
	compactor    compactor
	consoleRate  *rate.Limiter
	adopting     sync.Mutex
	maxIdleViews int

	mu        sync.Mutex
	snapshots map[string]*snapshot
	slots     map[string]*slot
	open      map[*view]*snapshot // those that have a view
}

// snapshot is a manifest's place in the store. It holds its layers.
type snapshot struct {
	id      string
	machine Machine
	damage  error // set if the manifest could not be read
	// settled is set for a pause that this process has taken, and closed once its VM has ended or has gone on.
	settled chan struct{}

	mu           sync.Mutex
	memory, disk []*layer
	// maybe has merged layers that its manifest may name after a rewrite that failed.
	maybe    []*layer
	unsynced *manifest // nil once the manifest is on disk
	view     *view     // nil unless it has been used lately
	deleted  bool
}

// Open loads the snapshots in dir and mounts the store below mountDir.
func Open(dir, mountDir string, images ImageReader) (*Store, error) {
	s := &Store{
		dir:       dir,
		layers:    &layerSet{dir: filepath.Join(dir, "layers"), byID: map[string]*layer{}, reader: images},
		space:     &space{dir: filepath.Join(dir, "layers"), patience: roomPatience},
		snapshots: map[string]*snapshot{},
		slots:     map[string]*slot{},
		open:      map[*view]*snapshot{},

		compactor:    compactor{signal: make(chan struct{}, 1), stop: func() {}},
		consoleRate:  rate.NewLimiter(allLinesPerSecond, allLineBurst),
		maxIdleViews: affordableIdleViews(),
	}
	if err := s.load(); err != nil {
		return nil, err
	}
	var err error
	if s.vms, err = newMount(filepath.Join(mountDir, vmsMount)); err != nil {
		return nil, err
	}
	s.views = s.vms.newDir()
	s.vms.link(s.vms.root, viewsDir, s.views)
	// Images have a connection of their own, or stalled image reads would hold up page faults.
	imageMount, err := newMount(filepath.Join(mountDir, imagesMount))
	if err != nil {
		s.vms.abort()
		return nil, err
	}
	s.images = &imageFiles{mount: imageMount, reader: images, open: map[string]*imageFile{}}
	return s, nil
}

// Unmount removes the mounts below mountDir, which a store that has died or has given up its privileges cannot do itself.
func Unmount(mountDir string) {
	for _, name := range []string{vmsMount, imagesMount} {
		(&mount{dir: filepath.Join(mountDir, name)}).abort()
	}
}

// Close unmounts the store if it may, which ends any VM that still runs.
func (s *Store) Close() {
	s.compactor.stop()
	s.vms.abort()
	s.images.mount.abort()
}

func (s *Store) manifestPath(id string) string { return filepath.Join(s.dir, "manifests", id) }

func (s *Store) load() error {
	layerFiles, err := durable.OpenDir(s.layers.dir)
	if err != nil {
		return err
	}
	manifests, err := durable.OpenDir(s.manifestPath(""))
	if err != nil {
		return err
	}
	intact := true
	for _, id := range manifests {
		m, err := readManifest(s.manifestPath(id))
		if errors.Is(err, durable.ErrNewerFormat) {
			return err
		}
		if err != nil {
			slog.Error("a snapshot cannot be read; leftover layers are kept in case they are its own", "error", err)
			s.snapshots[id], intact = &snapshot{id: id, damage: err}, false
			continue
		}
		s.snapshots[id] = &snapshot{
			id: id, machine: m.Machine, memory: s.layers.holdStored(m.Memory), disk: s.layers.holdStored(m.Disk),
		}
	}
	if !intact {
		return nil
	}
	return s.layers.sweep(layerFiles)
}

// lockSnapshot returns an intact snapshot with its lock held.
func (s *Store) lockSnapshot(id string) (*snapshot, error) {
	s.mu.Lock()
	snap := s.snapshots[id]
	s.mu.Unlock()
	if snap != nil {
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

// manifestLocked returns the snapshot's manifest with its current layers.
func (s *Store) manifestLocked(snap *snapshot) (m manifest, err error) {
	if snap.unsynced != nil {
		m = *snap.unsynced
	} else if m, err = readManifest(s.manifestPath(snap.id)); err != nil {
		return m, err
	}
	m.Memory, m.Disk = layerIDs(snap.memory), layerIDs(snap.disk)
	return m, nil
}

// Sync returns once a snapshot and all its layers are on disk. The manifest is the commit point:
// layers that no manifest names are swept at the next start.
func (s *Store) Sync(id string) error {
	snap, err := s.lockSnapshot(id)
	if err != nil {
		return err
	}
	defer snap.mu.Unlock()
	if snap.unsynced == nil {
		return nil
	}
	if err := s.layers.persist(slices.Concat(snap.memory, snap.disk)...); err != nil {
		return err
	}
	m, err := s.manifestLocked(snap)
	if err != nil {
		return err
	}
	if err := writeManifest(s.manifestPath(id), m); err != nil {
		return err
	}
	snap.unsynced = nil
	return nil
}

// Delete removes a snapshot, and the layers that nothing else needs. VMs restored from it run on.
func (s *Store) Delete(id string) error {
	s.mu.Lock()
	snap := s.snapshots[id]
	s.mu.Unlock()
	if snap == nil {
		return nil
	}
	snap.mu.Lock()
	defer snap.mu.Unlock()
	if snap.deleted {
		return nil
	}
	if err := durable.Remove(atManifestRemove, s.manifestPath(id)); err != nil {
		return err
	}
	snap.deleted = true
	s.mu.Lock()
	delete(s.snapshots, id)
	s.mu.Unlock()
	s.dropViewLocked(snap)
	s.layers.release(slices.Concat(snap.memory, snap.disk, snap.maybe)...)
	return nil
}

// Describe returns what a snapshot was taken of.
func (s *Store) Describe(id string) (Machine, error) {
	snap, err := s.lockSnapshot(id)
	if err != nil {
		return Machine{}, err
	}
	defer snap.mu.Unlock()
	return snap.machine, nil
}

// Inventory is what the store has.
type Inventory struct {
	Snapshots map[string]Machine `json:"snapshots"`
	// Slots are the open slots. One that nothing is attached to has a zero Machine.
	Slots map[string]Machine `json:"slots"`
	// Damaged means that some snapshot could not be read, so what it refers to is unknown.
	Damaged bool `json:"damaged"`
}

// Inventory lists the snapshots and slots.
func (s *Store) Inventory() Inventory {
	inv := Inventory{Snapshots: map[string]Machine{}, Slots: map[string]Machine{}}
	// One lock covers both lists, or an image could pass from a snapshot to a slot unseen.
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, snap := range s.snapshots {
		inv.Snapshots[id] = snap.machine
		inv.Damaged = inv.Damaged || snap.damage != nil
	}
	for name, sl := range s.slots {
		inv.Slots[name] = sl.machine
	}
	return inv
}

// SlotLayers returns the layers that each VM reads.
func (s *Store) SlotLayers() map[string][]string {
	_, slots := s.contents()
	found := map[string][]string{}
	for _, sl := range slots {
		sl.mu.RLock()
		if sl.view != nil {
			found[sl.name] = layerIDs(slices.Concat(sl.view.memory.layers, sl.memory.layers, sl.disk.layers))
		}
		sl.mu.RUnlock()
	}
	return found
}

func (s *Store) contents() ([]*snapshot, []*slot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.snapshots)), slices.Collect(maps.Values(s.slots))
}

// Stats are counts since the store started, and its present contents.
type Stats struct {
	// FUSEReads counts the reads that the kernel's cache could not serve, by kind of file.
	FUSEReads map[string]int64 `json:"fuseReads"`
	Captures  int64            `json:"captures"`
	Snapshots int              `json:"snapshots"`
	Layers    int              `json:"layers"`
	Slots     int              `json:"slots"`
	// Busy is the time that VMs have waited for reads and writes.
	Busy time.Duration `json:"busyNanoseconds"`
	// ReserveBytes is the free space that only pauses may use.
	ReserveBytes int64 `json:"reserveBytes"`
}

// Stats returns the store's counters.
func (s *Store) Stats() Stats {
	snapshots, slots := s.contents()
	s.layers.mu.Lock()
	defer s.layers.mu.Unlock()
	return Stats{
		FUSEReads: map[string]int64{
			"memory": s.reads.memory.Load(), "disk": s.reads.disk.Load(),
			"state": s.reads.state.Load(), "image": s.images.reads.Load(),
		},
		Captures: s.captures.Load(), Snapshots: len(snapshots), Layers: len(s.layers.byID), Slots: len(slots),
		Busy: time.Duration(s.vms.busy.Load() + s.images.mount.busy.Load()), ReserveBytes: s.space.reserve.Load(),
	}
}
