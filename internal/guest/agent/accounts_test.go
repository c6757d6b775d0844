package agent

import (
	"errors"
	"os"
	"syscall"
	"testing"

	"agentenv/internal/guest"
)

// noAccount is an ID that no host is expected to have an account for.
const noAccount = 1987654

func TestFindingAnAccount(t *testing.T) {
	type found struct {
		name     string
		uid, gid int
	}
	a := &agent{root: &guest.Root{User: "1987654:7"}}
	for spec, want := range map[string]found{
		"root":         {"root", 0, 0},
		"0":            {"root", 0, 0},
		"root:42":      {"root", 0, 42},
		"1987654":      {"1987654", noAccount, noAccount},
		"1987654:root": {"1987654", noAccount, 0},
		"":             {"1987654", noAccount, 7},
	} {
		acct, err := a.account(spec)
		if got := (found{acct.name, acct.uid, acct.gid}); err != nil || got != want {
			t.Errorf("%q is %v, want %v: %v", spec, got, want, err)
		}
	}
	for _, spec := range []string{"no-such-user", "root:no-such-group", "-1", "4294967296"} {
		if _, err := a.account(spec); !errors.Is(err, errUnknownUser) {
			t.Errorf("%q gave %v", spec, err)
		}
	}
}

func TestTheWorkingDirectoryIsTheImagesOrElseTheHome(t *testing.T) {
	for workingDir, want := range map[string]string{"/app": "/app", "": "/"} {
		a := &agent{root: &guest.Root{WorkingDir: workingDir}}
		if acct, err := a.account("1987654"); err != nil || acct.workDir != want {
			t.Errorf("with %q it is %q: %v", workingDir, acct.workDir, err)
		}
	}
}

func TestResolvingAPath(t *testing.T) {
	acct := account{home: "/home/me", workDir: "/app"}
	for path, want := range map[string]string{
		"": "/app", "/a/../b/": "/b", "a": "/home/me/a", "../a": "/home/a", "~": "/home/me", "~/a": "/home/me/a", "~a": "/home/me/~a",
	} {
		if got := acct.resolve(path); got != want {
			t.Errorf("%q is %q, want %q", path, got, want)
		}
	}
}

func TestOnlyNewFoldersAreGivenToTheAccount(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("giving a folder to another user needs root")
	}
	dir := t.TempDir()
	if err := (account{uid: noAccount, gid: 7}).mkdirAll(dir + "/a/b"); err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]uint32{dir: 0, dir + "/a": noAccount, dir + "/a/b": noAccount} {
		var stat syscall.Stat_t
		if err := syscall.Stat(path, &stat); err != nil || stat.Uid != want {
			t.Errorf("%s belongs to %d, want %d: %v", path, stat.Uid, want, err)
		}
	}
}

func TestAnAddedLineNeverJoinsTheLast(t *testing.T) {
	f := newFixture(t)
	f.write("whole", "a\n")
	f.write("unfinished", "a")
	for name, want := range map[string]string{"whole": "a\nb\n", "unfinished": "a\nb\n", "missing": "b\n"} {
		f.must(appendLine(f.path(name), "b"))
		f.expectFile(name, want)
	}
}
