package overlay

import (
	"archive/tar"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// In an OCI layer, a name with the prefix deletes the file of the layers below, and the marker deletes all that its folder has there.
const whiteoutPrefix, opaqueMarker = ".wh.", ".wh..wh..opq"

// Layer is what turns the image into the merged tree, as a layer of an OCI image.
type Layer struct {
	tree    Tree
	entries []layerEntry
}

type layerEntry struct {
	name string
	// marker says that it is a whiteout, and no file of the tree.
	marker bool
}

// PlanLayer lists a tree that must not change until the layer has been written. Sockets are left out, since a tar cannot have them.
func (t Tree) PlanLayer() (*Layer, error) {
	l, copied := &Layer{tree: t}, map[string]bool{}
	return l, t.Changes("/", func(f File) error {
		at := string(f.Path)
		if at == "/" {
			return nil
		}
		if copied[path.Dir(at)] {
			copied[at] = f.Type() == unix.S_IFDIR
			return nil
		}
		if f.IsWhiteout() || f.Type() == unix.S_IFSOCK {
			l.entries = append(l.entries, layerEntry{path.Join(".", path.Dir(at), whiteoutPrefix+path.Base(at)), true})
			return nil
		}
		// A layer cannot say that a folder was renamed, so it gets all that is in one.
		copied[at] = len(f.Lower) > 0
		return t.Describe([]Wanted{{Path: f.Path, Deep: copied[at]}}, func(below File) error {
			name := relative(below.Path)
			if strings.HasPrefix(path.Base(name), whiteoutPrefix) {
				return fmt.Errorf("an image cannot have %q, since a name that starts with %s means a deletion there", below.Path, whiteoutPrefix)
			}
			if below.Type() != unix.S_IFSOCK {
				l.entries = append(l.entries, layerEntry{name: name})
			}
			if string(below.Path) == at && copied[at] {
				l.entries = append(l.entries, layerEntry{path.Join(name, opaqueMarker), true})
			}
			return nil
		})
	})
}

// Write writes the layer as a tar.
func (l *Layer) Write(w io.Writer) error {
	out, linked := tar.NewWriter(w), map[[2]uint64]string{}
	for _, entry := range l.entries {
		var err error
		if entry.marker {
			err = out.WriteHeader(&tar.Header{Name: entry.name, Typeflag: tar.TypeReg})
		} else {
			err = l.writeFile(out, entry.name, linked)
		}
		if err != nil {
			return fmt.Errorf("%q: %w", entry.name, err)
		}
	}
	return out.Close()
}

// unnamed keeps a header from having the names of its owners, which the agent's accounts would supply and not the image's.
type unnamed struct{ fs.FileInfo }

func (unnamed) Uname() (string, error) { return "", nil }
func (unnamed) Gname() (string, error) { return "", nil }

// writeFile takes the first name that each file with several has been written under.
func (l *Layer) writeFile(out *tar.Writer, name string, linked map[[2]uint64]string) error {
	info, err := l.tree.Merged.Lstat(name)
	if err != nil {
		return err
	}
	target, _ := l.tree.Merged.Readlink(name) // empty for anything else
	header, err := tar.FileInfoHeader(unnamed{info}, target)
	if err != nil {
		return err
	}
	// Any other format would round the time of modification.
	header.Format, header.AccessTime, header.ChangeTime = tar.FormatPAX, time.Time{}, time.Time{}
	if header.Name = name; info.IsDir() {
		header.Name += "/"
	} else if !info.Mode().IsRegular() {
		return out.WriteHeader(header)
	}
	if stat := info.Sys().(*syscall.Stat_t); !info.IsDir() && stat.Nlink > 1 {
		inode := [2]uint64{stat.Dev, stat.Ino}
		if first := linked[inode]; first != "" {
			header.Typeflag, header.Linkname, header.Size = tar.TypeLink, first, 0
			return out.WriteHeader(header)
		}
		linked[inode] = name
	}
	f, err := l.tree.Merged.Open(name)
	if err != nil {
		return err
	}
	defer f.Close()
	if header.PAXRecords, err = attributes(f); err != nil {
		return err
	}
	if err := out.WriteHeader(header); err != nil {
		return err
	}
	_, err = io.CopyN(out, f, header.Size)
	return err
}

// attributes returns a file's extended attributes, such as its capabilities, as a tar has them.
func attributes(f *os.File) (map[string]string, error) {
	const most = 64 << 10 // Linux allows no longer list, and no longer value
	fd := int(f.Fd())
	if n, err := unix.Flistxattr(fd, nil); err != nil || n == 0 {
		return nil, err
	}
	buf, records := make([]byte, most), map[string]string{}
	n, err := unix.Flistxattr(fd, buf)
	if err != nil {
		return nil, err
	}
	for name := range strings.FieldsFuncSeq(string(buf[:n]), func(r rune) bool { return r == 0 }) {
		if n, err = unix.Fgetxattr(fd, name, buf); err != nil {
			return nil, err
		}
		records["SCHILY.xattr."+name] = string(buf[:n])
	}
	return records, nil
}
