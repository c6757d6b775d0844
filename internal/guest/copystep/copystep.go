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
}

// Unpack reads a tar, gzipped or not, whose names are relative to the build's context. A folder's content is merged into
// the target. A file becomes the target, unless that is a folder. What a pattern matches keeps its path below the pattern's fixed part.
func Unpack(r io.Reader, spec guest.Copy, uid, gid int) error {
	c := copier{Copy: spec, uid: uid, gid: gid, base: path.Clean(spec.Source), placed: map[string]string{}}
	if wild := strings.IndexAny(c.base, "*?[{"); wild >= 0 {
		dir, _ := path.Split(c.base[:wild])
		c.base, c.pattern = path.Clean(dir), c.base[len(dir):]
	}
	archive, err := open(r)
	if err != nil {
		return err
	}
	// alone is the name of a first file that has become the target, as it would in Docker if nothing followed.
	var alone string
	for n := 0; ; n++ {
		h, err := archive.Next()
		switch {
		case err == io.EOF && n > 0: //nolint:errorlint // a wrapped EOF is a stream cut short
			return nil
		case err == io.EOF: //nolint:errorlint // likewise
			return fmt.Errorf("the archive has no file for %q", spec.Source)
		case err != nil:
			return fmt.Errorf("read the archive: %w", err)
		case n == maxEntries:
			return fmt.Errorf("the archive has more than %d entries", maxEntries)
		}
		below, err := c.below(h.Name)
		if err == nil && alone != "" {
			err, alone = c.intoFolder(alone), ""
		}
		target := path.Join(c.Target, below)
		if err == nil && h.Typeflag != tar.TypeDir && (below == "." || n == 0 && strings.Trim(c.pattern, "*/") != "" && !strings.Contains(below, "/")) {
			if target = path.Join(c.Target, path.Base(h.Name)); !strings.HasSuffix(c.Target, "/") && !isFolder(c.Target) {
				target, alone = c.Target, path.Clean(h.Name)
			}
		}
		if err == nil {
			err = c.place(target, h, archive)
		}
		if err != nil {
			return fmt.Errorf("copy %.200q: %w", h.Name, err)
		}
	}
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

func (c *copier) below(name string) (string, error) {
	if name = path.Clean(name); !path.IsAbs(name) && name != ".." && !strings.HasPrefix(name, "../") {
		if rest, ok := strings.CutPrefix(name+"/", c.base+"/"); ok || c.base == "." {
			return path.Clean(rest), nil
		}
	}
	return "", fmt.Errorf("it lies outside %q", c.Source)
}

// intoFolder makes the target a folder after all, with the file that had become it inside.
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
		c.placed[path.Clean(h.Name)], err = target, writeFile(target, content)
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
