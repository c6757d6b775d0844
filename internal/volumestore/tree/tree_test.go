package tree

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/iotest"

	"go.etcd.io/bbolt"

	"agentenv/internal/durable"
)

type fixture struct {
	*testing.T
	dir     string
	v       *Volume
	reserve atomic.Int64
}

func newFixture(t *testing.T, limit int64) *fixture {
	f := &fixture{T: t, dir: t.TempDir()}
	f.must(Create(f.dir, limit))
	f.open()
	t.Cleanup(func() { f.v.Discard() })
	return f
}

func (f *fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f *fixture) open() {
	v, err := Open(f.dir, &f.reserve)
	f.must(err)
	f.v = v
}

func (f *fixture) crash()  { f.v.Discard(); f.open() }
func (f *fixture) reopen() { f.must(f.v.Close()); f.open() }
func (f *fixture) check()  { f.Helper(); f.must(Check(f.Context(), f.dir)) }

func (f *fixture) make(who Caller, dir uint64, name string, spec Spec) Inode {
	f.Helper()
	r, err := f.v.Make(who, dir, name, spec)
	f.must(err)
	return r.Inode
}

func (f *fixture) put(path, content string) Inode {
	f.Helper()
	i, err := f.v.Paths().Put(Upload{Path: path, Parents: &Settings{}}, strings.NewReader(content))
	f.must(err)
	return i
}

func (f *fixture) get(path string) (string, error) {
	content, size, err := f.v.Paths().Open(path)
	if err != nil {
		return "", err
	}
	defer content.Close()
	data, err := io.ReadAll(io.LimitReader(content, size))
	return string(data), err
}

// bytesOnHost also fails the test if the host has anything but folders and private regular files.
func (f *fixture) bytesOnHost() (total int64) {
	f.must(filepath.Walk(filepath.Join(f.dir, filesName), func(path string, info fs.FileInfo, err error) error {
		if err == nil && !info.IsDir() {
			if total += info.Size(); info.Mode() != 0o600 {
				f.Errorf("%s has the mode %v", path, info.Mode())
			}
		}
		return err
	}))
	return total
}

func withMode(kind, mode uint32) Spec { return Spec{Type: kind, Settings: Settings{Mode: &mode}} }

func failureOf[T any](_ T, err error) error { return err }

func TestNoLinkOrNameLeadsOut(t *testing.T) {
	f := newFixture(t, 1<<20)
	outside := filepath.Join(t.TempDir(), "outside")
	f.must(os.WriteFile(outside, []byte("the host's"), 0o600))
	f.put("/inside", "the volume's")
	for name, target := range map[string]string{"absolute": outside, "relative": strings.Repeat("../", 20) + outside, "up": "../..", "loop": "loop"} {
		f.make(Caller{}, Root, name, Spec{Type: syscall.S_IFLNK, Target: target})
	}
	for path, want := range map[string]error{"absolute": syscall.ENOENT, "relative": syscall.ENOENT, "up/" + databaseName: syscall.ENOENT, "loop": syscall.ELOOP} {
		if _, err := f.get(path); !errors.Is(err, want) {
			t.Errorf("%s: %v", path, err)
		}
	}
	if got, err := f.get("up/../inside"); got != "the volume's" {
		t.Errorf("got %q, %v", got, err)
	}
	f.put("absolute", "written through the link")
	if got, _ := f.get(outside); got != "written through the link" {
		t.Errorf("the same path in the volume has %q", got)
	}
	if got, _ := os.ReadFile(outside); string(got) != "the host's" {
		t.Errorf("the host's file has %q", got)
	}
	for _, name := range []string{"", ".", "..", "../x", "a/b", "a\x00", strings.Repeat("n", MaxName+1)} {
		if failureOf(f.v.Make(Caller{}, Root, name, Spec{Type: syscall.S_IFREG})) == nil || failureOf(f.v.Rename(Caller{}, Root, "inside", Root, name)) == nil {
			t.Errorf("the name %q was accepted", name)
		}
	}
	f.make(Caller{}, Root, "device", Spec{Type: syscall.S_IFBLK, Device: [2]uint32{8, 0}})
	f.must(failureOf(f.v.Paths().Set("inside", Settings{Mode: new(uint32(0o6777))})))
	if _, err := f.get("device"); !errors.Is(err, syscall.EINVAL) || f.bytesOnHost() == 0 {
		t.Errorf("reading a device: %v", err)
	}
	f.check()
}

