package agent

import (
	"errors"
	"os"
	"syscall"
	"testing"
	"time"
)

func TestAMoveBetweenFilesystems(t *testing.T) {
	f := newFixture(t)
	other, err := os.MkdirTemp("/dev/shm", "move")
	if err != nil {
		t.Skipf("there is no second filesystem: %v", err)
	}
	defer os.RemoveAll(other)
	f.write("tree/sub/file", "content")
	f.write("full/file", "")
	if err := os.Link(f.path("full/file"), other+"/probe"); !errors.Is(err, syscall.EXDEV) {
		t.Skip("the temporary folder is on the same filesystem as /dev/shm")
	}
	then := time.Unix(1e9, 0)
	f.must(os.Symlink("sub/file", f.path("tree/link")), os.Chmod(f.path("tree/sub/file"), 0o751), os.Chtimes(f.path("tree/sub/file"), then, then))
	f.must(moveFile(f.path("tree"), other+"/tree"))

	if err := moveFile(other+"/tree", f.path("full")); err == nil {
		t.Error("a folder has replaced one that is not empty")
	}
	f.must(moveFile(other+"/tree/sub/file", f.path("sub")), moveFile(other+"/tree/link", f.path("link")))
	f.expectFile("sub", "content")
	info, err := os.Stat(f.path("sub"))
	f.must(err)
	if link, _ := os.Readlink(f.path("link")); link != "sub/file" || info.Mode() != 0o751 || !info.ModTime().Equal(then) {
		t.Errorf("the link leads to %q, and the file has %v and %v", link, info.Mode(), info.ModTime())
	}
	if left, _ := os.ReadDir(f.dir); len(left) != 3 {
		t.Errorf("the folder has %v", left)
	}
}
