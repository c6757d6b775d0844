package snapshots

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"agentenv/internal/bucket"
	"agentenv/internal/durable"
	"agentenv/internal/ids"
)

var testPlatform = Platform{VMM: "test", MemoryMiB: 1, DiskMiB: 1}

const testSize = 1 << 20

// letters is an image service whose images repeat the first byte of their ID.
type letters struct{}

func (letters) ReadFile(context.Context, bucket.Read, []byte) error { return errors.ErrUnsupported }

func (letters) ReadImage(_ context.Context, image string, p []byte, _ int64) error {
	copy(p, bytes.Repeat([]byte(image[:1]), len(p)))
	return nil
}

// fixture is a mounted store that the test uses as a VMM would, through its files.
type fixture struct {
	*testing.T
	*Store
	dataDir, mountDir string
}

func newFixture(t *testing.T) *fixture {
	if os.Geteuid() != 0 {
		t.Skip("mounting FUSE needs root; make test runs this as root")
	}
	fuse, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	if err != nil {
		t.Skipf("this host has no usable FUSE: %v", err)
	}
	_ = fuse.Close()
	f := &fixture{T: t, dataDir: t.TempDir(), mountDir: t.TempDir()}
	f.open()
	t.Cleanup(func() { f.Close() })
	return f
}