func TestUsersAreKeptApart(t *testing.T) {
	f := newFixture(t, 1<<20)
	ann, bob := Caller{UID: 1, GID: 1, Groups: []uint32{7}}, Caller{UID: 2, GID: 2}
	sticky := f.make(Caller{}, Root, "tmp", withMode(syscall.S_IFDIR, 0o1777)).Number
	closed := f.make(ann, Root, "closed", withMode(syscall.S_IFDIR, 0o755)).Number
	file := f.make(ann, sticky, "file", withMode(syscall.S_IFREG, 0o444)).Number
	for what, c := range map[string]struct{ got, want error }{
		"make in another's folder":     {failureOf(f.v.Make(bob, closed, "x", Spec{Type: syscall.S_IFREG})), syscall.EACCES},
		"move to another's folder":     {failureOf(f.v.Rename(bob, Root, "tmp", closed, "x")), syscall.EACCES},
		"remove from a sticky folder":  {failureOf(f.v.Remove(bob, sticky, "file", false)), syscall.EPERM},
		"write another's file":         {failureOf(f.v.Write(bob, file, []byte("x"), 0)), syscall.EACCES},
		"truncate another's file":      {failureOf(f.v.Set(bob, file, Settings{Size: new(int64(0))})), syscall.EACCES},
		"touch another's file":         {failureOf(f.v.Set(bob, file, Settings{Mtime: new(int64(Now))})), syscall.EACCES},
		"change another's mode":        {failureOf(f.v.Set(bob, file, Settings{Mode: new(uint32(0o777))})), syscall.EPERM},
		"give a file away":             {failureOf(f.v.Set(ann, file, Settings{UID: &bob.UID})), syscall.EPERM},
		"give it to a foreign group":   {failureOf(f.v.Set(ann, file, Settings{GID: &bob.GID})), syscall.EPERM},
		"give it to one's own group":   {failureOf(f.v.Set(ann, file, Settings{GID: &ann.Groups[0]})), nil},
		"write one's own file if open": {failureOf(f.v.Write(ann, file, []byte("x"), 0)), nil},
		"make a device":                {failureOf(f.v.Make(ann, Root, "x", Spec{Type: syscall.S_IFCHR})), syscall.EPERM},
		"write beyond the largest":     {failureOf(f.v.Write(ann, file, []byte("x"), math.MaxInt64)), syscall.EFBIG},
	} {
		if !errors.Is(c.got, c.want) {
			t.Errorf("%s: got %v, want %v", what, c.got, c.want)
		}
	}

	team := f.make(Caller{GID: 7}, Root, "team", withMode(syscall.S_IFDIR, 0o2777))
	if i := f.make(bob, team.Number, "below", withMode(syscall.S_IFDIR, 0o755)); i.UID != 2 || i.GID != 7 || i.Mode&0o7777 != 0o2755 {
		t.Errorf("in a setgid folder: %+v", i)
	}
	program := f.make(ann, Root, "program", withMode(syscall.S_IFREG, 0o6777))
	if c, err := f.v.Write(bob, program.Number, []byte("x"), 0); err != nil || c.After.Mode&0o7777 != 0o777 {
		t.Errorf("a setuid file after a write: %+v, %v", c.After, err)
	}
}

func TestAnUploadThatFailsLeavesNoTrace(t *testing.T) {
	f := newFixture(t, 10*Block)
	f.put("file", "old")
	before := f.v.Usage().Used
	for _, path := range []string{"file", "new/folder/file"} {
		for content, want := range map[io.Reader]error{
			io.MultiReader(strings.NewReader("part"), iotest.ErrReader(io.ErrUnexpectedEOF)): io.ErrUnexpectedEOF,
			strings.NewReader(strings.Repeat("x", 9*Block)):                                  syscall.ENOSPC,
		} {
			if _, err := f.v.Paths().Put(Upload{Path: path, Parents: &Settings{}}, content); !errors.Is(err, want) {
				t.Errorf("%s: got %v, want %v", path, err, want)
			}
		}
	}
	if got, err := f.get("file"); got != "old" || f.v.Usage().Used != before || f.bytesOnHost() != 3 {
		t.Errorf("the file has %q (%v), the volume uses %d bytes, and the host %d", got, err, f.v.Usage().Used, f.bytesOnHost())
	}
}

func TestTheHostsReserveStopsGrowthButNotRemoval(t *testing.T) {
	f := newFixture(t, 1<<30)
	file := f.put("file", "old")
	f.reserve.Store(1 << 60)
	for _, err := range []error{
		failureOf(f.v.Write(Caller{}, file.Number, []byte("x"), 0)),
		failureOf(f.v.Make(Caller{}, Root, "empty", Spec{Type: syscall.S_IFREG})),
		failureOf(f.v.Paths().Put(Upload{Path: "new"}, strings.NewReader("x"))),
	} {
		if !errors.Is(err, errHostFull) {
			t.Errorf("got %v", err)
		}
	}
	if free := f.v.Usage().Free; free != 0 {
		t.Errorf("%d bytes are free", free)
	}
	f.must(failureOf(f.v.Rename(Caller{}, Root, "file", Root, "moved")))
	f.must(f.v.Paths().RemoveAll("moved"))
}

