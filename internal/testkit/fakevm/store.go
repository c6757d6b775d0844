package fakevm

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"agentenv/internal/bucket"
	"agentenv/internal/byterange"
	"agentenv/internal/localrpc"
	"agentenv/snapshots"
)

// SnapshotBytes is the disk space that each snapshot counts as.
const SnapshotBytes = 10 << 20

// snapshot never changes once it is in the store.
type snapshot struct {
	Platform snapshots.Platform
	State    guestState
	// Memory has the files that are only in the guest's memory, and Disk those on its drive.
	Memory, Disk map[string]string
	synced       bool
}

// Store is a process's client of the store.
type Store struct{ process *Process }

// Store returns that client.
func (p *Process) Store() Store { return Store{p} }

func (s Store) onSnapshot(step, id string, fn func(*snapshot) error) error {
	return s.process.do(step, func(h *Host) error {
		if h.snapshots[id] == nil {
			return localrpc.NotFound("there is no snapshot %s", id)
		}
		return fn(h.snapshots[id])
	})
}

func (s Store) onSlot(step, name string, fn func(*vm) error) error {
	return s.process.do(step, func(h *Host) error {
		vm := cmp.Or(h.vms[name], h.lingering[name])
		if vm == nil {
			return localrpc.NotFound("there is no slot %s", name)
		}
		return fn(vm)
	})
}

func (s Store) Inventory(context.Context) (snapshots.Inventory, error) {
	inventory := snapshots.Inventory{Snapshots: map[string]snapshots.Platform{}, Slots: map[string]snapshots.Platform{}}
	err := s.process.do("Inventory", func(h *Host) error {
		for id, snapshot := range h.snapshots {
			inventory.Snapshots[id] = snapshot.Platform
		}
		for name, vm := range h.vms {
			inventory.Slots[name] = vm.platform
		}
		return nil
	})
	return inventory, err
}

func (s Store) ImagesInUse(ctx context.Context) (use snapshots.ImageUse, err error) {
	inventory, err := s.Inventory(ctx)
	for _, p := range slices.AppendSeq(slices.Collect(maps.Values(inventory.Snapshots)), maps.Values(inventory.Slots)) {
		use.Images = append(use.Images, p.Image, p.Modules)
	}
	return use, err
}

func (s Store) Describe(_ context.Context, id string) (p snapshots.Platform, err error) {
	err = s.onSnapshot("Describe", id, func(found *snapshot) error { p = found.Platform; return nil })
	return p, err
}

func (s Store) DescribeSlot(_ context.Context, slot string) (p snapshots.Platform, err error) {
	err = s.onSlot("DescribeSlot", slot, func(vm *vm) error { p = vm.platform; return nil })
	return p, err
}

func (s Store) Attach(_ context.Context, a snapshots.Attachment) (snapshots.Attached, error) {
	return snapshots.Attached{}, s.onSlot("Attach", a.Slot, func(vm *vm) error {
		h := vm.host
		if _, found := h.images[a.Platform.Image]; !found && a.Platform.Image != "" {
			return localrpc.NotFound("there is no image %s", a.Platform.Image)
		}
		vm.platform = a.Platform
		if a.Snapshot == "" {
			return nil
		}
		memory, disk := h.snapshots[a.Snapshot], h.snapshots[cmp.Or(a.Disk, a.Snapshot)]
		if memory == nil || disk == nil {
			return localrpc.NotFound("there is no snapshot %s or %s", a.Snapshot, a.Disk)
		}
		vm.base, vm.disk = memory, maps.Clone(disk.Disk)
		return nil
	})
}

func (s Store) Prepare(_ context.Context, a snapshots.Attachment) error {
	return s.process.do("Prepare", func(h *Host) error { h.warmed = append(h.warmed, a.Snapshot); return nil })
}

func (s Store) ConsoleLines(_ context.Context, slot string) (lines []snapshots.Line, err error) {
	err = s.onSlot("ConsoleLines", slot, func(vm *vm) error { lines = slices.Clone(vm.console); return nil })
	return lines, err
}

