package imagecache

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/erofs/go-erofs"
	v1 "github.com/google/go-containerregistry/pkg/v1"

	"agentenv/internal/ids"
)

// member is a tar entry. Its body is a file's content or a link's target.
type member struct {
	name string
	kind byte
	body string
	edit func(*tar.Header)
}

func file(name, content string) member   { return member{name: name, kind: tar.TypeReg, body: content} }
func dir(name string) member             { return member{name: name, kind: tar.TypeDir} }
func symlink(name, to string) member     { return member{name: name, kind: tar.TypeSymlink, body: to} }
func hardLink(name, to string) member    { return member{name: name, kind: tar.TypeLink, body: to} }
func layerOf(members ...member) []member { return members }

func archive(t testing.TB, members []member) []byte {
	var buf bytes.Buffer
	w := tar.NewWriter(&buf)
	for _, m := range members {
		h := &tar.Header{Name: m.name, Typeflag: m.kind, Mode: 0o755, Linkname: m.body}
		if m.kind == tar.TypeReg {
			h.Linkname, h.Size = "", int64(len(m.body))
		}
		if m.edit != nil {
			m.edit(h)
		}
		if err := w.WriteHeader(h); err != nil {
			t.Fatal(err)
		}
		_, _ = io.WriteString(w, m.body[:h.Size])
	}
	if err := w.Close(); err != nil {
		t.Fatal(err)
	}
	return buf.Bytes()
}

func newCache(t *testing.T) *Cache {
	return openCache(t, t.TempDir())
}

func openCache(t *testing.T, dir string) *Cache {
	c, err := Open(dir)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return c
}

// keepOnly ends all leases.
func keepOnly(c *Cache, images ...string) error {
	return c.Collect(Collection{Ended: c.Leases(), Keep: images})
}

func localImage(tars ...[]byte) *Local {
	local := &Local{config: new(v1.ConfigFile)}
	for _, data := range tars {
		local.layers = append(local.layers, LocalLayer{Open: func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }})
	}
	return local
}

func importLayers(t *testing.T, c *Cache, layers ...[]member) (Image, error) {
	var tars [][]byte
	for _, members := range layers {
		tars = append(tars, archive(t, members))
	}
	stream := localImage(tars...).Stream()
	defer stream.Close()
	return c.Import(t.Context(), stream, ids.New())
}

type deviceReader struct {
	cache *Cache
	id    string
}

func (d deviceReader) ReadAt(p []byte, off int64) (int, error) {
	return len(p), d.cache.ReadImage(context.Background(), d.id, p, off)
}

// mount reads an image with an EROFS implementation that shares no code with our writer.
func mount(t *testing.T, c *Cache, layers ...[]member) fs.FS {
	t.Helper()
	image, err := importLayers(t, c, layers...)
	if err != nil {
		t.Fatal(err)
	}
	return treeOf(t, c, image)
}

func treeOf(t *testing.T, c *Cache, image Image) fs.FS {
	t.Helper()
	tree, err := erofs.Open(deviceReader{c, image.ID})
	if err != nil {
		t.Fatal(err)
	}
	return tree
}

// describe maps each path to "/" for a directory, "->target" for a symlink, or a file's content.
func describe(t *testing.T, tree fs.FS) map[string]string {
	t.Helper()
	found := map[string]string{}
	if err := fs.WalkDir(tree, ".", func(name string, d fs.DirEntry, err error) error {
		switch {
		case err != nil || name == ".":
		case d.IsDir():
			found[name] = "/"
		case d.Type() == fs.ModeSymlink:
			found[name], err = fs.ReadLink(tree, name)
			found[name] = "->" + found[name]
		default:
			var data []byte
			data, err = fs.ReadFile(tree, name)
			found[name] = string(data)
		}
		return err
	}); err != nil {
		t.Fatal(err)
	}
	return found
}

