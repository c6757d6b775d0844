package tarcopy

import (
	"archive/tar"
	"bytes"
	"os"
	"path/filepath"
	"testing"
)

func stream(t *testing.T, headers ...tar.Header) *bytes.Buffer {
	var data bytes.Buffer
	archive := tar.NewWriter(&data)
	for _, h := range headers {
		h.Mode = 0o755
		if err := archive.WriteHeader(&h); err != nil {
			t.Fatal(err)
		}
		_, _ = archive.Write(make([]byte, h.Size))
	}
	return &data
}

func TestAStreamCannotWriteOutsideItsCopy(t *testing.T) {
	dir := t.TempDir()
	top, file := tar.Header{Name: ".", Typeflag: tar.TypeDir}, func(name string) tar.Header { return tar.Header{Name: name, Typeflag: tar.TypeReg} }
	for name, headers := range map[string][]tar.Header{
		"a parent":           {top, file("../escaped")},
		"an absolute path":   {top, file(filepath.Join(dir, "escaped"))},
		"a relative link":    {top, {Name: "up", Typeflag: tar.TypeSymlink, Linkname: ".."}, file("up/escaped")},
		"an absolute link":   {top, {Name: "up", Typeflag: tar.TypeSymlink, Linkname: dir}, file("up/escaped")},
		"a hard link":        {top, {Name: "escaped", Typeflag: tar.TypeLink, Linkname: "/etc/passwd"}},
		"a link as the copy": {{Name: ".", Typeflag: tar.TypeSymlink, Linkname: "/"}},
	} {
		err := Target{filepath.Join(dir, "copy"), "copy", -1, -1}.Unpack(stream(t, headers...))
		_ = os.RemoveAll(filepath.Join(dir, "copy"))
		if left, _ := os.ReadDir(dir); err == nil || len(left) > 0 {
			t.Errorf("%s gave %v and left %v", name, err, left)
		}
	}
}

func TestAStreamCutShortKeepsTheOldFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte("old"), 0o600); err != nil {
		t.Fatal(err)
	}
	data := stream(t, tar.Header{Name: ".", Typeflag: tar.TypeReg, Size: 5000})
	data.Truncate(3000)
	err := Target{path, "file", -1, -1}.Unpack(data)
	content, _ := os.ReadFile(path)
	if left, _ := os.ReadDir(filepath.Dir(path)); err == nil || string(content) != "old" || len(left) != 1 {
		t.Errorf("got %v, the content %q and the files %v", err, content, left)
	}
}
