package agent

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	copyfs "github.com/containerd/continuity/fs"
	"golang.org/x/sys/unix"
)

// moveFile renames a file or a folder. Between filesystems it copies, as mv does, and the destination appears only when it is whole.
func moveFile(source, destination string) error {
	err := os.Rename(source, destination)
	if !errors.Is(err, syscall.EXDEV) {
		return err
	}
	if isMountPoint(source) {
		return invalid("path '%s' is a mount point", source)
	}
	if rest, err := filepath.Rel(source, destination); err == nil && filepath.IsLocal(rest) {
		return invalid("path '%s' cannot be moved into itself", source)
	}
	scratch, err := os.MkdirTemp(filepath.Dir(destination), ".move-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	draft := filepath.Join(scratch, "draft")
	if err := copyEntry(draft, source); err != nil {
		return err
	}
	if err := os.Rename(draft, destination); err != nil {
		return &os.LinkError{Op: "rename", Old: source, New: destination, Err: errors.Unwrap(err)}
	}
	return os.RemoveAll(source)
}

func isMountPoint(path string) bool {
	var stat unix.Statx_t
	return unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW, 0, &stat) == nil && stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}

// copyEntry copies anything with its owner, mode, times and metadata.
func copyEntry(target, source string) error {
	info, err := os.Lstat(source)
	if err != nil {
		return err
	}
	stat := info.Sys().(*syscall.Stat_t)
	switch info.Mode().Type() {
	case fs.ModeDir:
		return copyfs.CopyDir(target, source, copyfs.WithAllowXAttrErrors())
	case fs.ModeSymlink:
		link, err := os.Readlink(source)
		if err != nil {
			return err
		}
		return errors.Join(os.Symlink(link, target), os.Lchown(target, int(stat.Uid), int(stat.Gid)))
	case 0:
		if err = copyfs.CopyFile(target, source); err == nil {
			err = replaceMetadata(target, readMetadata(source))
		}
	default:
		err = unix.Mknod(target, stat.Mode, int(stat.Rdev))
	}
	if err != nil {
		return err
	}
	return errors.Join(os.Chown(target, int(stat.Uid), int(stat.Gid)), os.Chmod(target, info.Mode()), os.Chtimes(target, info.ModTime(), info.ModTime()))
}