func (s Store) AwaitHalts(ctx context.Context) ([]string, error) {
	select {
	case slot := <-s.process.host.halts:
		return []string{slot}, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (s Store) BeginCapture(_ context.Context, b snapshots.Begin) (full bool, err error) {
	err = s.onSlot("BeginCapture", b.Slot, func(vm *vm) error {
		full = vm.needsFullCapture
		vm.capturing, vm.saved = true, nil
		vm.needsFullCapture = full || !b.DiskOnly
		return nil
	})
	return full, err
}

func (s Store) AbortCapture(_ context.Context, slot string) error {
	return s.onSlot("AbortCapture", slot, func(vm *vm) error { vm.capturing = false; return nil })
}

func (Store) DiskParts(context.Context, string) (byterange.Set, error) { return nil, nil }
func (Store) LeaveOut(context.Context, snapshots.Free) error           { return nil }

func (s Store) Growth(_ context.Context, g snapshots.Growth) (int64, error) {
	if g.Replaces != "" {
		return 0, s.process.reach("Growth")
	}
	return SnapshotBytes, s.process.reach("Growth")
}

func (s Store) CommitCapture(_ context.Context, c snapshots.Commit) (snapshots.Captured, error) {
	return snapshots.Captured{}, s.onSlot("CommitCapture", c.Slot, func(vm *vm) error {
		if !c.DiskOnly && (!vm.capturing || vm.saved == nil) {
			return errors.New("nothing has been captured")
		}
		vm.capturing = false
		made := &snapshot{Platform: vm.platform, Memory: map[string]string{}, Disk: maps.Clone(vm.disk)}
		made.Platform.DiskOnly = c.DiskOnly
		vm.host.snapshots[c.Snapshot] = made
		if c.DiskOnly {
			return nil
		}
		if vm.base != nil {
			maps.Copy(made.Memory, vm.base.Memory)
		}
		maps.Copy(made.Memory, vm.saved.Memory)
		made.State = vm.saved.State
		vm.base, vm.needsFullCapture = made, false
		return nil
	})
}

func (s Store) Sync(_ context.Context, id string) error {
	return s.onSnapshot("Sync", id, func(found *snapshot) error { found.synced = true; return nil })
}

func (s Store) Delete(_ context.Context, id string) error {
	return s.process.do("Delete", func(h *Host) error {
		delete(h.snapshots, id)
		return os.RemoveAll(h.layerPath(id))
	})
}

// Shares takes every snapshot to share nothing with any other.
func (s Store) Shares(_ context.Context, list []string) ([]snapshots.Share, error) {
	shares := make([]snapshots.Share, len(list))
	return shares, s.process.do("Shares", func(h *Host) error {
		for i, id := range list {
			if h.snapshots[id] != nil {
				shares[i] = snapshots.Share{Bytes: SnapshotBytes, Alone: SnapshotBytes, Image: h.snapshots[id].Platform.Image}
			}
		}
		return nil
	})
}

func (h *Host) layerPath(id string) string {
	return filepath.Join(h.dataDir, "snapshots", "layers", id)
}

// Export gives a snapshot one layer to upload, though its manifest has all that Adopt needs.
func (s Store) Export(_ context.Context, id string) (e snapshots.Exported, err error) {
	err = s.onSnapshot("Export", id, func(found *snapshot) error {
		manifest, err := json.Marshal(found)
		e = snapshots.Exported{Platform: found.Platform, Manifest: manifest, Layers: []string{id}}
		path := s.process.host.layerPath(id)
		return errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, append(manifest, id...), 0o600))
	})
	return e, err
}

func (s Store) Adopt(_ context.Context, shared snapshots.Shared) error {
	return s.process.do("Adopt", func(h *Host) error {
		h.snapshots[shared.ID] = &snapshot{synced: true}
		return json.Unmarshal(shared.Manifest, h.snapshots[shared.ID])
	})
}

// Evict deletes the layers' files, which only uploads read.
func (s Store) Evict(_ context.Context, files map[string]bucket.File) error {
	return s.process.do("Evict", func(h *Host) (err error) {
		for id := range files {
			err = errors.Join(err, os.RemoveAll(h.layerPath(id)))
		}
		return err
	})
}

func (s Store) Warm(context.Context, string, snapshots.Attached) error {
	return s.process.reach("Warm")
}
func (s Store) Label(context.Context, snapshots.Attachment) error { return s.process.reach("Label") }
func (Store) CloseSlot(context.Context, string) error             { return nil }
func (Store) SetReserve(context.Context, int64) error             { return nil }
func (Store) PatchPath(slot string) string                        { return slot }
func (Store) DiskPath(slot string) string                         { return slot }

// FormatDisk takes what DiskPath returns.
func (p *Process) FormatDisk(_ context.Context, slot string, _ int) error {
	return p.Store().onSlot("FormatDisk", slot, func(vm *vm) error { clear(vm.disk); return nil })
}
