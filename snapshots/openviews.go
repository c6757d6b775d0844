package snapshots

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/localrpc"
)

const (
	settleLimit = 50 * time.Millisecond
	// A view that no VM uses still has its layers' descriptors and indexes, which the kernel cannot reclaim as it does its pages.
	// The store keeps one for this much of the host's memory.
	memoryPerIdleView = 256 << 20
	minIdleViews      = 16
)

func affordableIdleViews() int {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // fails only for a bad pointer
	return max(minIdleViews, int(info.Totalram*uint64(info.Unit)/memoryPerIdleView))
}

// useViewOf returns the view of a snapshot, for the caller to release.
func (s *Store) useViewOf(a Attachment) (*view, error) {
	s.awaitSettled(a.Snapshot)
	snap, err := s.lockSnapshot(a.Snapshot)
	if err != nil {
		return nil, err
	}
	defer snap.mu.Unlock()
	if snap.platform.DiskOnly {
		return nil, localrpc.Invalid("snapshot %s has no memory", snap.id)
	}
	for _, l := range slices.Concat(snap.memory, snap.disk) {
		if err := l.checkIfTouched(); err != nil {
			return nil, err
		}
	}
	if snap.view == nil {
		v, err := s.openViewOf(snap)
		if err != nil {
			return nil, err
		}
		s.publish(v, a.WriteOpens)
		s.setViewLocked(snap, v)
	}
	if a.Patchable {
		s.findPatch(snap.view)
	}
	s.holdView(snap.view)
	return snap.view, nil
}

// awaitSettled lets a resume that follows its pause at once get the inode which that is about to pass on.
func (s *Store) awaitSettled(id string) {
	s.mu.Lock()
	snap := s.snapshots[id]
	s.mu.Unlock()
	if snap != nil && snap.settled != nil {
		select {
		case <-snap.settled:
		case <-time.After(settleLimit):
		}
	}
}

// Prepare opens a snapshot that a VM is likely to start from, and returns the name of its inode in the folder of views.
// Of the attachment it takes Snapshot, WriteOpens and Patchable.
func (s *Store) Prepare(a Attachment) (string, error) {
	v, err := s.useViewOf(a)
	if err != nil {
		return "", err
	}
	defer s.trimViews()
	defer s.releaseView(v)
	mapped, _ := v.mapped(a.Patchable)
	return mapped.file.name, nil
}

// WarmPrepared is Warm for a snapshot that has no VM yet.
func (s *Store) WarmPrepared(id string) error {
	snap, err := s.lockSnapshot(id)
	if err != nil {
		return err
	}
	v := snap.view
	if v == nil { // trimmed, merged or passed on since
		snap.mu.Unlock()
		return nil
	}
	s.holdView(v)
	snap.mu.Unlock()
	defer s.releaseView(v)
	return s.warm(v.mapped(true))
}

func (s *Store) setViewLocked(snap *snapshot, v *view) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if old := snap.view; old != nil {
		delete(s.open, old)
		s.noteUseLocked(old)
	}
	if snap.view = v; v != nil {
		s.open[v] = snap
		s.noteUseLocked(v)
	}
}

// noteUseLocked keeps the list of idle views. The caller holds Store.mu.
func (s *Store) noteUseLocked(v *view) {
	if v.idleAt != nil {
		s.idle.Remove(v.idleAt)
	}
	if v.idleAt = nil; s.open[v] != nil && v.idle() {
		v.idleAt = s.idle.PushBack(v)
	}
}

func (s *Store) dropViewLocked(snap *snapshot) {
	if v := snap.view; v != nil {
		s.setViewLocked(snap, nil)
		s.releaseView(v)
	}
}

// trimViews closes the views that have been unused for longest, beyond those that the host can afford.
func (s *Store) trimViews() {
	surplus := map[*view]*snapshot{}
	s.mu.Lock()
	for e := s.idle.Front(); len(surplus) < s.idle.Len()-s.maxIdleViews; e = e.Next() {
		v := e.Value.(*view)
		surplus[v] = s.open[v]
	}
	s.mu.Unlock()
	for v, snap := range surplus {
		// One that is locked may be waiting for the disk or the bucket. The next pass gets it.
		if snap.mu.TryLock() {
			if snap.view == v && v.idle() {
				s.dropViewLocked(snap)
			}
			snap.mu.Unlock()
		}
	}
}
