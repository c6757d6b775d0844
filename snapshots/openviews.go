package snapshots

import (
	"cmp"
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
func (s *Store) useViewOf(id string, writeOpens bool) (*view, error) {
	s.awaitSettled(id)
	snap, err := s.lockSnapshot(id)
	if err != nil {
		return nil, err
	}
	defer snap.mu.Unlock()
	if snap.machine.DiskOnly {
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
		v.file = s.newMemoryFile(v, writeOpens)
		s.vms.link(s.views, v.file.name, v.file.node)
		s.setViewLocked(snap, v)
	}
	snap.view.users.Add(1)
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
// Of the attachment it takes Snapshot and WriteOpens.
func (s *Store) Prepare(a Attachment) (string, error) {
	v, err := s.useViewOf(a.Snapshot, a.WriteOpens)
	if err != nil {
		return "", err
	}
	defer s.trimViews()
	defer s.releaseView(v)
	return v.file.name, nil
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
	v.users.Add(1)
	snap.mu.Unlock()
	defer s.releaseView(v)
	return v.file.warm(s.vms, v)
}

func (s *Store) setViewLocked(snap *snapshot, v *view) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.open, snap.view)
	if snap.view = v; v != nil {
		s.open[v] = snap
	}
}

func (s *Store) dropViewLocked(snap *snapshot) {
	if v := snap.view; v != nil {
		s.setViewLocked(snap, nil)
		s.vms.unlink(s.views, v.file.name)
		s.releaseView(v)
	}
}

// trimViews closes the views that have been unused for longest, beyond those that the host can afford.
func (s *Store) trimViews() {
	type idleView struct {
		view  *view
		snap  *snapshot
		since int64
	}
	var idle []idleView
	s.mu.Lock()
	for v, snap := range s.open {
		if v.idle() {
			idle = append(idle, idleView{v, snap, v.lastUse.Load()})
		}
	}
	s.mu.Unlock()
	if len(idle) <= s.maxIdleViews {
		return
	}
	slices.SortFunc(idle, func(a, b idleView) int { return cmp.Compare(b.since, a.since) })
	for _, old := range idle[s.maxIdleViews:] {
		// One that is locked may be waiting for the disk or the bucket. The next pass gets it.
		if old.snap.mu.TryLock() {
			if old.snap.view == old.view && old.view.idle() {
				s.dropViewLocked(old.snap)
			}
			old.snap.mu.Unlock()
		}
	}
}
