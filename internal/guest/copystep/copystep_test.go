package copystep

import (
	"archive/tar"
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"agentenv/internal/guest"
)

// archiveOf takes names: with a final slash a folder, with "=" a hard link, and else a file.
func archiveOf(names string) []byte {
	var data bytes.Buffer
	w := tar.NewWriter(&data)
	for _, name := range strings.Fields(names) {
		h := &tar.Header{Name: name, Mode: 0o755, Typeflag: tar.TypeReg}
		if link, first, ok := strings.Cut(name, "="); ok {
			h.Typeflag, h.Name, h.Linkname = tar.TypeLink, link, first
		} else if strings.HasSuffix(name, "/") {
			h.Typeflag = tar.TypeDir
		}
		_ = w.WriteHeader(h)
	}
	_ = w.Close()
	return data.Bytes()
}

func TestWhereFilesGo(t *testing.T) {
	for _, c := range []struct{ source, target, archive, want string }{
		{"a", "new", "a", "new"},
		{"./d/a", "new/", "d/a", "new/a"},
		{"a", "old", "a", "old/a"},
		{"a", "link", "a", "old/a"},
		{"d/", "x/y", "d/ d/a d/e/ d/e/b", "x/y/a x/y/e/b"},
		{".", "link", "./ a d/ d/b", "old/a old/d/b"},
		{"d/*", "new", "d/a", "new/a"},
		{"d/*", "new", "d/a d/e/ d/e/b", "new/a new/e/b"},
		{"app-*.jar", "app.jar", "app-1.jar", "app.jar"},
		{"*.txt", "new", "a.txt b.txt=a.txt", "new/a.txt new/b.txt"},
		{"d/**/*.py", "new", "d/e/a.py", "new/e/a.py"},
		{"d", "new", "dd/a", "outside"},
		{".", "new", "../a", "outside"},
		{".", "new", "/a", "outside"},
		{".", "new", "a=/etc/passwd", "lacks"},
		{".", "", "old", "is a directory"},
		{".", "new", "", "no file"},
	} {
		root := t.TempDir()
		if os.Mkdir(root+"/old", 0o755) != nil || os.Symlink("old", root+"/link") != nil {
			t.Fatal("cannot prepare")
		}
		err := Unpack(bytes.NewReader(archiveOf(c.archive)), guest.Copy{Source: c.source, Target: root + "/" + c.target}, -1, -1)
		var files []string
		_ = filepath.WalkDir(root, func(path string, e fs.DirEntry, _ error) error {
			if e.Type().IsRegular() {
				files = append(files, path[len(root)+1:])
			}
			return nil
		})
		if err != nil && !strings.Contains(err.Error(), c.want) || err == nil && strings.Join(files, " ") != c.want {
			t.Errorf("%+v: got %v, %v", c, files, err)
		}
	}
}

// Only the reading is fuzzed: the links that an archive plants are followed on purpose, which suits a guest and not this host.
func FuzzNames(f *testing.F) {
	f.Add("d", archiveOf("d/ d/a ../b"))
	f.Fuzz(func(t *testing.T, base string, data []byte) {
		archive, err := open(bytes.NewReader(data))
		for n := 0; err == nil && n < 100; n++ {
			var h *tar.Header
			if h, err = archive.Next(); err == nil {
				if below, refused := (&copier{base: filepath.Clean(base)}).below(h.Name); refused == nil && !filepath.IsLocal(below) {
					t.Fatalf("%q leads to %q", h.Name, below)
				}
			}
		}
	})
}
