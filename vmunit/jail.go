package vmunit

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// vmmOpenFiles is modest because Firecracker grows its descriptor table to the limit when it starts.
const vmmOpenFiles = 2048

// Jail is the first thing that a plain slot's process runs, in fresh namespaces. It reads a unitSpec from
// standard input, makes an empty root with only the slot's files, drops all privilege and executes the VMM.
func Jail() error {
	runtime.LockOSThread() // no_new_privs belongs to the thread
	var spec unitSpec
	if err := json.NewDecoder(os.Stdin).Decode(&spec); err != nil {
		return fmt.Errorf("read the slot's description: %w", err)
	}
	if os.Getpid() != 1 {
		return errors.New("this command is for the server's own use")
	}
	null, err := os.Open(os.DevNull)
	if err != nil {
		return err
	}
	syscall.Umask(0o022)
	id := firstUID + spec.Link
	if err := enterRoot(spec, id); err != nil {
		return err
	}
	if err := errors.Join(
		unix.Dup2(int(null.Fd()), 0),
		unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: vmmOpenFiles, Max: vmmOpenFiles}),
		unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}),
		unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0),
		syscall.Setgroups(nil), syscall.Setgid(id), syscall.Setuid(id),
	); err != nil {
		return fmt.Errorf("drop privileges: %w", err)
	}
	argv := spec.argv()
	return fmt.Errorf("run %s: %w", spec.Program.Path, syscall.Exec(argv[0], argv, nil))
}

func enterRoot(spec unitSpec, owner int) error {
	root := spec.root()
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make mounts private: %w", err)
	}
	if err := unix.Mount("tmpfs", root, "tmpfs", unix.MS_NOSUID, "mode=755,size=64k"); err != nil {
		return fmt.Errorf("mount the root: %w", err)
	}
	for _, b := range spec.Binds {
		if err := b.mountBelow(root); err != nil {
			return fmt.Errorf("bind %s: %w", b.From, err)
		}
	}
	for _, device := range spec.Program.Devices {
		var stat unix.Stat_t
		node := root + device
		if err := unix.Stat(device, &stat); err != nil {
			return fmt.Errorf("find %s: %w", device, err)
		}
		if err := errors.Join(
			os.MkdirAll(filepath.Dir(node), 0o755), unix.Mknod(node, unix.S_IFCHR|0o600, int(stat.Rdev)), os.Chown(node, owner, owner),
		); err != nil {
			return fmt.Errorf("make %s: %w", device, err)
		}
	}
	// Pivoting onto itself stacks the old root on the new, from where it is detached.
	if err := errors.Join(os.Chdir(root), unix.PivotRoot(".", ".")); err != nil {
		return fmt.Errorf("change the root: %w", err)
	}
	return errors.Join(unix.Unmount(".", unix.MNT_DETACH), os.Chdir("/"))
}

func (b bind) mountBelow(root string) error {
	info, err := os.Stat(b.From)
	if err != nil {
		return err
	}
	target := root + b.To
	if info.IsDir() {
		err = os.MkdirAll(target, 0o755)
	} else {
		err = errors.Join(os.MkdirAll(filepath.Dir(target), 0o755), os.WriteFile(target, nil, 0o644))
	}
	if err != nil {
		return err
	}
	if err := unix.Mount(b.From, target, "", unix.MS_BIND, ""); err != nil || !b.ReadOnly {
		return err
	}
	return unix.Mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV, "")
}
