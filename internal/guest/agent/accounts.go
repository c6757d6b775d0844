package agent

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"

	"agentenv/internal/guest"
)

// defaultUser is the account that E2B's SDKs expect in every sandbox.
const defaultUser = "user"

var errUnknownUser = errors.New("invalid username")

// account is whom a request acts for.
type account struct {
	name, home string
	uid, gid   int
	// workDir is where an empty path leads.
	workDir string
	entry   *user.User // where its other groups are found, if it has any
}

// account finds a user by name or number, optionally with ":group". The empty name is the sandbox's default.
func (a *agent) account(name string) (account, error) {
	root, _ := a.defaults()
	spec := cmp.Or(name, root.User, defaultUser)
	name, group, _ := strings.Cut(spec, ":")
	acct := account{name: name, home: "/"}
	entry, err := user.Lookup(name)
	if err != nil {
		uid, notNumber := strconv.ParseUint(name, 10, 31)
		if notNumber != nil {
			return acct, fmt.Errorf("%w: '%s'", errUnknownUser, spec)
		}
		acct.uid = int(uid)
		if !root.DockerDefaults { // Docker gives such a user root's group
			acct.gid = int(uid)
		}
		entry, _ = user.LookupId(name)
	}
	if entry != nil {
		acct.name = entry.Username
		acct.home = cmp.Or(entry.HomeDir, "/")
		acct.entry = entry
		acct.uid, _ = strconv.Atoi(entry.Uid) // os/user skips lines whose IDs are not numbers
		acct.gid, _ = strconv.Atoi(entry.Gid)
	}
	if group != "" {
		acct.entry = nil // as in Docker, a group that is named is the only one
		if found, err := user.LookupGroup(group); err == nil {
			group = found.Gid
		}
		if acct.gid, err = strconv.Atoi(group); err != nil {
			return acct, fmt.Errorf("%w: '%s'", errUnknownUser, spec)
		}
	}
	acct.workDir = cmp.Or(root.WorkingDir, acct.home)
	return acct, nil
}

func (a account) groups() []uint32 {
	groups := []uint32{uint32(a.gid)}
	if a.entry != nil {
		names, _ := a.entry.GroupIds() // an image need not have /etc/group
		for _, name := range names {
			if gid, err := strconv.Atoi(name); err == nil && gid != a.gid {
				groups = append(groups, uint32(gid))
			}
		}
	}
	return groups
}

// resolve makes a path absolute as envd does: relative to the user's home, not the working directory.
func (a account) resolve(path string) string {
	switch {
	case path == "":
		return a.workDir
	case filepath.IsAbs(path):
		return filepath.Clean(path)
	case path == "~" || strings.HasPrefix(path, "~/"):
		path = path[1:]
	}
	return filepath.Join(a.home, path)
}

// mkdirAll makes the missing directories of path, owned by the account.
func (a account) mkdirAll(path string) error {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return nil
	}
	if parent := filepath.Dir(path); parent != path {
		if err := a.mkdirAll(parent); err != nil {
			return err
		}
	}
	if err := os.Mkdir(path, 0o755); err != nil {
		if info, statErr := os.Stat(path); statErr == nil && info.IsDir() {
			return nil // another request made it
		}
		return err
	}
	return os.Chown(path, a.uid, a.gid)
}

// addDefaultAccounts gives an image the accounts root and user, if it lacks them, and user passwordless sudo.
func addDefaultAccounts(root guest.Root) error {
	if _, err := user.LookupId("0"); err != nil {
		if err := addAccount("root", 0, "/root"); err != nil {
			return err
		}
	}
	if root.DockerDefaults {
		return nil
	}
	if err := ensureAccount(defaultUser); err != nil {
		return err
	}
	if err := os.MkdirAll("/etc/sudoers.d", 0o755); err != nil {
		return err
	}
	return os.WriteFile("/etc/sudoers.d/agentenv", []byte(defaultUser+" ALL=(ALL:ALL) NOPASSWD: ALL\n"), 0o440)
}

func ensureAccount(name string) error {
	if _, err := user.Lookup(name); err == nil {
		return nil
	}
	id := 1000
	for idTaken(strconv.Itoa(id)) {
		id++
	}
	return addAccount(name, id, "/home/"+name)
}

func idTaken(id string) bool {
	_, noUser := user.LookupId(id)
	_, noGroup := user.LookupGroupId(id)
	return noUser == nil || noGroup == nil
}

func addAccount(name string, id int, home string) error {
	shell := "/bin/bash"
	if _, err := os.Stat(shell); err != nil {
		shell = "/bin/sh"
	}
	errs := []error{appendLine("/etc/passwd", fmt.Sprintf("%s:x:%d:%d::%s:%s", name, id, id, home, shell))}
	if _, err := user.LookupGroup(name); err != nil {
		errs = append(errs, appendLine("/etc/group", fmt.Sprintf("%s:x:%d:", name, id)))
	}
	if _, err := os.Stat("/etc/shadow"); err == nil {
		errs = append(errs, appendLine("/etc/shadow", name+":*::0:99999:7:::"))
	}
	if _, err := os.Lstat(home); err != nil {
		errs = append(errs, makeHome(home, id))
	}
	return errors.Join(errs...)
}

func appendLine(path, line string) error {
	old, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if len(old) > 0 && old[len(old)-1] != '\n' {
		line = "\n" + line
	}
	return os.WriteFile(path, append(old, line+"\n"...), 0o644)
}

func makeHome(home string, id int) error {
	if err := os.MkdirAll(home, 0o755); err != nil {
		return err
	}
	if _, err := os.Stat("/etc/skel"); err == nil {
		if err := os.CopyFS(home, os.DirFS("/etc/skel")); err != nil {
			return err
		}
	}
	return filepath.WalkDir(home, func(path string, _ fs.DirEntry, err error) error {
		return errors.Join(err, os.Lchown(path, id, id))
	})
}
