// Package overlay reads a guest's root as overlayfs keeps it. The upper folder has all that differs from the image,
// so a walk of that costs what has changed. The agent runs this, since the host never parses a guest's filesystem.
package overlay

import (
	"crypto/sha256"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Opaque is the File.Lower of a folder that hides the image's.
const Opaque = "-"

// File is a file of any type. Paths are absolute, and are bytes because they need not be UTF-8.
type File struct {
	Path   []byte `json:"p"`
	Mode   uint32 `json:"m"`
	UID    uint32 `json:"u,omitempty"`
	GID    uint32 `json:"g,omitempty"`
	Size   int64  `json:"s,omitempty"`
	Device uint64 `json:"d,omitempty"`
	Target []byte `json:"t,omitempty"`
	// These are set in the upper folder. The same inode with the same time of change is the same content.
	Inode   uint64 `json:"i,omitempty"`
	Changed int64  `json:"c,omitempty"`
	// Lower is empty for a folder that adds to the image's of the same path. It is Opaque, or the old path of one that has been renamed.
	Lower []byte `json:"l,omitempty"`
}

// Type is the part of Mode that is not permissions, such as unix.S_IFDIR.
func (f File) Type() uint32 { return f.Mode & unix.S_IFMT }

// IsWhiteout reports whether an entry of the upper folder stands for a deletion.
func (f File) IsWhiteout() bool { return f.Type() == unix.S_IFCHR && f.Device == 0 }

// Wanted names a file, and with Deep all that is below it.
type Wanted struct {
	Path []byte `json:"p"`
	Deep bool   `json:"deep,omitempty"`
}

// Tree is an overlay.
type Tree struct {
	// Merged must be without the mounts on top of it.
	Upper, Merged *os.Root
	// Index is the path of overlayfs's index, which has each changed file of the image that has several names.
	Index string
}

// Within reports whether a path is a folder, or is below it.
func Within(name, folder string) bool {
	return folder == "/" || strings.HasPrefix(name+"/", folder+"/")
}

// gone is true of the errors that a running guest can cause by changing its files meanwhile.
func gone(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) }

func relative(name []byte) string { return path.Join(".", string(name)) }

// walk visits the file that dir has under name, whose path is at. It goes on below a folder if visit returns true.
func walk(dir *os.Root, name, at string, upper bool, visit func(File) (bool, error)) error {
	f, err := describe(dir, name, at, upper)
	if gone(err) {
		return nil
	} else if err != nil {
		return err
	}
	if enter, err := visit(f); err != nil || !enter || f.Type() != unix.S_IFDIR {
		return err
	}
	below, names, err := list(dir, name)
	if gone(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer below.Close()
	for _, child := range names {
		if err := walk(below, child, path.Join(at, child), upper, visit); err != nil {
			return err
		}
	}
	return nil
}

func list(dir *os.Root, name string) (*os.Root, []string, error) {
	folder, err := dir.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil, nil, err
	}
	defer folder.Close()
	names, err := folder.Readdirnames(0)
	if err != nil {
		return nil, nil, err
	}
	slices.Sort(names)
	below, err := dir.OpenRoot(name)
	return below, names, err
}

func describe(dir *os.Root, name, at string, upper bool) (File, error) {
	info, err := dir.Lstat(name)
	if err != nil {
		return File{}, err
	}
	stat := info.Sys().(*syscall.Stat_t)
	f := File{Path: []byte(at), Mode: stat.Mode, UID: stat.Uid, GID: stat.Gid, Device: stat.Rdev}
	if upper {
		f.Inode, f.Changed = stat.Ino, stat.Ctim.Nano()
	}
	switch {
	case f.Type() == unix.S_IFREG:
		f.Size = stat.Size
	case f.Type() == unix.S_IFLNK:
		var target string
		target, err = dir.Readlink(name)
		f.Target = []byte(target)
	case f.Type() == unix.S_IFDIR && upper:
		f.Lower, err = lowerOf(dir, name)
	}
	return f, err
}

