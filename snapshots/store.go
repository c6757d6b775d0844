// Package snapshots stores VMs' memory and disks as stacks of immutable layers,
// and shows them to VMMs as ordinary files through FUSE.
//
// Locks are taken in this order: snapshot.mu, slot.mu, Store.mu, then those of layers and mounts.
package snapshots

import (
	"container/list"
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/time/rate"

	"agentenv/internal/bucket"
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

	space        *space
	compactor    compactor
	consoleRate  *rate.Limiter
	adopting     sync.Mutex
	maxIdleViews int

	mu        sync.Mutex
	snapshots map[string]*snapshot
	slots     map[string]*slot
	open      map[*view]*snapshot // those that have a view
	idle      list.List           // those views that no VM uses, the one that was used last at the back
	bases     map[string]*view    // by the top layer of their memory
	imageUses imageCounts
	damaged   int // snapshots that could not be read
}

// snapshot is a manifest's place in the store. It holds its layers.
type snapshot struct {
	id       string
	platform Platform
	damage   error // set if the manifest could not be read
	// settled is set for a pause that this process has taken, and closed once its VM has ended or has gone on.
	settled chan struct{}
	owner   owner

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
		layers:    &layerSet{dir: filepath.Join(dir, "layers"), byID: map[string]*layer{}, deep: map[*owner]struct{}{}, reader: images},
		space:     &space{dir: filepath.Join(dir, "layers"), patience: roomPatience},
		snapshots: map[string]*snapshot{},
		slots:     map[string]*slot{},
		open:      map[*view]*snapshot{},
		bases:     map[string]*view{},
		imageUses: imageCounts{},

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
	for _, id := range manifests {
		m, err := readManifest(s.manifestPath(id))
		if errors.Is(err, durable.ErrNewerFormat) {
			return err
		}
		if err != nil {
			slog.Error("a snapshot cannot be read; leftover layers are kept in case they are its own", "error", err)
			s.add(&snapshot{id: id, damage: err})
			continue
		}
		s.add(&snapshot{id: id, platform: m.Platform, memory: s.layers.holdStored(m.Memory), disk: s.layers.holdStored(m.Disk)})
	}
	if s.damaged > 0 {
		return nil
	}
	return s.layers.sweep(layerFiles)
}

// add makes a snapshot known, which holds its layers already.
func (s *Store) add(snap *snapshot) {
	snap.owner.snap = snap
	s.layers.assign(&snap.owner, snap.memory, snap.disk)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.snapshots[snap.id] = snap
	if s.imageUses.add(snap.platform, 1); snap.damage != nil {
		s.damaged++
	}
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
	if s.imageUses.add(snap.platform, -1); snap.damage != nil {
		s.damaged--
	}
	s.mu.Unlock()
	s.dropViewLocked(snap)
	s.layers.assign(&snap.owner, nil, nil)
	s.layers.release(slices.Concat(snap.memory, snap.disk, snap.maybe)...)
	return nil
}

// Describe returns what a snapshot was taken of.
func (s *Store) Describe(id string) (Platform, error) {
	snap, err := s.lockSnapshot(id)
	if err != nil {
		return Platform{}, err
	}
	defer snap.mu.Unlock()
	return snap.platform, nil
}
