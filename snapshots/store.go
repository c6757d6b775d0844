// Package snapshots stores VMs' memory and disks as stacks of immutable layers,
// and shows them to VMMs as ordinary files through FUSE.
//
// A Store is made of these parts. Each uses only parts that come after it:
//
//	capturer   turns what a paused VMM writes into a snapshot
//	compactor  merges layers in the background
//	slotTable  has the files of each VM
//	viewCache  has the snapshots that are open for restoring
//	catalog    has the snapshots and their manifests
//	layerSet   has the layer files, and counts their references
//
// Locks are taken in this order: snapshot.mu, slot.mu, slotTable.mu, catalog.mu, and then those of the
// view cache, the layers and the mounts. A second snapshot.mu is only ever taken with TryLock.
package snapshots

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"sync/atomic"

	"agentenv/internal/bucket"
	"agentenv/internal/byterange"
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
	capturer  *capturer
	compactor *compactor
	slots     *slotTable
	views     *viewCache
	catalog   *catalog
	layers    *layerSet

	space     *space
	imageUses *imageUses
	vms       *mount
	images    *imageFiles
	reads     *readCounts
}

// readCounts counts the FUSE reads that the kernel's cache could not serve, by kind of file.
type readCounts struct{ memory, disk, state atomic.Int64 }

// Open loads the snapshots in dir and mounts the store below mountDir.
func Open(dir, mountDir string, images ImageReader) (*Store, error) {
	layersDir := filepath.Join(dir, "layers")
	s := &Store{
		layers:    newLayerSet(layersDir, images),
		space:     &space{dir: layersDir, maxWait: maxWaitForRoom},
		imageUses: &imageUses{counts: imageCounts{}},
		reads:     new(readCounts),
	}
	var err error
	if s.catalog, err = openCatalog(filepath.Join(dir, "manifests"), s.layers, s.imageUses); err != nil {
		return nil, err
	}
	if s.vms, err = newMount(filepath.Join(mountDir, vmsMount)); err != nil {
		return nil, err
	}
	// Images have a connection of their own, or stalled image reads would hold up page faults.
	imageMount, err := newMount(filepath.Join(mountDir, imagesMount))
	if err != nil {
		s.vms.abort()
		return nil, err
	}
	s.images = &imageFiles{mount: imageMount, reader: images, open: map[string]*imageFile{}}
	s.views = newViewCache(s.catalog, s.layers, newMemoryFiles(s.vms, &s.reads.memory))
	s.slots = newSlotTable(s.views, s.catalog, s.layers, s.space, s.imageUses, s.vms, s.images, s.reads)
	s.compactor = newCompactor(s.views, s.catalog, s.layers, s.space)
	s.capturer = &capturer{compactor: s.compactor, slots: s.slots, catalog: s.catalog, layers: s.layers, space: s.space}
	return s, nil
}

// Unmount removes the mounts below mountDir, which a store that has died or has given up its privileges cannot do itself.
func Unmount(mountDir string) {
	for _, name := range []string{vmsMount, imagesMount} {
		(&mount{dir: filepath.Join(mountDir, name)}).abort()
	}
}

// StartCompactor begins the merging of layers. It is separate from Open so that the caller can change its user first.
func (s *Store) StartCompactor() { s.compactor.start() }

// Close unmounts the store if it has the privilege to, which ends any VM that still runs.
func (s *Store) Close() {
	s.compactor.stop()
	s.vms.abort()
	s.images.mount.abort()
}

// SetReserve says how much free space only pauses may use.
func (s *Store) SetReserve(bytes int64) error {
	s.space.setReserve(bytes)
	return nil
}

// OpenSlot makes the empty folders of a slot, so that a unit can bind them before it has a VM.
func (s *Store) OpenSlot(name string) error { return s.slots.open(name) }

// CloseSlot removes a slot and what its VM wrote since the last capture.
func (s *Store) CloseSlot(name string) {
	s.slots.close(name)
	s.compactor.wake()
}

// Attach makes a VM's files appear in its slot. It copies nothing.
func (s *Store) Attach(a Attachment) (Attached, error) { return s.slots.attach(a) }

