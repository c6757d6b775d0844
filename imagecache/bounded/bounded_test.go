package bounded

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

const limit, unit = 4 << 20, 64 << 10

func open(t *testing.T, dir string) *Folder {
	f, err := Open(dir, map[string]Class{"a": Once, "index": Index}, Limits{Max: limit})
	if err != nil {
		t.Fatal(err)
	}
	return f
}

func put(t *testing.T, f *Folder, name string, class Class) {
	t.Helper()
	if err := f.Put(name, class, make([]byte, unit)); err != nil {
		t.Fatal(err)
	}
}

func onDisk(dir string) (bytes int64) {
	_ = filepath.Walk(dir, func(_ string, info fs.FileInfo, _ error) error {
		bytes += info.Sys().(*syscall.Stat_t).Blocks * 512
		return nil
	})
	return bytes
}

func TestTheLimitHoldsAtEveryStep(t *testing.T) {
	r, dir := rand.New(rand.NewPCG(1, 2)), t.TempDir()
	f, elsewhere := open(t, dir), int64(0)
	var drafts []*Draft
	held := map[string]bool{}
	for step := range 1500 {
		name := fmt.Sprint("a/", r.IntN(60))
		var err error
		switch n := r.IntN(20); {
		case n < 3 && len(drafts) < 4:
			var d *Draft
			if d, err = f.Create(); err == nil {
				drafts = append(drafts, d)
			}
		case n < 12 && len(drafts) > 0:
			_, err = drafts[r.IntN(len(drafts))].Write(make([]byte, r.IntN(2*unit)))
		case n < 16 && len(drafts) > 0:
			err = drafts[0].Commit(name, Class(r.IntN(3)))
			drafts[0].Discard()
			drafts = drafts[1:]
		case n == 16 && held[name]:
			f.Release(name)
			delete(held, name)
		case n == 17 && !held[name] && len(held) < 3 && f.Has(name):
			f.Hold(name)
			held[name] = true
		case n == 18:
			elsewhere = r.Int64N(limit / 4)
			f.SetLimits(Limits{Max: limit, Elsewhere: elsewhere})
		default:
			f.Touch(name, r.Int64N(2), 1, r.IntN(2) == 0)
		}
		if err != nil && !errors.Is(err, syscall.ENOSPC) {
			t.Fatal(err)
		}
		if used := onDisk(dir); used+elsewhere > limit {
			t.Fatalf("step %d: %d bytes, and %d elsewhere", step, used, elsewhere)
		}
		for name := range held {
			if !f.Has(name) {
				t.Fatalf("step %d: %s was held and is gone", step, name)
			}
		}
	}
	for _, d := range drafts {
		d.Discard()
	}
	if before, after := f.Usage(), open(t, dir).Usage(); before.Bytes != after.Bytes || before.Evictions == 0 {
		t.Errorf("the count was %+v, and the disk has %+v", before, after)
	}
}

func TestAScanSparesWhatIsInUse(t *testing.T) {
	for _, sequential := range []bool{true, false} {
		f := open(t, t.TempDir())
		f.ReleaseIndexes()
		put(t, f, "index/0", Index)
		// Reads in no order cannot be told from use, so they spare only what has been read twice.
		kept, reads := []string{"index/0"}, map[bool]int{true: 1, false: 2}[sequential]
		for i := range 25 {
			kept = append(kept, fmt.Sprint("a/kept", i))
			put(t, f, kept[i+1], Passing)
			for range reads {
				f.Touch(kept[i+1], 100, 100, false)
			}
		}
		for i := range 5 * limit / unit {
			name := fmt.Sprint("a/scan", i)
			put(t, f, name, Passing)
			for offset := int64(0); offset < unit; offset += 4096 {
				f.Touch(name, offset, 4096, sequential)
			}
		}
		if !f.Has(kept...) {
			t.Errorf("sequential %v: the scan has flushed what was in use", sequential)
		}
	}
}

func TestIndexesStayUntilTheirHoldsAreKnown(t *testing.T) {
	f := open(t, t.TempDir())
	var err error
	for i := 0; err == nil; i++ {
		err = f.Put(fmt.Sprint("index/", i), Index, make([]byte, unit))
	}
	if !errors.Is(err, syscall.ENOSPC) || !strings.Contains(err.Error(), "cache.max_size") {
		t.Errorf("got %v", err)
	}
	f.Hold("index/0")
	f.ReleaseIndexes()
	if put(t, f, "a/0", Once); !f.Has("index/0") || f.Has("index/1") {
		t.Error("the oldest index that is not held should have gone")
	}
}

func TestTheFloor(t *testing.T) {
	f := open(t, t.TempDir())
	put(t, f, "a/0", Hot)
	f.SetLimits(Limits{Max: limit, MinFree: 1 << 60})
	if err := f.Put("a/1", Once); !errors.Is(err, syscall.ENOSPC) || !strings.Contains(err.Error(), "cache.min_free") || f.Usage().Bytes != 0 {
		t.Errorf("got %v, with %+v", err, f.Usage())
	}
}
