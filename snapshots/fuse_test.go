package snapshots

import (
	"path/filepath"
	"syscall"
	"testing"
	"time"
)

func (m *mount) knownNodes() int {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return len(m.known)
}

// A slot is closed before its VMM has exited, so its files are still open then.
func TestFilesThatOutliveTheirSlotAreForgotten(t *testing.T) {
	f := newFixture(t)
	source := f.restore("")
	snapshot, _ := f.capture(source, nil)
	slot := f.restore(snapshot)
	var held []int
	for _, path := range []string{f.path(slot, memoryInFile), f.path(slot, diskFile), filepath.Join(f.mountDir, imagesMount, slot, rootImageFile)} {
		fd, err := syscall.Open(path, syscall.O_RDONLY|syscall.O_CLOEXEC, 0)
		f.must(err)
		held = append(held, fd)
	}
	f.CloseSlot(source)
	f.CloseSlot(slot)
	f.must(f.Delete(snapshot))
	for _, fd := range held {
		f.must(syscall.Close(fd))
	}
	for deadline := time.Now().Add(30 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		left := f.vms.knownNodes() + f.images.mount.knownNodes() - 2 // the roots
		if left == 0 {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("%d files and folders of closed slots are still in memory", left)
		}
	}
}
