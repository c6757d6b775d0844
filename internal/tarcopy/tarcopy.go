// Package tarcopy copies a file or a folder as a tar stream whose first entry is ".".
// It keeps permissions, times and symbolic links, and leaves out devices, sockets, FIFOs and what /proc and /sys have.
package tarcopy

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/ids"
)

// isKernels reports whether a folder is a view of the kernel, whose files have made-up sizes and can block a reader.
func isKernels(folder string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(folder, &stat) == nil && (stat.Type == unix.PROC_SUPER_MAGIC || stat.Type == unix.SYSFS_MAGIC)
}

// walk follows a symbolic link at the top, and no other.
func walk(top string, fn func(path, name string, info fs.FileInfo) error) error {
	top, err := filepath.EvalSymlinks(top)
	if err != nil {
		return err
	}
	return filepath.Walk(top, func(path string, info fs.FileInfo, err error) error {
		if errors.Is(err, fs.ErrNotExist) && path != top { // deleted since its folder was listed
			return nil
		} else if err != nil {
			return err
		}
		if info.Mode().Type()&^(fs.ModeDir|fs.ModeSymlink) == 0 {
			name, _ := filepath.Rel(top, path)
			if err := fn(path, name, info); err != nil || path == top || !info.IsDir() || !isKernels(path) {
				return err
			}
			return fs.SkipDir
		}
		if path == top {
			return fmt.Errorf("%w: %s is neither a file nor a folder", fs.ErrInvalid, top)
		}
		return nil
	})
}

// Size is the content of the files that Pack would write.
func Size(top string) (size int64, err error) {
	err = walk(top, func(_, _ string, info fs.FileInfo) error {
		if info.Mode().IsRegular() {
			size += info.Size()
		}
		return nil
	})
	return size, err
}

// Pack writes the file or folder top to w.
func Pack(w io.Writer, top string) error {
	archive := tar.NewWriter(w)
	err := walk(top, func(path, name string, info fs.FileInfo) error {
		link, _ := os.Readlink(path) // empty for anything else
		header, err := tar.FileInfoHeader(info, link)
		if err != nil {
			return err
		}
		header.Name = name
		header.Format = tar.FormatPAX
		if err := archive.WriteHeader(header); err != nil || header.Typeflag != tar.TypeReg {
			return err
		}
		f, err := os.Open(path)
		if err != nil {
			return err
		}
		defer f.Close()
		if _, err := io.CopyN(archive, f, header.Size); err != nil {
			return fmt.Errorf("copy %s: %w", path, err)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return archive.Close()
}

// Target is where a stream goes.
type Target struct {
	// Path becomes the copy, unless it is a folder already. Then the copy is made in it, as Name.
	Path, Name string
	// UID and GID own what is made. With -1 the caller does.
	UID, GID int
}

// Unpack writes a stream, which may be hostile: nothing outside the copy is touched. Each file appears whole or not at all.
func (t Target) Unpack(r io.Reader) error {
	if info, err := os.Stat(t.Path); err == nil && info.IsDir() {
		t.Path = filepath.Join(t.Path, t.Name)
	}
	if resolved, err := filepath.EvalSymlinks(t.Path); err == nil {
		t.Path = resolved
	}
	archive := tar.NewReader(r)
	top, err := archive.Next()
	if err != nil {
		return fmt.Errorf("read the stream: %w", err)
	}
	if top.Typeflag == tar.TypeDir {
		return t.unpackFolder(top, archive)
	}
	if top.Typeflag != tar.TypeReg {
		return fmt.Errorf("%w: the stream starts with neither a file nor a folder", fs.ErrInvalid)
	}
	if info, err := os.Stat(t.Path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%w: %s exists and is not a file", fs.ErrInvalid, t.Path)
	}
	parent, err := os.OpenRoot(filepath.Dir(t.Path))
	if err != nil {
		return err
	}
	defer parent.Close()
	return t.replace(parent, filepath.Base(t.Path), top, archive)
}

func (t Target) unpackFolder(header *tar.Header, archive *tar.Reader) error {
	var made []*tar.Header
	if err := os.Mkdir(t.Path, 0o700); err == nil {
		header.Name = "."
		made = append(made, header)
	} else if !errors.Is(err, fs.ErrExist) {
		return err
	}
	root, err := os.OpenRoot(t.Path)
	if err != nil {
		return err
	}
	defer root.Close()
	for err == nil {
		if header, err = archive.Next(); err != nil {
			break
		}
		if header.Typeflag != tar.TypeDir {
			err = t.replace(root, header.Name, header, archive)
		} else if info, statErr := root.Stat(header.Name); statErr != nil || !info.IsDir() {
			err = root.Mkdir(header.Name, 0o700)
			made = append(made, header)
		}
	}
	if err != io.EOF { //nolint:errorlint // a wrapped EOF is a stream cut short
		return err
	}
	// Set the folders' modes and times last, because a folder may be read-only, and filling it changes its time.
	for _, dir := range slices.Backward(made) {
		if err := t.finish(root, dir.Name, dir); err != nil {
			return err
		}
	}
	return nil
}

func (t Target) finish(root *os.Root, name string, h *tar.Header) error {
	if err := root.Lchown(name, t.UID, t.GID); err != nil || h.Typeflag == tar.TypeSymlink {
		return err
	}
	return errors.Join(root.Chtimes(name, time.Time{}, h.ModTime), root.Chmod(name, h.FileInfo().Mode().Perm()))
}

func (t Target) replace(root *os.Root, name string, h *tar.Header, content io.Reader) (err error) {
	temporary := filepath.Join(filepath.Dir(name), ".agentenv-"+ids.New())
	switch h.Typeflag {
	case tar.TypeSymlink:
		err = root.Symlink(h.Linkname, temporary)
	case tar.TypeReg:
		var f *os.File
		if f, err = root.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err == nil {
			_, err = io.Copy(f, content)
			err = errors.Join(err, f.Close())
		}
	default:
		err = fmt.Errorf("%w: its type is %q", fs.ErrInvalid, h.Typeflag)
	}
	if err == nil {
		err = t.finish(root, temporary, h)
	}
	if err == nil {
		err = root.Rename(temporary, name)
	}
	if err != nil {
		_ = root.Remove(temporary) // it may never have been made
		return fmt.Errorf("write %.200q: %w", name, err)
	}
	return nil
}