func (f *fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

// seeds is how many seeds a property test runs: all of them, or one with -short.
func seeds(all uint64) uint64 {
	if testing.Short() {
		return 1
	}
	return all
}

func errOf[T any](_ T, err error) error { return err }

func (f *fixture) open() {
	store, err := Open(f.dataDir, f.mountDir, letters{})
	if err == nil {
		store.views.maxIdle = 2
		store.StartCompactor()
	}
	f.must(err)
	f.Store = store
}

// crash starts the store again with only what it had put on disk.
func (f *fixture) crash() {
	f.Close()
	f.open()
}

func (f *fixture) path(slot, name string) string {
	return filepath.Join(f.mountDir, vmsMount, slot, name)
}

// access opens a file with bare system calls. Go's poller would ask this process's own FUSE server, and could deadlock.
func (f *fixture) access(path string, flags int, fn func(fd int) error) error {
	fd, err := syscall.Open(path, flags|syscall.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer syscall.Close(fd)
	return fn(fd)
}

func (f *fixture) write(slot, name string, data []byte, off int) error {
	return f.access(f.path(slot, name), syscall.O_WRONLY, func(fd int) error {
		_, err := syscall.Pwrite(fd, data, int64(off))
		return err
	})
}

func (f *fixture) read(path string, off, size int) ([]byte, error) {
	data := make([]byte, size)
	err := f.access(path, syscall.O_RDONLY, func(fd int) error {
		n, err := syscall.Pread(fd, data, int64(off))
		data = data[:max(n, 0)]
		return err
	})
	return data, err
}

func (f *fixture) expect(slot, name string, want []byte, off int) {
	f.Helper()
	got, err := f.read(f.path(slot, name), off, len(want))
	f.must(err)
	if !bytes.Equal(got, want) {
		f.Fatalf("%s of slot %s differs from the model in the %d bytes at %d", name, slot, len(want), off)
	}
}

func (f *fixture) restore(snapshot string) string {
	f.Helper()
	slot := ids.New()
	f.must(f.OpenSlot(slot))
	_, err := f.Attach(Attachment{Slot: slot, Snapshot: snapshot, Platform: testPlatform})
	f.must(err)
	return slot
}

// capture writes pages, by offset, as a VMM's diff.
func (f *fixture) capture(slot string, pages map[int][]byte) (string, Captured) {
	f.Helper()
	_, err := f.BeginCapture(Begin{Slot: slot})
	f.must(err)
	id := ids.New()
	for off, data := range pages {
		f.must(f.write(slot, memoryOutFile, data, off))
	}
	f.must(f.write(slot, stateOutFile, []byte(id), 0))
	added, err := f.CommitCapture(Commit{Slot: slot, Snapshot: id})
	f.must(err)
	return id, added
}

func (f *fixture) layerFiles() []string {
	files, _ := filepath.Glob(filepath.Join(f.dataDir, "layers", "*"))
	return files
}

// content is what a VM or a snapshot must hold.
type content struct{ memory, disk []byte }

func (c content) clone() content { return content{slices.Clone(c.memory), slices.Clone(c.disk)} }

// someBytes is often zeros or a repeat, which the store treats specially.
func someBytes(r *rand.Rand, n int) []byte {
	data := make([]byte, n)
	for at := 0; at < n; at += BlockSize {
		block := data[at:min(n, at+BlockSize)]
		if kind := r.IntN(4); kind > 0 {
			copy(block, bytes.Repeat([]byte{byte(kind), byte(r.IntN(kind * kind))}, BlockSize/2))
		}
	}
	return data
}

func pick[V any](r *rand.Rand, m map[string]V, order []string) (string, bool) {
	live := slices.DeleteFunc(slices.Clone(order), func(id string) bool { _, ok := m[id]; return !ok })
	if len(live) == 0 {
		return "", false
	}
	return live[r.IntN(len(live))], true
}

// TestAgainstAModel mixes every operation, crashes included, and compares all that is read with plain byte slices.
func TestAgainstAModel(t *testing.T) {
	for seed := range seeds(6) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			f, r := newFixture(t), rand.New(rand.NewPCG(seed, 0))
			slots, snapshots, synced := map[string]content{}, map[string]content{}, map[string]bool{}
			var order []string
			restore := func(id string) {
				slot, from := f.restore(id), content{make([]byte, testSize), make([]byte, testSize)}
				if id != "" {
					from = snapshots[id]
					f.expect(slot, stateFile, []byte(id), 0)
				}
				f.expect(slot, memoryInFile, from.memory, 0)
				f.expect(slot, diskFile, from.disk, 0)
				slots[slot], order = from.clone(), append(order, slot)
			}
			closeSlot := func(slot string) { f.CloseSlot(slot); delete(slots, slot) }
			for range 500 {
				slot, haveSlot := pick(r, slots, order)
				id, haveSnapshot := pick(r, snapshots, order)
				switch op := r.IntN(100); {
				case !haveSlot || op < 4 && len(slots) < 3:
					restore(id)
				case op < 45:
					unit := []int{512, BlockSize}[r.IntN(2)]
					data := someBytes(r, unit*(1+r.IntN(24)))
					off := unit * r.IntN((testSize-len(data))/unit)
					f.must(f.write(slot, diskFile, data, off))
					copy(slots[slot].disk[off:], data)
				case op < 55:
					off := r.IntN(testSize - 70000)
					f.expect(slot, diskFile, slots[slot].disk[off:][:1+r.IntN(70000)], off)
				case op < 85:
					pages := map[int][]byte{}
					for range r.IntN(6) {
						off := r.IntN(testSize/chunkSize) * chunkSize
						pages[off] = someBytes(r, BlockSize*(1+r.IntN(chunkBlocks)))
					}
					for off, data := range pages {
						copy(slots[slot].memory[off:], data)
					}
					id, _ := f.capture(slot, pages)
					snapshots[id], order = slots[slot].clone(), append(order, id)
					if synced[id] = r.IntN(2) == 0; synced[id] {
						f.must(f.Sync(id))
					}
				case op < 88 && haveSnapshot:
					f.prepare(id)
				case op < 97 && haveSnapshot:
					f.must(f.Delete(id))
					delete(snapshots, id)
				case op < 99:
					f.expect(slot, diskFile, slots[slot].disk, 0)
					closeSlot(slot)
				default:
					f.crash()
					clear(slots)
					maps.DeleteFunc(snapshots, func(id string, _ content) bool { return !synced[id] })
				}
			}
			f.compactor.stop()
			for id := range snapshots {
				restore(id)
				f.must(f.Delete(id))
			}
			for slot := range slots {
				closeSlot(slot)
			}
			if left := f.layerFiles(); len(left) > 0 {
				t.Errorf("nothing is left to need the layers %v", left)
			}
		})
	}
}

func page(b byte) []byte { return bytes.Repeat([]byte{b}, BlockSize) }

func TestCaptureStoresOnlyWhatChanged(t *testing.T) {
	f := newFixture(t)
	slot := f.restore("")
	_, first := f.capture(slot, map[int][]byte{0: page(1), BlockSize: page(2), 2 * BlockSize: page(0)})
	id, second := f.capture(slot, map[int][]byte{0: page(1), BlockSize: page(0), 2 * BlockSize: page(3)})
	if first.MemoryBytes != 2*BlockSize || second.MemoryBytes != BlockSize {
		t.Errorf("stored %d and %d bytes; zero and unchanged pages should take none", first.MemoryBytes, second.MemoryBytes)
	}
	f.expect(f.restore(id), memoryInFile, slices.Concat(page(1), page(0), page(3)), 0)
}

