package snapshots

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"agentenv/internal/ids"
)

// prepare does what Client.Prepare does.
func (f *fixture) prepare(id string) {
	f.Helper()
	name, err := f.Prepare(Attachment{Snapshot: id})
	f.must(errors.Join(err, syscall.Stat(filepath.Join(f.mountDir, vmsMount, viewsDir, name), new(syscall.Stat_t)), f.WarmPrepared(id)))
}

// syncedChild makes a snapshot with a layer of its own, whose first page is full of b.
func (f *fixture) syncedChild(parent string, b byte) string {
	f.Helper()
	slot := f.restore(parent)
	id, _ := f.capture(slot, map[int][]byte{0: page(b)})
	f.must(f.Sync(id))
	f.CloseSlot(slot)
	return id
}

func TestAPreparedSnapshotIsCachedBeforeItHasAVM(t *testing.T) {
	f := newFixture(t)
	id := f.syncedChild(f.syncedChild("", 1), 2)
	f.prepare(id)
	f.expect(f.restore(id), memoryInFile, page(2), 0)
	if reads := f.reads.memory.Load(); reads != 0 {
		t.Errorf("%d reads of a page that should have been pushed", reads)
	}
}

func TestOnlyTheSnapshotsUsedLastStayOpen(t *testing.T) {
	f := newFixture(t)
	template := f.syncedChild("", 1)
	busy := f.syncedChild(template, 2)
	running := f.restore(busy)
	var all []string
	for i := range 20 {
		id := f.syncedChild(template, byte(10+i))
		if all = append(all, id); i%2 == 0 {
			f.prepare(id)
		} else {
			f.CloseSlot(f.restore(id))
		}
	}
	kept := []string{template, busy, all[19]}
	for id, snap := range f.catalog.byID {
		want := slices.Contains(kept, id)
		if viewed, loaded := snap.view != nil, snap.memory[len(snap.memory)-1].file != nil; viewed != want || loaded != want {
			t.Errorf("snapshot %d has a view: %v, and an open layer: %v", slices.Index(all, id), viewed, loaded)
		}
	}
	if len(f.views.open) != len(kept) || len(f.views.files.dir.children) != len(kept) {
		t.Errorf("%d views with %d inodes", len(f.views.open), len(f.views.files.dir.children))
	}
	f.expect(running, memoryInFile, page(2), 0)
	f.expect(f.restore(all[0]), memoryInFile, page(10), 0)
}

func TestDamageToALayerThatIsOpenIsNamedUntilItIsRepaired(t *testing.T) {
	for name, damage := range map[string]func(path string, data []byte) error{
		"removed": func(path string, _ []byte) error { return os.Remove(path) },
		"changed": func(path string, data []byte) error { data[BlockSize] ^= 1; return os.WriteFile(path, data, 0) },
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			id := f.syncedChild("", 1)
			f.prepare(id)
			path, slot := f.layerFiles()[0], ids.New()
			data, err := os.ReadFile(path)
			f.must(errors.Join(err, damage(path, slices.Clone(data)), f.OpenSlot(slot)))
			if _, err := f.Attach(Attachment{Slot: slot, Snapshot: id, Platform: testPlatform}); err == nil || !strings.Contains(err.Error(), "is damaged") {
				t.Errorf("Attach = %v", err)
			}
			f.must(os.WriteFile(path, data, 0o600))
			f.expect(f.restore(id), memoryInFile, page(1), 0)
		})
	}
}
