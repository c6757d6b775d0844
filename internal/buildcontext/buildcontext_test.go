package buildcontext

import (
	"archive/tar"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func folderWith(t *testing.T, pairs ...string) string {
	folder := t.TempDir()
	for i := 0; i < len(pairs); i += 2 {
		path := filepath.Join(folder, pairs[i])
		if os.MkdirAll(filepath.Dir(path), 0o755) != nil || os.WriteFile(path, []byte(pairs[i+1]), 0o644) != nil {
			t.Fatal("cannot write", path)
		}
	}
	return folder
}

// pack returns the names in a folder's archive, and its hash.
func pack(t *testing.T, folder, file string) (string, string) {
	t.Helper()
	c, err := Open(folder, file, strings.NewReader("FROM typed"))
	if err != nil {
		t.Fatal(err)
	}
	archive, err := c.Pack(t.Context(), 1<<20)
	if err != nil {
		t.Fatal(err)
	}
	defer archive.Close()
	var names []string
	for r := tar.NewReader(archive.Content()); ; {
		h, err := r.Next()
		if err == io.EOF {
			return strings.Join(names, " "), archive.Hash
		} else if err != nil {
			t.Fatal(err)
		}
		names = append(names, h.Name)
	}
}

func TestWhatIsIgnoredIsNotSent(t *testing.T) {
	folder := folderWith(t, "dockerfile", "FROM a", ".dockerignore", "\ufeff# a note\r\n.*\r\n /big/ \r\n!big/kept\r\n**/*.key\r\n*file*",
		".git/config", "", "big/kept", "", "big/deep/not", "", "src/a.key", "", "src/a", "", "other.file", "FROM b", "other.file.dockerignore", "*\n!src/a")
	for file, want := range map[string]string{"": "big big/kept src src/a", "-": "big big/kept src src/a", folder + "/other.file": "src src/a"} {
		if got, _ := pack(t, folder, file); got != want {
			t.Errorf("with the file %q it has %s, not %s", file, got, want)
		}
	}
}

func TestTheHashCoversWhatReachesAnImage(t *testing.T) {
	_, usual := pack(t, folderWith(t, "a", "1"), "-")
	for what, change := range map[string]func(string) error{
		"time":    func(path string) error { return os.Chtimes(path, time.Time{}, time.Unix(1, 0)) },
		"mode":    func(path string) error { return os.Chmod(path, 0o755) },
		"content": func(path string) error { return os.WriteFile(path, []byte("2"), 0o644) },
		"name":    func(path string) error { return os.Rename(path, path+"b") },
		"link":    func(path string) error { return os.Symlink("a", path+"b") },
	} {
		folder := folderWith(t, "a", "1")
		if err := change(folder + "/a"); err != nil {
			t.Fatal(err)
		}
		if _, hash := pack(t, folder, "-"); (hash == usual) != (what == "time") {
			t.Errorf("the hash is wrong after a change of %s", what)
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	large := folderWith(t, "Dockerfile", strings.Repeat("#", 2048))
	for words, folder := range map[string]string{
		"read the Dockerfile": t.TempDir(), "name a Dockerfile with -f": large + "/Dockerfile", "on this machine": "https://example.test/a.git",
		"the context has 2.0 KiB": large, "read .dockerignore": folderWith(t, "Dockerfile", "", ".dockerignore", "["),
	} {
		c, err := Open(folder, "", nil)
		if err == nil {
			_, err = c.Pack(t.Context(), 1024)
		}
		if err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("%v does not say %q", err, words)
		}
	}
}