func lowerOf(dir *os.Root, name string) ([]byte, error) {
	folder, err := dir.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	var value [unix.PathMax]byte
	// Either attribute is usually missing.
	if n, _ := unix.Fgetxattr(int(folder.Fd()), "trusted.overlay.opaque", value[:]); n > 0 && value[0] == 'y' {
		return []byte(Opaque), nil
	}
	n, _ := unix.Fgetxattr(int(folder.Fd()), "trusted.overlay.redirect", value[:])
	return append([]byte(nil), value[:max(n, 0)]...), nil
}

// Changes visits the entries of the upper folder that are at, below or on the way to a path. A folder comes before what it has.
func (t Tree) Changes(under string, visit func(File) error) error {
	indexed, err := t.indexed()
	if err != nil {
		return err
	}
	inUpper := map[string]bool{}
	err = walk(t.Upper, ".", "/", true, func(f File) (bool, error) {
		if !concerns(f, under) {
			return false, nil
		}
		if len(indexed) > 0 {
			inUpper[string(f.Path)] = true
		}
		return true, visit(f)
	})
	if err != nil || len(indexed) == 0 {
		return err
	}
	return t.otherNames(under, indexed, inUpper, visit)
}

func concerns(f File, under string) bool {
	return Within(string(f.Path), under) || Within(under, string(f.Path))
}

// version tells a file in the index from the image's, whose inode numbers it does not show.
type version struct{ size, changed int64 }

func (t Tree) indexed() (map[version]bool, error) {
	entries, err := os.ReadDir(t.Index)
	if err != nil && !gone(err) {
		return nil, err
	}
	found := map[version]bool{}
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && info.Mode().IsRegular() {
			found[version{info.Size(), info.Sys().(*syscall.Stat_t).Ctim.Nano()}] = true
		}
	}
	return found, nil
}

// otherNames visits the hard links of the image that were changed through another of their names, with the folders on the way.
// The upper folder has no trace of them, so this alone has to walk the whole image.
func (t Tree) otherNames(under string, indexed map[version]bool, seen map[string]bool, visit func(File) error) error {
	folders := map[string]File{}
	var report func(File) error
	report = func(f File) error {
		if seen[string(f.Path)] {
			return nil
		}
		seen[string(f.Path)] = true
		if err := report(folders[path.Dir(string(f.Path))]); err != nil {
			return err
		}
		return visit(f)
	}
	return walk(t.Merged, ".", "/", true, func(f File) (bool, error) {
		switch {
		case !concerns(f, under):
			return false, nil
		case f.Type() == unix.S_IFDIR:
			folders[string(f.Path)] = f
		case f.Type() == unix.S_IFREG && indexed[version{f.Size, f.Changed}]:
			return false, report(f)
		}
		return true, nil
	})
}

// Describe visits those of the files that exist, as programs see them. It follows no link.
func (t Tree) Describe(wanted []Wanted, visit func(File) error) error {
	for _, w := range wanted {
		if !t.leadsThroughFolders(relative(w.Path)) {
			continue
		}
		if err := walk(t.Merged, relative(w.Path), string(w.Path), false, func(f File) (bool, error) { return w.Deep, visit(f) }); err != nil {
			return err
		}
	}
	return nil
}

func (t Tree) leadsThroughFolders(name string) bool {
	for parent := path.Dir(name); parent != "."; parent = path.Dir(parent) {
		if info, err := t.Merged.Lstat(parent); err != nil || !info.IsDir() {
			return false
		}
	}
	return true
}

// Open opens a regular file.
func (t Tree) Open(name []byte) (*os.File, error) {
	f, err := t.Merged.OpenFile(relative(name), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errors.Join(fs.ErrNotExist, f.Close())
	}
	return f, nil
}

// Hash returns the SHA-256 of a regular file, or nothing if that has gone.
func (t Tree) Hash(name []byte) ([]byte, error) {
	f, err := t.Open(name)
	if gone(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer f.Close()
	sum := sha256.New()
	_, err = io.Copy(sum, f)
	return sum.Sum(nil), err
}

// Read returns up to limit bytes of a regular file, or nothing if that has gone.
func (t Tree) Read(name []byte, limit int64) ([]byte, error) {
	f, err := t.Open(name)
	if gone(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, limit))
}