func TestAnUnfinishedCaptureMakesTheNextOneFull(t *testing.T) {
	f := newFixture(t)
	slot := f.restore("")
	begin := func(want bool) {
		t.Helper()
		if full, err := f.BeginCapture(Begin{Slot: slot}); err != nil || full != want {
			t.Fatalf("BeginCapture = %v, %v; want %v", full, err, want)
		}
	}
	begin(false)
	f.must(f.write(slot, memoryOutFile, page(9), 0))
	begin(true) // the caller died
	if _, err := f.CommitCapture(Commit{Slot: slot, Snapshot: "empty"}); err == nil {
		t.Fatal("a capture without device state was committed")
	}
	begin(true)
	id, _ := f.capture(slot, nil)
	begin(false)
	f.expect(f.restore(id), memoryInFile, page(0), 0)
}

func TestDeepStacksAreMergedAndMeanTheSame(t *testing.T) {
	f := newFixture(t)
	f.compactor.stop()
	slot, want := f.restore(""), bytes.Repeat(page(255), 200)
	base, _ := f.capture(slot, map[int][]byte{0: want})
	last := base
	for i := range 3 * maxDepth {
		// Zeroing a page of the base checks that a merged layer still covers it.
		data, off := page(byte(i%3)), i%50*BlockSize
		copy(want[off:], data)
		f.must(f.write(slot, diskFile, data, off))
		id, _ := f.capture(slot, map[int][]byte{off: data})
		f.must(f.Sync(id))
		if last != base {
			f.must(f.Delete(last))
		}
		last = id
		f.compactor.compact(t.Context())
	}
	if memory := f.catalog.byID[last].memory; len(memory) > maxDepth || memory[0] != f.catalog.byID[base].memory[0] {
		t.Errorf("the stack has %d layers, or no longer shares its large base", len(memory))
	}
	f.expect(slot, diskFile, want[:50*BlockSize], 0)
	f.crash()
	restored := f.restore(last)
	f.expect(restored, memoryInFile, want, 0)
	f.expect(restored, diskFile, want[:50*BlockSize], 0)
}

func TestRestoresShareOneWarmInode(t *testing.T) {
	f := newFixture(t)
	blank, _ := f.capture(f.restore(""), nil)
	id, _ := f.capture(f.restore(blank), map[int][]byte{5 * chunkSize: page(7)})
	var inodes [2]uint64
	for i := range inodes {
		slot := f.restore(id)
		var stat syscall.Stat_t
		f.must(syscall.Stat(f.path(slot, memoryInFile), &stat))
		f.must(f.Warm(slot))
		f.expect(slot, memoryInFile, page(7), 5*chunkSize)
		inodes[i] = stat.Ino
	}
	if reads := f.reads.memory.Load(); inodes[0] != inodes[1] || reads != 0 {
		t.Errorf("inodes %v, and %d reads of a page that should have been pushed", inodes, reads)
	}
}

// Firecracker reads its state in pieces that start at 32 bytes and double.
func TestStateThatIsReadInPiecesCostsOneRead(t *testing.T) {
	f := newFixture(t)
	id, _ := f.capture(f.restore(""), nil)
	slot := f.restore(id)
	for i := range len(id) {
		f.expect(slot, stateFile, []byte{id[i]}, i)
	}
	if reads := f.reads.state.Load(); reads != 1 {
		t.Errorf("%d reads", reads)
	}
}

func TestAVMMCanWriteOnlyWhereItShould(t *testing.T) {
	f := newFixture(t)
	slot := f.restore("")
	for _, c := range []struct {
		name string
		off  int
		want error
	}{
		{memoryInFile, 0, syscall.EACCES},
		{stateFile, 0, syscall.EACCES},
		{memoryOutFile, 0, syscall.EPERM}, // outside a capture
		{diskFile, testSize - 1, syscall.ENOSPC},
	} {
		if err := f.write(slot, c.name, page(1), c.off); !errors.Is(err, c.want) {
			t.Errorf("writing %s gave %v, want %v", c.name, err, c.want)
		}
	}
	for name, off := range map[string]int{memoryOutFile: testSize, stateOutFile: maxState} {
		_, err := f.BeginCapture(Begin{Slot: slot})
		f.must(err)
		f.must(f.write(slot, stateOutFile, page(1), 0))
		_ = f.write(slot, name, page(1), off)
		if _, err := f.CommitCapture(Commit{Slot: slot, Snapshot: ids.New()}); !errors.Is(err, syscall.EFBIG) {
			t.Errorf("a capture that wrote past the end of %s was committed: %v", name, err)
		}
	}
}