func TestABackupKeepsNumbersOwnersAndTimes(t *testing.T) {
	f := newFixture(t, 1<<20)
	f.put("a/b/file", "content")
	want, err := f.v.Paths().Set("a/b/file", Settings{UID: new(uint32(5)), Mode: new(uint32(0o4711))})
	f.must(errors.Join(err, f.v.Close()))
	restored := t.TempDir()
	if out, err := exec.CommandContext(t.Context(), "sh", "-c", `tar -C "$0" -cSf - . | tar -C "$1" -xf -`, f.dir, restored).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	f.dir = restored
	f.open()
	got, _ := f.v.Stat(want.Number)
	if content, err := f.get("a/b/file"); got != want || content != "content" {
		t.Errorf("got %+v with %q (%v), want %+v", got, content, err, want)
	}
}

func TestManyUnsyncedFilesAndALargeRemoval(t *testing.T) {
	f := newFixture(t, 1<<30)
	f.v.db.NoSync = true
	dir := f.make(Caller{}, Root, "many", Spec{Type: syscall.S_IFDIR})
	for n := range maxUnsynced + 10 {
		f.must(failureOf(f.v.Write(Caller{}, f.make(Caller{}, dir.Number, fmt.Sprint(n), Spec{Type: syscall.S_IFREG}).Number, []byte("x"), 0)))
	}
	if used := f.v.Usage().Used; len(f.v.unsynced) != maxUnsynced || used != (2*(maxUnsynced+10)+1)*Block {
		t.Errorf("%d files are unsynced, and %d bytes used", len(f.v.unsynced), used)
	}
	f.must(f.v.Paths().RemoveAll("many"))
	if used := f.v.Usage().Used; used != 0 || f.bytesOnHost() != 0 {
		t.Errorf("%d bytes are still used, and %d on the host", used, f.bytesOnHost())
	}
}

func TestReadersSeeWholeStatesWhileOthersChangeAFile(t *testing.T) {
	f := newFixture(t, 1<<20)
	file := f.put("file", "first").Number
	var all sync.WaitGroup
	for _, step := range []func() error{
		func() error { return failureOf(f.v.Write(Caller{}, file, make([]byte, Block), Block)) },
		func() error { return f.v.Sync(file) },
		func() error { return failureOf(f.v.Set(Caller{}, file, Settings{Size: new(int64(9))})) },
		func() error {
			return failureOf(f.v.Paths().Put(Upload{Path: "file", Parents: &Settings{}}, strings.NewReader("next")))
		},
		func() error { return failureOf(f.v.ReadAt(file, make([]byte, 3*Block), 0)) },
		func() error { return Check(t.Context(), f.dir) },
	} {
		all.Go(func() {
			for range 50 {
				if err := step(); err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, ErrBusy) {
					t.Error(err)
				}
			}
		})
	}
	all.Wait()
	epoch := f.v.Epoch()
	f.reopen()
	if f.check(); f.v.Epoch() == epoch {
		t.Error("the epoch is the same after a restart")
	}
}

func TestDamageIsReportedAndNeverPassesForAMissingFile(t *testing.T) {
	edit := func(table, k, value []byte) func(*fixture, Inode) {
		return func(f *fixture, _ Inode) {
			f.must(f.v.db.Update(func(tx *bbolt.Tx) error { return tx.Bucket(table).Put(k, value) }))
		}
	}
	for name, c := range map[string]struct {
		spoil func(*fixture, Inode)
		want  error
	}{
		"content missing": {func(f *fixture, i Inode) { f.must(f.v.files.Remove(i.file())) }, ErrDamaged},
		"content short":   {func(f *fixture, i Inode) { i.Size--; f.must(cut(f.v.files, i)) }, ErrDamaged},
		"a record":        {edit(inodesTable, key(firstCookie), []byte("not an inode")), ErrDamaged},
		"a newer format":  {edit(metaTable, versionKey, []byte("2")), durable.ErrNewerFormat},
		"no database":     {func(f *fixture, _ Inode) { f.must(os.Remove(filepath.Join(f.dir, databaseName))) }, ErrDamaged},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, 1<<20)
			c.spoil(f, f.put("file", "content"))
			if err := Check(t.Context(), f.dir); !errors.Is(err, c.want) {
				t.Errorf("the check: %v", err)
			}
			f.v.Discard()
			v, err := Open(f.dir, &f.reserve)
			if err == nil {
				f.v = v
				_, err = v.ReadAt(firstCookie, make([]byte, 7), 0)
			}
			if !errors.Is(err, c.want) || errors.Is(err, fs.ErrNotExist) {
				t.Errorf("a read: %v", err)
			}
		})
	}
}
