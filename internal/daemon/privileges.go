package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"

	"agentenv/internal/settings"
)

// lock keeps a second process with the same role off the data folder, for as long as this one lives.
func lock(s *settings.Settings, role string) error {
	fd, err := syscall.Open(s.Data(role+".lock"), syscall.O_CREAT|syscall.O_RDWR|syscall.O_CLOEXEC, 0o600)
	if err == nil {
		err = syscall.Flock(fd, syscall.LOCK_EX|syscall.LOCK_NB)
	}
	if errors.Is(err, syscall.EWOULDBLOCK) {
		return fmt.Errorf("another %s service is using %s", role, s.DataDir)
	}
	return err
}

// account is whom a helper runs as.
type account struct{ uid, gid int }

// accountOf returns the package's user for a role, or else nobody.
func accountOf(role string) account {
	for _, name := range []string{"agentenv-" + role, "nobody"} {
		if found, err := user.Lookup(name); err == nil {
			uid, _ := strconv.Atoi(found.Uid) // os/user skips lines whose IDs are not numbers
			gid, _ := strconv.Atoi(found.Gid)
			return account{uid, gid}
		}
	}
	return account{65534, 65534}
}

// enterFolder makes a part of the data folder the working directory. Only root can enter the folder above,
// so after become this process can reach nothing else in it, and no other of its user can reach this part.
func enterFolder(s *settings.Settings, role, name string) (account, error) {
	if err := makeFolders(s); err != nil {
		return account{}, err
	}
	if err := lock(s, role); err != nil {
		return account{}, err
	}
	return accountOf(role), errors.Join(os.MkdirAll(s.Data(name), 0o700), os.Chdir(s.Data(name)))
}

// become hands the working directory to the account, and gives up root for good.
func (a account) become() error {
	// A data folder restored from a backup may have other owners.
	err := filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
		return errors.Join(err, os.Lchown(path, a.uid, a.gid))
	})
	if err != nil {
		return fmt.Errorf("hand over the folder: %w", err)
	}
	return a.dropRoot()
}

func (a account) dropRoot() error {
	if err := errors.Join(syscall.Setgroups(nil), syscall.Setgid(a.gid), syscall.Setuid(a.uid)); err != nil {
		return fmt.Errorf("drop privileges: %w", err)
	}
	return nil
}