func TestImagesAppearInASlot(t *testing.T) {
	f := newFixture(t)
	f.must(f.OpenSlot("s"))
	f.must(errOf(f.Attach(Attachment{Slot: "s", Platform: Platform{MemoryMiB: 1, Modules: "m"}})))
	for name, want := range map[string][]byte{rootImageFile: page(0), modulesImageFile: page('m')} {
		if got, err := f.read(filepath.Join(f.mountDir, imagesMount, "s", name), DriveSize-BlockSize, 2*BlockSize); !bytes.Equal(got, want) {
			t.Errorf("the end of %s reads wrongly: %v", name, err)
		}
	}
}

func TestDamageIsNamedAndNeverServed(t *testing.T) {
	flip := func(at int) func([]byte) []byte {
		return func(data []byte) []byte { data[(at+len(data))%len(data)] ^= 1; return data }
	}
	for name, c := range map[string]struct {
		folder string
		damage func([]byte) []byte
		want   string // empty if it shows only when the block is read
	}{
		"rot":        {"layers", flip(BlockSize + 100), ""},
		"block":      {"layers", flip(BlockSize + 100), "block 0 does not match"},
		"index":      {"layers", flip(-1), "index does not match"},
		"header":     {"layers", flip(0), "header is missing"},
		"truncation": {"layers", func(data []byte) []byte { return data[:BlockSize] }, "bytes instead of"},
		"new layer":  {"layers", func(data []byte) []byte { data[8] = 2; return data }, "newer agentenv"},
		"manifest":   {"manifests", func(data []byte) []byte { return bytes.Replace(data, []byte("test"), []byte("tost"), 1) }, "checksum"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			id, _ := f.capture(f.restore(""), map[int][]byte{0: page(1)})
			f.must(f.Sync(id))
			files, _ := filepath.Glob(filepath.Join(f.dataDir, c.folder, "*"))
			info, statErr := os.Stat(files[0])
			data, err := os.ReadFile(files[0])
			if f.must(errors.Join(statErr, err, os.WriteFile(files[0], c.damage(data), 0))); name == "rot" {
				f.must(os.Chtimes(files[0], info.ModTime(), info.ModTime()))
			}
			if _, damage := NewChecker(f.dataDir).Snapshot(t.Context(), id); damage == nil {
				t.Error("the checker finds nothing")
			}
			f.crash()
			if len(f.layerFiles()) != 1 {
				t.Error("the layer was swept, so the snapshot could not be repaired")
			}
			f.must(f.OpenSlot("s"))
			_, err = f.Attach(Attachment{Slot: "s", Snapshot: id, Platform: testPlatform})
			if c.want == "" {
				f.must(err)
				if _, err := f.read(f.path("s", memoryInFile), 0, BlockSize); !errors.Is(err, syscall.EIO) {
					t.Errorf("reading the damaged block gave %v", err)
				}
			} else if err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("Attach = %v, want an error about %q", err, c.want)
			}
			f.must(f.Delete(id))
		})
	}
}

func TestANewerManifestIsRefusedByName(t *testing.T) {
	dir := t.TempDir()
	if err := errors.Join(os.Mkdir(dir+"/manifests", 0o700), os.WriteFile(dir+"/manifests/future", []byte(`{"version": 2}`), 0o600)); err != nil {
		t.Fatal(err)
	}
	if _, err := Open(dir, t.TempDir(), nil); !errors.Is(err, durable.ErrNewerFormat) || !strings.Contains(err.Error(), "future") {
		t.Errorf("Open = %v", err)
	}
}

func TestTheWorkingSetStaysBoundedAndKeepsItsCore(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 0))
	set := workingSet{}.next([]uint32{3, 1, 2}, nil)
	for range 50 {
		written := map[uint32]int{}
		for range 1000 {
			written[r.Uint32N(1<<16)] = 1 + r.IntN(chunkBlocks)
		}
		missed := 100 + r.Uint32N(1<<16)
		set = set.next([]uint32{missed}, written)
		chunks := set.chunks()
		if len(chunks) > 3+maxRecent || len(slices.Compact(slices.Clone(chunks))) != len(chunks) ||
			!slices.Equal(set.Core, []uint32{3, 1, 2}) || !slices.Contains(chunks, missed) {
			t.Fatalf("the set has %d chunks and the core %v", len(chunks), set.Core)
		}
	}
}

