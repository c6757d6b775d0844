package fsck

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"flag"
	"io"
	"net/http/httptest"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/crane"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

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

var newFixture = flag.String("new-fixture", "", "write a data folder of this version to testdata/NAME.tar.gz")

// fill gives every field a value, so that the fixture has each. names has those of the fields that refer to something.
func fill(v reflect.Value, field string, names map[string]string) {
	switch v.Interface().(type) {
	case time.Time:
		v.Set(reflect.ValueOf(time.Unix(1e9, 1).UTC()))
		return
	case netip.Prefix:
		v.Set(reflect.ValueOf(netip.MustParsePrefix("203.0.113.0/24")))
		return
	}
	switch v.Kind() {
	case reflect.String:
		if v.SetString(field); names[field] != "" {
			v.SetString(names[field])
		}
	case reflect.Bool:
		v.SetBool(true)
	case reflect.Int, reflect.Int64:
		v.SetInt(int64(len(field)))
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		fill(v.Elem(), field, names)
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		fill(v.Index(0), field, names)
	case reflect.Map:
		key, value := reflect.New(v.Type().Key()).Elem(), reflect.New(v.Type().Elem()).Elem()
		fill(key, field, names)
		fill(value, field, names)
		v.Set(reflect.MakeMap(v.Type()))
		v.SetMapIndex(key, value)
	case reflect.Struct:
		for _, f := range reflect.VisibleFields(v.Type()) {
			if f.IsExported() && !f.Anonymous {
				fill(v.FieldByIndex(f.Index), f.Name, names)
			}
		}
	}
}

func put[T any](f *folder, table records.Table[T], key string, names map[string]string) {
	var value T
	fill(reflect.ValueOf(&value).Elem(), "", names)
	must(f.T, table.Put(key, value))
}

func TestWriteAFixture(t *testing.T) {
	if *newFixture == "" {
		t.Skip("this only writes a fixture, when given -new-fixture NAME")
	}
	f, n := open(t, t.TempDir()), notes{}
	f.addImages(&n)
	f.addSnapshot(&n)
	f.addBelongings(&n)
	names := map[string]string{"Snapshot": n.Snapshot, "Image": n.Remote, "Modules": n.Local, "State": string(sandbox.Paused), "ID": "id"}
	put(f, sandbox.Table(f.db), "id", names)
	put(f, engine.BlankTable(f.db), "blank", names)
	put(f, engine.KernelTable(f.db), "current", names)
	put(f, templates.Table(f.db), "id", names)
	put(f, templates.AutomaticTable(f.db), "id", names)
	put(f, httpapi.ReplayTable(f.db), "key", names)
	put(f, build.JobTable(f.db), "id", names)
	put(f, build.StepTable(f.db), "key", names)
	put(f, auth.TeamTable(f.db), "team", names)
	_, err := certs.FromLocalCA(filepath.Join(f.dir, "tls"), "fixture.example")
	must(t, err)
	teams, err := auth.Open(f.db)
	must(t, err)
	_, n.Key, err = teams.CreateKey(auth.Key{Team: "team", Role: auth.ReadOnly, Name: "name", ExpiresAt: time.Now().UTC().AddDate(200, 0, 0)})
	text, _ := json.Marshal(n)
	kernel := filepath.Join(f.dir, "kernels", "id")
	must(t, err, os.WriteFile(filepath.Join(f.dir, notesFile), text, 0o600), os.MkdirAll(kernel, 0o755), os.WriteFile(kernel+"/vmlinux", nil, 0o644),
		exec.CommandContext(t.Context(), "tar", "--numeric-owner", "-czf", "testdata/"+*newFixture+".tar.gz", "-C", f.dir, ".").Run())
}

func (f *folder) addImages(n *notes) {
	var plain, packed bytes.Buffer
	zipper := gzip.NewWriter(&packed)
	archive := tar.NewWriter(io.MultiWriter(&plain, zipper))
	must(f.T, archive.WriteHeader(&tar.Header{Name: "file", Size: int64(len(file))}))
	for part := range slices.Chunk(file, 1<<19) {
		_, err := archive.Write(part)
		must(f.T, err, zipper.Flush())
	}
	path := filepath.Join(f.TempDir(), "tar")
	must(f.T, archive.Close(), zipper.Close(), os.WriteFile(path, plain.Bytes(), 0o600))
	local, err := f.images.Import(f.Context(), imagecache.RootTar(path, "A=b").Stream(), "local")
	must(f.T, err)

	server := httptest.NewServer(registry.New())
	defer server.Close()
	n.Reference = server.Listener.Addr().String() + "/image:1"
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(packed.Bytes())), nil })
	must(f.T, err)
	image, err := mutate.AppendLayers(empty.Image, layer)
	config := imagecache.Config{MaxBytes: 1 << 30}
	config.Registries.PlainHTTP, config.Registries.Outage = []string{"127.0.0.1"}, time.Second
	must(f.T, err, crane.Push(image, n.Reference), f.images.Configure(config))
	remote, err := f.images.Pull(f.Context(), imagecache.Remote{Reference: n.Reference, Auth: &authn.AuthConfig{Username: "u", Password: "p"}}, "remote")
	_, pinErr := f.images.Pin(f.Context(), imagecache.Pin{Image: remote.ID, Name: n.Reference})
	must(f.T, err, pinErr)
	n.Local, n.Remote = local.ID, remote.ID
}

func (f *folder) addSnapshot(n *notes) {
	machine := snapshots.Platform{VMM: "vmm", VMMVersion: "1", CPU: "cpu", VCPUs: 1, MemoryMiB: 1, DiskMiB: 1, Kernel: "id", Image: n.Remote, Modules: n.Local}
	must(f.T, f.store.OpenSlot("slot"))
	if _, err := f.store.Attach(snapshots.Attachment{Slot: "slot", Platform: machine}); err != nil {
		f.Fatal(err)
	}
	f.access("disk", syscall.O_WRONLY, syscall.Pwrite, disk)
	// The second layer zeroes a page of the first.
	for i, pages := range [][]byte{bytes.Repeat([]byte("m"), len(memory)), memory} {
		n.Snapshot = []string{"lower", "upper"}[i]
		_, err := f.store.BeginCapture(snapshots.Begin{Slot: "slot"})
		f.access("memory.out", syscall.O_WRONLY, syscall.Pwrite, pages)
		f.access("state.out", syscall.O_WRONLY, syscall.Pwrite, []byte("state"))
		_, commitErr := f.store.CommitCapture(snapshots.Commit{Slot: "slot", Snapshot: n.Snapshot})
		must(f.T, err, commitErr, f.store.Sync(n.Snapshot))
	}
}
