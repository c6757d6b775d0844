// Package copystep places the archive of a build's COPY step. It runs in the guest, so a hostile archive harms only its own build.
package copystep

import (
	"archive/tar"
	"bufio"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"
	"time"

	"agentenv/internal/guest"
)

// maxEntries bounds an archive of entries that take no room.
const maxEntries = 2_000_000

type copier struct {
	guest.Copy
	uid, gid int
	// base is the part of the source before any wildcard, and pattern the rest.
	base, pattern string
	// placed has where each file went, for the hard links to it.
	placed map[string]string
	// single is the name of the last entry if it was placed as the target itself, as Docker places a single file. Another entry undoes that.
	single string
}

// Unpack reads a tar, gzipped or not, whose names are relative to the build's context. A folder's content is merged into
// the target. A file becomes the target, unless that is a folder. What a pattern matches keeps its path below the pattern's fixed part.
func Unpack(r io.Reader, spec guest.Copy, uid, gid int) error {
	c := copier{Copy: spec, uid: uid, gid: gid, base: path.Clean(spec.Source), placed: map[string]string{}}
	if wild := strings.IndexAny(c.base, "*?[{"); wild >= 0 {
		dir, _ := path.Split(c.base[:wild])
		c.pattern = c.base[len(dir):]
		c.base = path.Clean(dir)
	}
	archive, err := open(r)
	if err != nil {
		return err
	}
	for n := 0; ; n++ {
		h, err := archive.Next()
		switch {
		case err == io.EOF && n > 0: // a wrapped EOF is a stream cut short
			return nil
		case err == io.EOF:
			return fmt.Errorf("the archive has no file for %q", spec.Source)
		case err != nil:
			return fmt.Errorf("read the archive: %w", err)
		case n == maxEntries:
			return fmt.Errorf("the archive has more than %d entries", maxEntries)
		}
		if err := c.copyEntry(h, archive, n == 0); err != nil {
			return fmt.Errorf("copy %.200q: %w", h.Name, err)
		}
	}
}

func (c *copier) copyEntry(h *tar.Header, content io.Reader, first bool) error {
	below, err := c.below(h.Name)
	if err != nil {
		return err
	}
	if c.single != "" {
		if err := c.intoFolder(c.single); err != nil {
			return err
		}
		c.single = ""
	}
	// The source may name just this file: literally, or by a pattern of which it is the first match.
	named := below == "." || first && strings.Trim(c.pattern, "*/") != "" && !strings.Contains(below, "/")
	switch {
	case h.Typeflag == tar.TypeDir || !named:
		return c.place(path.Join(c.Target, below), h, content)
	case strings.HasSuffix(c.Target, "/") || isFolder(c.Target):
		return c.place(path.Join(c.Target, path.Base(h.Name)), h, content)
	}
	c.single = path.Clean(h.Name)
	return c.place(c.Target, h, content)
}

func open(r io.Reader) (*tar.Reader, error) {
	buffered := bufio.NewReaderSize(r, 128<<10)
	if magic, _ := buffered.Peek(2); string(magic) != "\x1f\x8b" {
		return tar.NewReader(buffered), nil
	}
	unzipped, err := gzip.NewReader(buffered)
	if err != nil {
		return nil, fmt.Errorf("read the archive: %w", err)
	}
	return tar.NewReader(unzipped), nil
}

// below returns an entry's path relative to the fixed part of the source.
func (c *copier) below(name string) (string, error) {
	name = path.Clean(name)
	if !path.IsAbs(name) && name != ".." && !strings.HasPrefix(name, "../") {
		if rest, ok := strings.CutPrefix(name+"/", c.base+"/"); ok || c.base == "." {
			return path.Clean(rest), nil
		}
	}
	return "", fmt.Errorf("it lies outside %q", c.Source)
}

// intoFolder turns the target, which is the file name, into a folder that holds that file.
func (c *copier) intoFolder(name string) error {
	aside := c.Target + ".agentenv"
	c.placed[name] = path.Join(c.Target, path.Base(name))
	if err := os.Rename(c.Target, aside); err != nil {
		return err
	}
	return errors.Join(c.makeFolders(c.Target), os.Rename(aside, c.placed[name]))
}

// isFolder follows links, so that /bin stays a link to /usr/bin.
func isFolder(name string) bool {
	info, err := os.Stat(name)
	return err == nil && info.IsDir()
}

func (c *copier) makeFolders(dir string) error {
	if isFolder(dir) {
		return nil
	}
	if err := c.makeFolders(path.Dir(dir)); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	return os.Chown(dir, c.uid, c.gid)
}

func (c *copier) place(target string, h *tar.Header, content io.Reader) (err error) {
	if isFolder(target) && h.Typeflag == tar.TypeDir {
		return nil
	}
	if err := c.makeFolders(path.Dir(target)); err != nil {
		return err
	}
	// Whatever is there is replaced, not written through.
	if err := syscall.Unlink(target); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("replace %s: %w", target, err)
	}
	switch h.Typeflag {
	case tar.TypeDir:
		err = os.Mkdir(target, 0o755)
	case tar.TypeReg:
		c.placed[path.Clean(h.Name)] = target
		err = writeFile(target, content)
	case tar.TypeLink:
		if first := c.placed[path.Clean(h.Linkname)]; first != "" {
			return os.Link(first, target)
		}
		err = errors.New("it is a hard link to a file that the archive lacks")
	case tar.TypeSymlink:
		if err := os.Symlink(h.Linkname, target); err != nil {
			return err
		}
		return os.Lchown(target, c.uid, c.gid)
	default:
		err = errors.New("only files, folders and links can be copied")
	}
	if err != nil {
		return err
	}
	mode := uint32(h.Mode)
	if c.Mode != nil {
		mode = *c.Mode
	}
	// In this order, since a change of owner clears the setuid bit.
	return errors.Join(os.Chown(target, c.uid, c.gid), syscall.Chmod(target, mode&0o7777), os.Chtimes(target, time.Time{}, h.ModTime))
}

func writeFile(name string, content io.Reader) error {
	f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	return errors.Join(err, f.Close())
}
