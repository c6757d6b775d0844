package snapshots

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"syscall"
	"testing"

	"agentenv/internal/ids"
)

// resumed is a VM whose memory may be patched.
type resumed struct {
	slot  string
	inode uint64
	patch int
}

// resume checks that the memory file, with the patch over it, is want.
func (f *fixture) resume(snapshot string, platform Platform, want []byte) resumed {
	f.Helper()
	vm := resumed{slot: ids.New()}
	f.must(f.OpenSlot(vm.slot))
	attached, err := f.Attach(Attachment{Slot: vm.slot, Snapshot: snapshot, Platform: platform, Patchable: true})
	var stat syscall.Stat_t
	f.must(errors.Join(err, syscall.Stat(filepath.Join(f.mountDir, vmsMount, viewsDir, attached.View), &stat), f.Warm(vm.slot)))
	memory, err := f.read(f.path(vm.slot, memoryInFile), 0, len(want))
	f.must(err)
	for _, part := range attached.Patch {
		vm.patch += int(part.Size)
	}
	if vm.inode = stat.Ino; vm.patch > 0 {
		// In two reads, of which the second may begin inside a part.
		half := vm.patch / BlockSize / 2 * BlockSize
		first, err1 := f.read(f.path(vm.slot, patchFile), 0, half)
		second, err2 := f.read(f.path(vm.slot, patchFile), half, vm.patch)
		f.must(errors.Join(err1, err2))
		content := bytes.NewBuffer(append(first, second...))
		for _, part := range attached.Patch {
			copy(memory[part.Offset:], content.Next(int(part.Size)))
		}
	}
	if !bytes.Equal(memory, want) {
		f.Fatalf("the memory of %s, with its patch of %d bytes, differs from the model", snapshot, vm.patch)
	}
	return vm
}

func (f *fixture) pause(slot string, pages map[int][]byte) string {
	f.Helper()
	id := ids.New()
	_, err := f.BeginCapture(Begin{Slot: slot, Pausing: true})
	for off, data := range pages {
		f.must(f.write(slot, memoryOutFile, data, off))
	}
	f.must(errors.Join(err, f.write(slot, stateOutFile, []byte(id), 0)))
	_, err = f.CommitCapture(Commit{Slot: slot, Snapshot: id})
	f.must(errors.Join(err, f.Sync(id)))
	f.CloseSlot(slot)
	return id
}

func TestPausedRelativesShareOneInodeAndEachHasItsOwnMemory(t *testing.T) {
	for seed := range seeds(3) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			f, r := newFixture(t), rand.New(rand.NewPCG(seed, 2))
			first, source := someBytes(r, testSize), f.restore("")
			origin, _ := f.capture(source, map[int][]byte{0: first})
			f.CloseSlot(source)
			type sandbox struct {
				resumed
				snapshot string
				memory   []byte
			}
			family := make([]sandbox, 3)
			for i := range family {
				family[i] = sandbox{resumed: f.resume(origin, testPlatform, first), memory: bytes.Clone(first)}
			}
			f.must(f.Delete(origin)) // as that of a fork is
			for generation := range maxDepth + 8 {
				for i := range family {
					s, off := &family[i], r.IntN(testSize/BlockSize-4)*BlockSize
					data := someBytes(r, BlockSize*(1+r.IntN(4)))
					copy(s.memory[off:], data)
					before := s.snapshot
					s.snapshot = f.pause(s.slot, map[int][]byte{off: data})
					f.must(f.Delete(before))
				}
				if generation%9 == 8 {
					f.crash()
				}
				for i := range family {
					s := &family[i]
					if s.resumed = f.resume(s.snapshot, testPlatform, s.memory); s.inode != family[0].inode {
						t.Fatalf("in generation %d the relatives map different inodes", generation)
					}
				}
			}
			f.compactor.stop()
			for _, s := range family {
				f.expect(s.slot, stateFile, []byte(s.snapshot), 0)
				f.CloseSlot(s.slot)
				unpatched := f.restore(s.snapshot)
				f.expect(unpatched, memoryInFile, s.memory, 0)
				f.CloseSlot(unpatched)
				f.must(f.Delete(s.snapshot))
			}
			if left := f.layerFiles(); len(left)+len(f.views.files.dir.children)+len(f.views.bases)+f.views.idle.Len()+len(f.layers.suspects) > 0 {
				t.Errorf("nothing is left to need the layers %v and the inodes %v", left, f.views.files.dir.children)
			}
		})
	}
}

func TestAPauseThatDiffersMuchGetsAnInodeOfItsOwn(t *testing.T) {
	f, platform, source := newFixture(t), Platform{VMM: "test", MemoryMiB: 32, DiskMiB: 1}, ids.New()
	f.must(f.OpenSlot(source))
	_, err := f.Attach(Attachment{Slot: source, Platform: platform})
	f.must(err)
	want := make([]byte, 32<<20)
	copy(want, page(1))
	origin, _ := f.capture(source, map[int][]byte{0: page(1)})
	vm := f.resume(origin, platform, want)
	shared := vm.inode
	change := func(off int, data []byte) {
		copy(want[off:], data)
		vm = f.resume(f.pause(vm.slot, map[int][]byte{off: data}), platform, want)
	}
	if change(BlockSize, bytes.Repeat(page(2), maxPatchBlocks)); vm.inode != shared || vm.patch != maxPatchBlocks*BlockSize {
		t.Errorf("at the limit the patch has %d bytes, and the inode is shared: %v", vm.patch, vm.inode == shared)
	}
	if change(0, page(3)); vm.inode == shared || vm.patch != 0 {
		t.Errorf("past the limit the patch has %d bytes, and the inode is shared: %v", vm.patch, vm.inode == shared)
	}
	own := vm.inode
	if change(0, page(4)); vm.inode != own {
		t.Error("the next pause has not inherited that inode")
	}
}
