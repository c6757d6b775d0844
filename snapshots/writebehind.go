package snapshots

import (
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	// writeBackEvery is how many bytes may gather in the page cache before they are sent to the disk.
	writeBackEvery = 4 << 20
	// syncEvery is how many may gather in the disk's own cache, which on a virtual disk can hold gigabytes.
	syncEvery = 32 << 20
)

// writeBehind moves a draft's blocks to the disk in the background, which bounds what a pause must wait for.
type writeBehind struct {
	unwritten, unsynced int
	busy                atomic.Bool
}

// wrote notes that n more bytes are in the layer's file.
func (w *writeBehind) wrote(l *layer, n int) {
	w.unwritten += n
	w.unsynced += n
	if w.unwritten < writeBackEvery {
		return
	}
	// Control keeps the descriptor valid even if the layer is dropped meanwhile.
	conn, err := l.file.SyscallConn()
	if err != nil || !w.busy.CompareAndSwap(false, true) {
		return
	}
	w.unwritten = 0
	work := func(fd uintptr) { _ = unix.SyncFileRange(int(fd), 0, 0, unix.SYNC_FILE_RANGE_WRITE) } // a later sync reports any failure
	if w.unsynced >= syncEvery {
		w.unsynced = 0
		work = func(fd uintptr) { l.syncEarly(func() error { return unix.Fdatasync(int(fd)) }) }
	}
	go func() {
		defer w.busy.Store(false)
		_ = conn.Control(work)
	}()
}

// syncEarly syncs a layer that is still being written. Linux reports a failed write to only one sync, so persist is told of it.
func (l *layer) syncEarly(sync func() error) {
	l.persistMu.Lock()
	defer l.persistMu.Unlock()
	if sync() != nil {
		l.syncFailed = true
	}
}