func TestMerging(t *testing.T) {
	for name, c := range map[string]struct {
		layers [][]member
		want   map[string]string
	}{
		"no layers": {nil, map[string]string{}},
		"a whiteout spares its own layer": {
			[][]member{{file("a", "old"), file("b", "old")}, {file("a", "new"), file(".wh.a", ""), file(".wh.b", "")}},
			map[string]string{"a": "new"},
		},
		"an opaque directory": {
			[][]member{{file("d/old", "")}, {file("d/new", "1"), file("d/.wh..wh..opq", "")}},
			map[string]string{"d": "/", "d/new": "1"},
		},
		"a directory becomes a symlink": {
			[][]member{{file("d/old", "")}, {symlink("d", "elsewhere")}},
			map[string]string{"d": "->elsewhere"},
		},
		"an opaque directory replaces a symlink and spares its target": {
			[][]member{{file("real/keep", "1"), symlink("d", "real")}, {dir("d"), file("d/.wh..wh..opq", "")}},
			map[string]string{"real": "/", "real/keep": "1", "d": "/"},
		},
		"a path leads through a symlink": {
			[][]member{{dir("usr/lib"), symlink("lib", "usr/lib")}, {file("lib/x", "1")}},
			map[string]string{"usr": "/", "usr/lib": "/", "usr/lib/x": "1", "lib": "->usr/lib"},
		},
		"nothing climbs out of the root": {
			[][]member{{file("../../a", "1"), symlink("up", "/../.."), file("up/b", "2")}},
			map[string]string{"a": "1", "b": "2", "up": "->/../.."},
		},
		"a hard link keeps the old content": {
			[][]member{{file("a", "old"), hardLink("b", "./a")}, {file("a", "new")}},
			map[string]string{"a": "new", "b": "old"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			if got := describe(t, mount(t, newCache(t), c.layers...)); !maps.Equal(got, c.want) {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

// TestRandomLayers compares with a model that keeps flat paths, on sizes around every boundary of the format.
func TestRandomLayers(t *testing.T) {
	seeds := uint64(5)
	if testing.Short() {
		seeds = 1
	}
	for seed := range seeds {
		r, want := rand.New(rand.NewPCG(seed, 0)), map[string]string{}
		remove := func(name string) {
			maps.DeleteFunc(want, func(p, _ string) bool { return p == name || strings.HasPrefix(p, name+"/") })
		}
		var layers [][]member
		for range 1 + r.IntN(4) {
			var members []member
			for _, name := range slices.Sorted(maps.Keys(want)) {
				if r.IntN(30) == 0 {
					members = append(members, file(path.Join(path.Dir(name), whiteoutPrefix+path.Base(name)), ""))
					remove(name)
				}
			}
			for range r.IntN(300) {
				// "!" sorts before the entries "." and "..".
				parent := []string{"!", "d", "d/e"}[r.IntN(3)]
				name := fmt.Sprintf("%s/%c%0*d", parent, "!f"[r.IntN(2)], 1+r.IntN(3)*100, r.IntN(60))
				want[parent], want[parent[:1]] = "/", "/"
				if r.IntN(5) == 0 {
					target := strings.Repeat("t", []int{1, 60, 4031, 4033, 4095}[r.IntN(5)])
					members, want[name] = append(members, symlink(name, target)), "->"+target
					continue
				}
				content := make([]byte, []int{0, 2, 511, 4095, 4096, 4097, hashedSize + 1}[r.IntN(7)])
				_, _ = rand.NewChaCha8([32]byte{byte(r.Uint32()), byte(r.Uint32())}).Read(content)
				members, want[name] = append(members, file(name, string(content))), string(content)
			}
			layers = append(layers, members)
		}
		if got := describe(t, mount(t, newCache(t), layers...)); !maps.Equal(got, want) {
			t.Errorf("seed %d: the image's %d paths differ from the model's %d", seed, len(got), len(want))
		}
	}
}

func TestAttributesAndHardLinks(t *testing.T) {
	tool := file("bin/tool", "x")
	tool.edit = func(h *tar.Header) {
		h.Mode, h.Uid, h.Gid = 0o4711, 70000, 5
		h.PAXRecords = map[string]string{
			"SCHILY.xattr.user.note": "a\x00b", "SCHILY.xattr.security.capability": "\x01\x02", "SCHILY.xattr.trusted.overlay.opaque": "y",
		}
	}
	tree := mount(t, newCache(t), layerOf(tool, hardLink("alias", "bin/tool"), dir("bin/sub")))
	stat := func(name string) *erofs.Stat {
		info, err := fs.Stat(tree, name)
		if err != nil {
			t.Fatal(err)
		}
		return info.Sys().(*erofs.Stat)
	}
	got := stat("alias")
	if got.Ino != stat("bin/tool").Ino || got.Nlink != 2 || got.UID != 70000 || got.GID != 5 || got.Mode != fs.ModeSetuid|0o711 ||
		!maps.Equal(got.Xattrs, map[string]string{"user.note": "a\x00b", "security.capability": "\x01\x02"}) {
		t.Errorf("the link is %+v", got)
	}
	if links := stat("bin").Nlink; links != 3 {
		t.Errorf("a directory with one subdirectory has %d links", links)
	}
}

func TestBadImagesAreRefusedAndLeaveNothing(t *testing.T) {
	whole := archive(t, layerOf(file("a", strings.Repeat("x", 5000))))
	for want, data := range map[string][]byte{
		"not a whole tar":       whole[:3000],
		"missing or a director": archive(t, layerOf(hardLink("b", "a"))),
		"is not a directory":    archive(t, layerOf(file("a", ""), file("a/b", ""))),
		"loop of symbolic":      archive(t, layerOf(symlink("a", "a"), file("a/b", ""))),
		"longer than 255":       archive(t, layerOf(file(strings.Repeat("n", 256), ""))),
		"root must be":          archive(t, layerOf(file(".", ""))),
	} {
		c := newCache(t)
		if _, err := c.Import(t.Context(), localImage(data).Stream(), "lease"); !errors.Is(err, fs.ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("Import = %v, want a refusal about %q", err, want)
		}
		err := keepOnly(c)
		if left, _ := filepath.Glob(c.dir + "/*/*/*"); err != nil || len(left) > 0 {
			t.Errorf("%v is left: %v", left, err)
		}
	}
}

func TestAnUploadCutShortIsNoImage(t *testing.T) {
	stream, err := io.ReadAll(localImage(archive(t, layerOf(file("a", "1"))), archive(t, layerOf(file("b", "2")))).Stream())
	if err != nil {
		t.Fatal(err)
	}
	c := newCache(t)
	step := 7
	if testing.Short() {
		step = 97
	}
	for size := 0; size < bytes.LastIndex(stream, []byte(`"end"`)); size += step {
		if _, err := c.Import(t.Context(), bytes.NewReader(stream[:size]), "lease"); err == nil {
			t.Fatalf("the first %d of %d bytes were taken for an image", size, len(stream))
		}
	}
}

func TestImagesShareLayersAndCollectSparesThem(t *testing.T) {
	c, shared := newCache(t), layerOf(file("shared", "content"))
	kept, err1 := importLayers(t, c, shared, layerOf(file("a", "")))
	dropped, err2 := importLayers(t, c, shared, layerOf(file("b", "")))
	again, err3 := importLayers(t, c, shared, layerOf(file("a", "")))
	if err := errors.Join(err1, err2, err3, keepOnly(c, kept.ID)); err != nil || again.ID != kept.ID {
		t.Fatalf("the same image has the IDs %s and %s: %v", kept.ID, again.ID, err)
	}
	if layers, _ := filepath.Glob(c.folders.local.Path(layerStem("*" + dataSuffix))); len(layers) != 2 {
		t.Errorf("the layers are %v", layers)
	}
	device := make([]byte, 2*blockSize)
	if err := c.ReadImage(t.Context(), dropped.ID, device, 0); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("reading the collected image gave %v", err)
	}
	if err := c.ReadImage(t.Context(), kept.ID, device, 0); err != nil || !bytes.Contains(device, []byte("content")) {
		t.Errorf("the kept image has lost its content: %v", err)
	}
}

func TestADamagedImportIsNeverServed(t *testing.T) {
	c := newCache(t)
	tree := mount(t, c, layerOf(file("a", "precious")))
	layers, _ := filepath.Glob(c.folders.local.Path(layerStem("*" + dataSuffix)))
	data, err := os.ReadFile(layers[0])
	if err := errors.Join(err, os.WriteFile(layers[0], bytes.Replace(data, []byte("precious"), []byte("spurious"), 1), 0)); err != nil {
		t.Fatal(err)
	}
	if got, err := fs.ReadFile(tree, "a"); err == nil || !strings.Contains(err.Error(), "damaged") {
		t.Errorf("read %q, %v", got, err)
	}
}

func TestALeaseOutlastsACollectThatHasNotSeenIt(t *testing.T) {
	c := newCache(t)
	before := c.Leases()
	image, err := importLayers(t, c, layerOf(file("a", "1")))
	if err := errors.Join(err, c.Collect(Collection{Ended: before}), c.ReadImage(t.Context(), image.ID, make([]byte, 1), 0)); err != nil {
		t.Error(err)
	}
	if err := openCache(t, c.dir).Collect(Collection{Ended: before}); err == nil {
		t.Error("a restarted service took the leases of the one before")
	}
}

func TestTheLimitsOfALayer(t *testing.T) {
	for want, c := range map[string]struct {
		total entryTotals
		entry entry
	}{
		"more than 2097152 entries": {entryTotals{entries: maxEntries}, entry{}},
		"more than 256 MiB":         {entryTotals{text: maxText - 70}, entry{Xattrs: map[string][]byte{"user.a": {0}}}},
	} {
		merged := newTree()
		merged.total = c.total
		if err := merged.apply(0, []entry{c.entry}); !errors.Is(err, fs.ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a refusal about %q", err, want)
		}
	}
	bomb := &bombGuard{ReadCloser: io.NopCloser(bytes.NewReader(make([]byte, 500))), packed: 1, size: freeBytes}
	if _, err := io.ReadAll(bomb); err == nil || !strings.Contains(err.Error(), "200 times") {
		t.Errorf("a bomb gave %v", err)
	}
}
