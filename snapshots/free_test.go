package snapshots

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"agentenv/internal/bucket"
	"agentenv/internal/byterange"
	"agentenv/internal/ids"
)

func blocks(first, count int) byterange.Range {
	return byterange.Range{Offset: int64(first) * BlockSize, Size: int64(count) * BlockSize}
}

func (f *fixture) begin(slot string) { f.must(errOf(f.BeginCapture(Begin{Slot: slot, Pausing: true}))) }

func (f *fixture) commit(slot string) (string, Captured) {
	f.Helper()
	id := ids.New()
	f.must(f.write(slot, stateOutFile, []byte(id), 0))
	added, err := f.CommitCapture(Commit{Slot: slot, Snapshot: id})
	f.must(err)
	f.must(f.Sync(id))
	return id, added
}

func (f *fixture) storedBlocks() (total int) {
	for _, path := range f.layerFiles() {
		info, err := os.Stat(path)
		f.must(err)
		total += int(info.Size() / BlockSize)
	}
	return total
}

func TestFreeBlocksAreLeftOutUnlessTheyWereWrittenSinceTheCaptureBegan(t *testing.T) {
	f := newFixture(t)
	slot := f.restore("")
	f.must(f.write(slot, diskFile, page(1), 0))
	f.capture(slot, nil)
	f.must(f.write(slot, diskFile, bytes.Repeat(page(2), 100), BlockSize))
	f.begin(slot)
	f.must(f.write(slot, diskFile, []byte{3}, 5*BlockSize))
	if parts, err := f.capturer.diskParts(slot); err != nil || !slices.Equal(parts, byterange.Set{{Size: diskPartSize}}) {
		t.Errorf("the parts are %v, %v", parts, err)
	}
	// The guest may name anything. Only whole blocks of its own disk count.
	f.must(f.capturer.free(Free{Slot: slot, Disk: []byterange.Range{{Size: 100*BlockSize + 1}, {Offset: -1, Size: 1 << 62}, {Offset: 1 << 62, Size: 1 << 62}}}))
	id, added := f.commit(slot)
	want := make([]byte, 101*BlockSize)
	copy(want[5*BlockSize:], page(2))
	copy(want[100*BlockSize:], page(2))
	want[5*BlockSize] = 3
	f.expect(slot, diskFile, want, 0)
	f.crash()
	if f.expect(f.restore(id), diskFile, want, 0); added.DiskBytes != 2*BlockSize {
		t.Errorf("the capture added %d bytes", added.DiskBytes)
	}
}

func TestNothingIsFreedOutsideACapture(t *testing.T) {
	f := newFixture(t)
	slot := f.restore("")
	f.must(f.write(slot, diskFile, page(1), 0))
	if f.capturer.free(Free{Slot: slot, Disk: []byterange.Range{blocks(0, 1)}}) == nil {
		t.Error("a late list of free blocks was accepted")
	}
	f.expect(slot, diskFile, page(1), 0)
}

// A sandbox writes, frees and pauses at random. Each pause must have exactly the live data, and the store little else.
func TestWhatIsStoredFollowsWhatIsLive(t *testing.T) {
	const size = testSize / BlockSize
	for seed := range seeds(4) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			f, r := newFixture(t), rand.New(rand.NewPCG(seed, 0))
			f.compactor.stop()
			f.compactor.minWaste = 8 * BlockSize
			want, last := content{make([]byte, testSize), make([]byte, testSize)}, ""
			some := func() byterange.Range { first := r.IntN(size); return blocks(first, 1+r.IntN(size-first)) }
			fill := func(slot, name string, into []byte, part byterange.Range) {
				data := bytes.Repeat([]byte{byte(1 + r.IntN(255))}, int(part.Size))
				f.must(f.write(slot, name, data, int(part.Offset)))
				copy(into[part.Offset:], data)
			}
			live := func() int {
				return (2*testSize - bytes.Count(slices.Concat(want.memory, want.disk), []byte{0})) / BlockSize
			}
			for range 30 {
				slot, before := f.restore(last), live()
				f.expect(slot, memoryInFile, want.memory, 0)
				f.expect(slot, diskFile, want.disk, 0)
				fill(slot, diskFile, want.disk, some())
				f.begin(slot)
				memory, disk := some(), some()
				f.must(f.capturer.free(Free{Slot: slot, Memory: []byterange.Range{memory}, Disk: []byterange.Range{disk}}))
				fill(slot, memoryOutFile, want.memory, some())
				clear(want.memory[memory.Offset:memory.End()])
				clear(want.disk[disk.Offset:disk.End()])
				if growth, err := f.capturer.growth(Growth{slot, last}); err != nil || growth != int64(live()-before)*BlockSize {
					t.Fatalf("the growth is %d blocks, want %d; %v", growth/BlockSize, live()-before, err)
				}
				id, _ := f.commit(slot)
				f.CloseSlot(slot)
				f.must(f.Delete(last))
				last = id
				f.compactor.compact(t.Context())
				// Each file has a block of header, and each of the two stacks may waste the least that is merged.
				if stored := f.storedBlocks() - len(f.layerFiles()); stored > live()*3/2+2*8 {
					t.Fatalf("%d blocks are stored for %d live ones", stored, live())
				}
			}
			if _, damage := NewChecker(f.dataDir).Snapshot(t.Context(), last); damage != nil {
				t.Error(damage)
			}
		})
	}
}

