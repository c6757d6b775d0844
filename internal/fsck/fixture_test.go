package fsck

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"syscall"
	"testing"

	"github.com/erofs/go-erofs"

	"agentenv/httpapi"
	"agentenv/imagecache"
	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/certs"
	"agentenv/internal/engine"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
	"agentenv/internal/templates"
	"agentenv/snapshots"
)

// notes is what a fixture says of itself.
type notes struct {
	Key, Snapshot, Local, Remote, Reference string
	// Volume is empty in the first fixture.
	Volume string
}

const notesFile = "fixture.json"

// What the fixtures hold.
var (
	memory = bytes.Join([][]byte{bytes.Repeat([]byte("m"), 4096), bytes.Repeat([]byte("M"), 4096)}, make([]byte, 4096))
	disk   = bytes.Repeat([]byte("disk"), 2048)
	file   = bytes.Repeat([]byte("more than one span of a file"), 150_000)
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// folder is a data folder with its three stores open.
type folder struct {
	*testing.T
	dir, mounts string
	db          *records.DB
	images      *imagecache.Cache
	store       *snapshots.Store
}

func open(t *testing.T, dir string) *folder {
	if os.Geteuid() != 0 {
		t.Skip("mounting FUSE needs root; make test runs this as root")
	}
	f := &folder{T: t, dir: dir, mounts: t.TempDir()}
	var errs [3]error
	f.db, errs[0] = records.Open(filepath.Join(dir, "records.db"))
	f.images, errs[1] = imagecache.Open(filepath.Join(dir, "images"))
	f.store, errs[2] = snapshots.Open(filepath.Join(dir, "snapshots"), f.mounts, f.images)
	must(t, errs[:]...)
	t.Cleanup(func() { f.store.Close(); f.images.Close(); _ = f.db.Close() })
	return f
}

// access uses a slot's file with bare system calls. Go's poller would ask this process's own FUSE server.
func (f *folder) access(name string, flags int, call func(int, []byte, int64) (int, error), data []byte) {
	fd, err := syscall.Open(filepath.Join(f.mounts, "vms", "slot", name), flags, 0)
	must(f.T, err)
	_, err = call(fd, data, 0)
	must(f.T, err, syscall.Close(fd))
}

type drive struct {
	*folder
	image string
}

func (d drive) ReadAt(p []byte, off int64) (int, error) {
	return len(p), d.images.ReadImage(d.Context(), d.image, p, off)
}

// within reports whether all of a JSON value is in another.
func within(old, now any) bool {
	fields, isObject := old.(map[string]any)
	items, isList := old.([]any)
	nowFields, _ := now.(map[string]any)
	nowItems, _ := now.([]any)
	for name, value := range fields {
		if !within(value, nowFields[name]) {
			return false
		}
	}
	for i, item := range items {
		if i >= len(nowItems) || !within(item, nowItems[i]) {
			return false
		}
	}
	return isObject || isList || reflect.DeepEqual(old, now)
}

// expectWhole checks that today's type for a table drops nothing that is stored in it.
func expectWhole[T any](f *folder, table records.Table[T]) {
	stored, err1 := records.NewTable[any](f.db, table.Name()).All()
	typed, err2 := table.All()
	text, err3 := json.Marshal(typed)
	var now any
	if must(f.T, err1, err2, err3, json.Unmarshal(text, &now)); len(stored) == 0 || !within(stored, now) {
		f.Errorf("the table %s has\n%v\nand is read as\n%v", table.Name(), stored, now)
	}
}

// TestEveryReleasedFormatOpensWhole reads the data folders in testdata, of which none may ever be changed or removed.
func TestEveryReleasedFormatOpensWhole(t *testing.T) {
	fixtures, _ := filepath.Glob("testdata/*.tar.gz")
	if len(fixtures) == 0 {
		t.Fatal("there is no fixture")
	}
	for _, fixture := range fixtures {
		t.Run(filepath.Base(fixture), func(t *testing.T) {
			dir, n := t.TempDir(), notes{}
			must(t, exec.CommandContext(t.Context(), "tar", "-xf", fixture, "-C", dir).Run())
			text, err := os.ReadFile(filepath.Join(dir, notesFile))
			must(t, err, json.Unmarshal(text, &n))
			f := open(t, dir)
			f.expectRecords(n)
			f.expectSnapshot(n)
			f.expectImages(n)
			if n.Volume != "" {
				f.expectBelongings(n)
			}
		})
	}
}

func (f *folder) expectRecords(n notes) {
	expectWhole(f, sandbox.Table(f.db))
	expectWhole(f, engine.BlankTable(f.db))
	expectWhole(f, engine.KernelTable(f.db))
	expectWhole(f, templates.Table(f.db))
	expectWhole(f, templates.AutomaticTable(f.db))
	expectWhole(f, build.JobTable(f.db))
	expectWhole(f, build.StepTable(f.db))
	expectWhole(f, auth.KeyTable(f.db))
	expectWhole(f, auth.TeamTable(f.db))
	expectWhole(f, httpapi.ReplayTable(f.db))
	teams, err := auth.Open(f.db)
	must(f.T, err)
	if who, err := teams.Identify(n.Key); err != nil || who.Team != "team" || who.Role != auth.ReadOnly {
		f.Errorf("the key is of %+v: %v", who, err)
	}
	if _, err := certs.LocalCA(filepath.Join(f.dir, "tls"), "fixture.example"); err != nil {
		f.Error(err)
	}
	stored, err := ReadRecords(f.db)
	must(f.T, err)
	if report, err := Open(f.dir).Check(f.Context(), stored); err != nil || len(report.Findings) > 0 || report.Checked["layers"] != 3 {
		f.Errorf("fsck reports %+v, %v", report, err)
	}
}

func (f *folder) expectSnapshot(n notes) {
	machine, err := f.store.Describe(n.Snapshot)
	must(f.T, err, f.store.OpenSlot("slot"))
	_, err = f.store.Attach(snapshots.Attachment{Slot: "slot", Snapshot: n.Snapshot, Platform: machine})
	must(f.T, err)
	if machine.Image != n.Remote || machine.Modules != n.Local {
		f.Errorf("the machine is %+v", machine)
	}
	for name, want := range map[string][]byte{"memory": memory, "disk": disk, "state": []byte("state")} {
		got := make([]byte, len(want))
		if f.access(name, syscall.O_RDONLY, syscall.Pread, got); !bytes.Equal(got, want) {
			f.Errorf("the snapshot's %s differs", name)
		}
	}
}

// expectImages needs no registry, since the image from one is pinned.
func (f *folder) expectImages(n notes) {
	image, err := f.images.Pull(f.Context(), imagecache.Remote{Reference: n.Reference}, "lease")
	if must(f.T, err, f.images.Clear(false)); image.ID != n.Remote {
		f.Errorf("the tag leads to %s", image.ID)
	}
	for _, id := range []string{n.Local, n.Remote} {
		tree, err := erofs.Open(drive{f, id})
		must(f.T, err)
		if got, err := fs.ReadFile(tree, "file"); !bytes.Equal(got, file) {
			f.Errorf("the file of image %s differs: %v", id, err)
		}
	}
}
