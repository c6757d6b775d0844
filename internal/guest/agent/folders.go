package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	copyfs "github.com/containerd/continuity/fs"
	"golang.org/x/sys/unix"
)

// containerFolders are where container engines keep their layers. An overlay cannot be the upper layer of
// another, so each of these is a plain folder of the writable drive. They are named by their place in /var/lib.
var containerFolders = []string{"docker", "containerd", "containers", "buildkit"}

// The most that is copied out of the root filesystem into one of those, and into /run.
const (
	maxContainerCopy = 1 << 30
	maxRunCopy       = 16 << 20
)

var errTooLarge = errors.New("it has too much to copy")

// checkSize fails with errTooLarge if a copy of dir would take more than limit bytes.
func checkSize(dir string, limit int64) error {
	left := limit
	return filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil || path == dir {
			return err
		}
		if left -= max(info.Size(), 4096); left < 0 {
			return fmt.Errorf("%w (over %d MiB)", errTooLarge, limit>>20)
		}
		return nil
	})
}

// realFolder makes a folder if it is missing, and returns its path without links.
func realFolder(path string) (string, error) {
	if err := os.MkdirAll(path, 0o755); err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(path)
}

// bindContainerFolder mounts a folder of the drive at /var/lib/name. The first time, it gets what the image has there.
func (d drive) bindContainerFolder(name string) error {
	target, err := realFolder("/var/lib/" + name)
	if err != nil {
		return err
	}
	source := d.path("plain/" + name)
	if _, err := os.Stat(source); err != nil {
		var disk unix.Statfs_t
		if err := unix.Statfs("/", &disk); err != nil {
			return err
		}
		limit := min(maxContainerCopy, int64(disk.Bavail)*disk.Bsize/2)
		if d.used { // an older agent kept the user's data in the overlay, and a start must not wait for a copy of that
			limit = 0
		}
		if err := checkSize(target, limit); err != nil {
			return err
		}
		draft := source + ".new"
		if err := errors.Join(os.RemoveAll(draft), os.MkdirAll(draft, 0o755), copyfs.CopyDir(draft, target)); err != nil {
			return errors.Join(err, os.RemoveAll(draft))
		}
		if err := os.Rename(draft, source); err != nil {
			return err
		}
	}
	return mountPoint{source: source, target: target, flags: unix.MS_BIND}.mount()
}

// mountRun puts /run in memory, so that PID files and sockets do not outlive the processes that made them.
// It starts with what the disk has there, because images prepare folders such as /run/postgresql.
func mountRun() error {
	var done []string
	for _, path := range []string{"/run", "/var/run"} { // the second is nearly always a link to the first
		dir, err := realFolder(path)
		if err != nil {
			return err
		}
		if slices.Contains(done, dir) {
			continue
		}
		if err := coverWithTmpfs(dir); err != nil {
			return err
		}
		done = append(done, dir)
	}
	return makeSticky("/run/lock")
}

func coverWithTmpfs(dir string) error {
	if err := checkSize(dir, maxRunCopy); err != nil {
		return err
	}
	covered, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer covered.Close()
	if err := (mountPoint{"tmpfs", dir, "tmpfs", unix.MS_NOSUID | unix.MS_NODEV, "mode=755"}).mount(); err != nil {
		return err
	}
	return copyfs.CopyDir(dir, fmt.Sprintf("/proc/self/fd/%d/.", covered.Fd()), copyfs.WithAllowXAttrErrors())
}

// makeSticky makes a folder that all may write to, unless it exists.
func makeSticky(dir string) error {
	if os.Mkdir(dir, 0o777) == nil {
		return os.Chmod(dir, 0o777|fs.ModeSticky)
	}
	return nil
}

// clearStaleLocks removes the locks and sockets that display servers and databases keep in /tmp. The user's files there stay.
func clearStaleLocks() {
	for _, pattern := range []string{"/tmp/.X[0-9]*-lock", "/tmp/.X11-unix/*", "/tmp/.ICE-unix/*", "/tmp/.s.PGSQL.*", "/tmp/mysql*.sock*"} {
		stale, _ := filepath.Glob(pattern)
		for _, path := range stale {
			_ = os.Remove(path) // what is left only looks as it did
		}
	}
}