func TestOnlyPausesAndSmallWritersMayUseTheReserve(t *testing.T) {
	f := newFixture(t)
	f.space.maxWait = roomPoll
	flooder, neighbour := ids.New(), f.restore("")
	f.must(errors.Join(f.OpenSlot(flooder), errOf(f.Attach(Attachment{Slot: flooder, Platform: Platform{MemoryMiB: 1, DiskMiB: 64}})), f.SetReserve(1<<60)))
	var err error
	written := 0
	for ; err == nil; written += maxTransfer {
		err = f.write(flooder, diskFile, bytes.Repeat([]byte{1}, maxTransfer), written)
	}
	if lines, _ := f.Console(flooder); !errors.Is(err, syscall.ENOSPC) || written > allowance+2*maxTransfer || !strings.Contains(fmt.Sprint(lines), "kept for pausing") {
		t.Errorf("after %d bytes: %v, %v", written, err, lines)
	}
	f.must(errors.Join(f.write(flooder, diskFile, page(2), 0), f.write(neighbour, diskFile, page(2), 0)))
	if _, err := f.BeginCapture(Begin{Slot: neighbour}); !errors.Is(err, syscall.ENOSPC) {
		t.Errorf("a snapshot gave %v", err)
	}
	for _, slot := range []string{neighbour, flooder} {
		_, err := f.BeginCapture(Begin{Slot: slot, Pausing: true})
		f.must(errors.Join(err, f.write(slot, memoryOutFile, page(1), 0)))
	}
	f.must(f.write(flooder, diskFile, page(1), written))
}

// TestAPausePassesItsCachedPagesOn reads through the kernel's cache, which would show any page that the patch had missed.
func TestAPausePassesItsCachedPagesOn(t *testing.T) {
	f, r, want := newFixture(t), rand.New(rand.NewPCG(1, 1)), make([]byte, testSize)
	slot, inodes := f.restore(""), map[uint64]bool{}
	var last, shared string
	var before []byte
	for generation := range 3 * maxDepth {
		_, err := f.BeginCapture(Begin{Slot: slot, Pausing: true})
		for range 5 {
			data, off := someBytes(r, BlockSize*(1+r.IntN(8))), r.IntN(testSize/BlockSize-8)*BlockSize
			copy(want[off:], data)
			f.must(errors.Join(err, f.write(slot, memoryOutFile, data, off)))
		}
		id := ids.New()
		f.must(f.write(slot, stateOutFile, []byte(id), 0))
		_, err = f.CommitCapture(Commit{Slot: slot, Snapshot: id})
		f.CloseSlot(slot)
		if shared != "" {
			f.expect(shared, memoryInFile, before, 0)
			f.CloseSlot(shared)
		}
		if f.must(err); generation%7 == 3 {
			f.expect(f.restore(last), memoryInFile, before, 0)
		}
		f.must(f.Delete(last))
		last, slot, shared, before = id, ids.New(), "", slices.Clone(want)
		f.must(f.OpenSlot(slot))
		attached, err := f.Attach(Attachment{Slot: slot, Snapshot: id, Platform: testPlatform})
		var stat syscall.Stat_t
		f.must(errors.Join(err, syscall.Stat(filepath.Join(f.mountDir, vmsMount, viewsDir, attached.View), &stat)))
		inodes[stat.Ino] = true
		if f.expect(slot, memoryInFile, want, 0); generation%10 == 5 {
			shared = f.restore(id)
		}
	}
	if len(inodes) > maxDepth {
		t.Errorf("%d pauses used %d inodes", 3*maxDepth, len(inodes))
	}
}

func TestAFailedReadOfMemoryIsLoggedForTheVMsThatMapIt(t *testing.T) {
	f := newFixture(t)
	id := f.syncedChild("", 1)
	reader, sibling, stranger := f.restore(id), f.restore(id), f.restore("")
	data, err := os.ReadFile(f.layerFiles()[0])
	f.must(err)
	data[BlockSize] ^= 1
	f.must(os.WriteFile(f.layerFiles()[0], data, 0))
	if _, err := f.read(f.path(reader, memoryInFile), 0, BlockSize); !errors.Is(err, syscall.EIO) {
		t.Fatalf("reading the damaged block gave %v", err)
	}
	for slot, want := range map[string]bool{reader: true, sibling: true, stranger: false} {
		lines, err := f.Console(slot)
		f.must(err)
		if got := strings.Contains(fmt.Sprint(lines), "a read of memory failed"); got != want {
			t.Errorf("the console has %v, want the failure: %v", lines, want)
		}
	}
}