// Warm fills the page cache with the pages that the slot's guest needs first.
// The kernel must know the inode, so the caller looks it up beforehand.
func (s *Store) Warm(slot string) error { return s.slots.warm(slot) }

// Occupied returns the parts of a slot's memory and disk that its layers have. The rest is zeros.
func (s *Store) Occupied(slot string) (map[string][]byterange.Range, error) {
	return s.slots.occupied(slot)
}

// Label sets a slot's sandbox and team.
func (s *Store) Label(a Attachment) error {
	sl, err := s.slots.find(a.Slot)
	if err != nil {
		return err
	}
	sl.label(a)
	return nil
}

// Console returns the last output of a slot's VMM.
func (s *Store) Console(slot string) ([]Line, error) {
	sl, err := s.slots.find(slot)
	if err != nil {
		return nil, err
	}
	return sl.console.tail(), nil
}

// DescribeSlot returns what is attached to a slot, which is zero if nothing is.
func (s *Store) DescribeSlot(name string) Platform { return s.slots.platform(name) }

// SlotLayers returns the layers that each VM reads.
func (s *Store) SlotLayers() map[string][]string { return s.slots.layerIDs() }

// BeginCapture readies a slot's output files. It reports whether the VMM must write all of
// memory, because an earlier diff may have been lost.
func (s *Store) BeginCapture(b Begin) (full bool, err error) { return s.capturer.begin(b) }

// AbortCapture drops a capture in progress, and returns the error of any write to it that failed.
func (s *Store) AbortCapture(slot string) error { return s.capturer.abort(slot) }

// CommitCapture turns what the paused VM wrote, and the top of its disk, into a snapshot.
// The snapshot can be restored at once, and survives a crash after Sync.
func (s *Store) CommitCapture(c Commit) (Captured, error) { return s.capturer.commit(c) }

// Sync returns once a snapshot and all its layers are on disk.
func (s *Store) Sync(id string) error { return s.catalog.sync(id) }

// Describe returns what a snapshot was taken of.
func (s *Store) Describe(id string) (Platform, error) { return s.catalog.describe(id) }

// Prepare opens a snapshot that a VM is likely to start from, and returns the name of its inode in the folder of views.
// Of the attachment it takes Snapshot, WriteOpens and Patchable.
func (s *Store) Prepare(a Attachment) (string, error) { return s.views.prepare(a) }

// WarmPrepared is like Warm, for a prepared snapshot that has no VM yet.
func (s *Store) WarmPrepared(id string) error { return s.views.warmPrepared(id) }

// Delete removes a snapshot, and the layers that nothing else needs. VMs restored from it keep running.
func (s *Store) Delete(id string) error {
	snap := s.catalog.find(id)
	if snap == nil {
		return nil
	}
	snap.mu.Lock()
	defer snap.mu.Unlock()
	if snap.deleted {
		return nil
	}
	if err := s.catalog.removeLocked(snap); err != nil {
		return err
	}
	s.views.dropLocked(snap)
	s.layers.assign(&snap.owner, nil, nil)
	s.layers.release(slices.Concat(snap.memory, snap.disk, snap.maybeInManifest)...)
	s.compactor.wake()
	return nil
}

// Export makes a snapshot durable and describes it. A merge may replace some of its layers at any time.
func (s *Store) Export(id string) (Exported, error) { return s.catalog.export(id) }

// Adopt adds a snapshot from the bucket, with a stub for each layer that is not here. It fetches nothing.
func (s *Store) Adopt(shared Shared) error { return s.catalog.adopt(shared) }

// Evict replaces layers that the bucket has with stubs, except those that a VM is using.
func (s *Store) Evict(files map[string]bucket.File) (err error) {
	// Two passes, since a base becomes idle only once the views that are patches over it have been closed.
	for range 2 {
		for id := range files {
			s.views.dropIdleUsersOf(id)
		}
	}
	for id, file := range files {
		err = errors.Join(err, s.layers.evict(id, file))
	}
	return err
}
