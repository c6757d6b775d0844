package agent

import (
	"os"
	"slices"
	"strings"
	"testing"

	"connectrpc.com/connect"

	"agentenv/internal/guest/envd"
)

func (f *fixture) onPath(procedure, name string) (envd.Entry, error) {
	resp, err := call[envd.EntryResponse](f, procedure, envd.PathRequest{Path: f.path(name)})
	return resp.Entry, err
}

func TestStat(t *testing.T) {
	f := newFixture(t)
	f.write("dir/file", "12345")
	f.must(os.Chmod(f.path("dir/file"), 0o640), os.Symlink("dir", f.path("link")), os.Symlink("nowhere", f.path("broken")))
	file, err := f.onPath(envd.FilesystemStat, "dir/file")
	if err != nil || file.Name != "file" || file.Path != f.path("dir/file") || file.Type != envd.TypeFile ||
		file.Size != 5 || file.Mode != 0o640 || file.Permissions != "-rw-r-----" || file.Owner == "" {
		t.Errorf("the file is %+v: %v", file, err)
	}
	if link, err := f.onPath(envd.FilesystemStat, "link"); err != nil || !link.IsSymlink || link.Type != envd.TypeDirectory || link.SymlinkTarget != f.path("dir") {
		t.Errorf("the link is %+v: %v", link, err)
	}
	if broken, err := f.onPath(envd.FilesystemStat, "broken"); err != nil || broken.Type != envd.TypeSymlink || broken.SymlinkTarget != "nowhere" {
		t.Errorf("the broken link is %+v: %v", broken, err)
	}
	for _, name := range []string{"missing", "dir/file/below"} {
		_, err := f.onPath(envd.FilesystemStat, name)
		f.expectError(err, connect.CodeNotFound, "does not exist")
	}
}

func TestMakeDirAndRemove(t *testing.T) {
	f := newFixture(t)
	if made, err := f.onPath(envd.FilesystemMakeDir, "a/b"); err != nil || made.Type != envd.TypeDirectory {
		t.Errorf("made %+v: %v", made, err)
	}
	_, err := f.onPath(envd.FilesystemMakeDir, "a/b")
	f.expectError(err, connect.CodeAlreadyExists, "already exists")
	f.write("a/file", "")
	_, err = f.onPath(envd.FilesystemMakeDir, "a/file")
	f.expectError(err, connect.CodeInvalidArgument, "file exists")
	for range 2 { // removing what is gone succeeds
		_, err = f.onPath(envd.FilesystemRemove, "a")
		f.must(err)
	}
	if _, err := os.Stat(f.path("a")); !os.IsNotExist(err) {
		t.Errorf("after its removal the folder gives %v", err)
	}
}

func TestMove(t *testing.T) {
	f := newFixture(t)
	move := func(from, to string) (envd.EntryResponse, error) {
		return call[envd.EntryResponse](f, envd.FilesystemMove, envd.MoveRequest{Source: f.path(from), Destination: f.path(to)})
	}
	f.write("a", "content")
	if moved, err := move("a", "new/b"); err != nil || moved.Entry.Path != f.path("new/b") {
		t.Errorf("moved to %+v: %v", moved, err)
	}
	f.expectFile("new/b", "content")
	_, err := move("a", "other/b")
	f.expectError(err, connect.CodeNotFound, "does not exist")
	if _, err := os.Stat(f.path("other")); !os.IsNotExist(err) {
		t.Errorf("a failed move has made its destination's folder: %v", err)
	}
}

func TestListDir(t *testing.T) {
	f := newFixture(t)
	f.write("a/b/c", "")
	f.write("z", "")
	f.must(os.Symlink("a", f.path("link")))
	for depth, want := range [][]string{{"a", "link", "z"}, {"a", "link", "z"}, {"a", "a/b", "link", "z"}, {"a", "a/b", "a/b/c", "link", "z"}} {
		list, err := call[envd.ListDirResponse](f, envd.FilesystemListDir, envd.PathRequest{Depth: uint32(depth)})
		var got []string
		for _, entry := range list.Entries {
			got = append(got, strings.TrimPrefix(entry.Path, f.dir+"/"))
		}
		if err != nil || !slices.Equal(got, want) {
			t.Errorf("at depth %d: %q, want %q: %v", depth, got, want, err)
		}
	}
	_, err := f.onPath(envd.FilesystemListDir, "z")
	f.expectError(err, connect.CodeInvalidArgument, "is not a directory")
	_, err = f.onPath(envd.FilesystemListDir, "missing")
	f.expectError(err, connect.CodeNotFound, "does not exist")
}