func TestALayerThatAnotherSnapshotNeedsIsMergedOnlyOnceThatIsGone(t *testing.T) {
	f := newFixture(t)
	f.compactor.stop()
	f.compactor.minWaste = BlockSize
	slot := f.restore("")
	first, _ := f.capture(slot, map[int][]byte{0: bytes.Repeat(page(1), 100)})
	f.begin(slot)
	f.must(f.write(slot, memoryOutFile, bytes.Repeat(page(2), 100), 0))
	if growth, _ := f.capturer.growth(Growth{Slot: slot}); growth != 100*BlockSize {
		t.Errorf("beside the first snapshot, the second adds %d bytes", growth)
	}
	second, _ := f.commit(slot)
	f.CloseSlot(slot)
	files := f.layerFiles()
	if f.compactor.compact(t.Context()); !slices.Equal(f.layerFiles(), files) {
		t.Error("a merge that frees nothing was made")
	}
	f.must(f.Delete(first))
	if f.compactor.compact(t.Context()); f.storedBlocks() != 101 {
		t.Errorf("%d blocks are left", f.storedBlocks())
	}
	f.expect(f.restore(second), memoryInFile, bytes.Repeat(page(2), 100), 0)
}

func TestDeadDataAboveAStubIsMergedWithoutFetchingThat(t *testing.T) {
	f := newFixture(t)
	f.compactor.stop()
	f.compactor.minWaste = BlockSize
	slot, last := f.restore(""), ""
	for generation := range byte(4) {
		id, _ := f.capture(slot, map[int][]byte{0: bytes.Repeat(page(1+generation), 50)})
		f.must(errors.Join(f.Sync(id), f.Delete(last)))
		last = id
	}
	f.CloseSlot(slot)
	// The fixture's bucket refuses every read.
	f.must(f.Evict(map[string]bucket.File{f.catalog.byID[last].memory[0].id: {Size: 1 << 20}}))
	if f.compactor.compact(t.Context()); len(f.layerFiles()) != 2 || f.storedBlocks() != 51 {
		t.Errorf("%d blocks are left, in %v", f.storedBlocks(), f.layerFiles())
	}
}

func TestATeamsManyDisksGetNoMoreTurnsThanAnothersFew(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disks := &turns{perTeam: 2}
		// requests returns how many each team gets done in a second, with so many VMs.
		requests := func(vms map[string]int) map[string]*atomic.Int64 {
			done := map[string]*atomic.Int64{}
			var wg sync.WaitGroup
			for team, count := range vms {
				counter := new(atomic.Int64)
				done[team] = counter
				for range count {
					wg.Go(func() {
						for end := time.Now().Add(time.Second); time.Now().Before(end); counter.Add(1) {
							leave := disks.take(&team)
							time.Sleep(time.Millisecond)
							leave()
						}
					})
				}
			}
			wg.Wait()
			return done
		}
		if alone := requests(map[string]int{"many": 20})["many"].Load(); alone != 20*1000 {
			t.Errorf("a team that is alone was held to %d", alone)
		}
		if done := requests(map[string]int{"many": 20, "few": 2}); done["many"].Load() > 2100 || done["few"].Load() != 2000 {
			t.Errorf("the many got %d, and the few %d", done["many"].Load(), done["few"].Load())
		}
	})
}
