// Package buildcontext reads a Dockerfile and packs its context, on the client's machine.
package buildcontext

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/dustin/go-humanize"
	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"
)

// Context is a folder, with the Dockerfile that builds it.
type Context struct {
	Dockerfile []byte
	// Ignore is the .dockerignore that applies, or nil.
	Ignore []byte
	root   string
}

// Open finds the files as docker build does. file is empty for the folder's own Dockerfile, and - for stdin.
func Open(folder, file string, stdin io.Reader) (c Context, err error) {
	if c.root, err = filepath.EvalSymlinks(folder); err != nil {
		return c, fmt.Errorf("the context must be a folder on this machine: %w", err)
	}
	if info, err := os.Stat(c.root); err != nil || !info.IsDir() {
		return c, fmt.Errorf("the context must be a folder, and %s is not; name a Dockerfile with -f", folder)
	}
	candidates := []string{file}
	if file == "" {
		candidates = []string{filepath.Join(folder, "Dockerfile"), filepath.Join(folder, "dockerfile")}
	}
	if file == "-" {
		c.Dockerfile, err = io.ReadAll(stdin)
	} else {
		file, c.Dockerfile, err = readFirst(candidates...)
	}
	if err != nil {
		return c, fmt.Errorf("read the Dockerfile: %w", err)
	}
	if _, c.Ignore, err = readFirst(file+".dockerignore", filepath.Join(folder, ".dockerignore")); errors.Is(err, fs.ErrNotExist) {
		err = nil
	} else if len(c.Ignore) == 0 { // it still takes the place of any other
		c.Ignore = []byte("\n")
	}
	return c, err
}

// readFirst reads the first of some files that exists. If none does, the error names the first.
func readFirst(paths ...string) (string, []byte, error) {
	for _, path := range paths {
		if content, err := os.ReadFile(path); !errors.Is(err, fs.ErrNotExist) {
			return path, content, err
		}
	}
	return "", nil, &fs.PathError{Op: "open", Path: paths[0], Err: fs.ErrNotExist}
}

type file struct {
	name string
	info fs.FileInfo
}

// list returns what Ignore leaves, and the ignored folders in which it may leave something. BuildKit applies Ignore again, and has the last word.
func (c Context) list(ctx context.Context) (files []file, size int64, err error) {
	patterns, err := ignorefile.ReadAll(bytes.NewReader(c.Ignore))
	if err != nil {
		return nil, 0, fmt.Errorf("read .dockerignore: %w", err)
	}
	matcher, err := patternmatcher.New(patterns)
	if err != nil {
		return nil, 0, fmt.Errorf("read .dockerignore: %w", err)
	}
	err = fs.WalkDir(os.DirFS(c.root), ".", func(name string, entry fs.DirEntry, walkErr error) error {
		if name == "." || ctx.Err() != nil {
			return errors.Join(walkErr, ctx.Err())
		}
		ignored, err := matcher.MatchesOrParentMatches(name)
		switch {
		case err != nil:
			return fmt.Errorf("read .dockerignore: %w", err)
		case ignored && entry.IsDir() && (walkErr != nil || !mayKeepBelow(matcher, name)):
			return fs.SkipDir
		case walkErr != nil:
			return walkErr
		case ignored && !entry.IsDir(), entry.Type()&fs.ModeSocket != 0:
			return nil
		}
		info, err := entry.Info()
		if err == nil {
			files = append(files, file{name, info})
			size += info.Size()
		}
		return err
	})
	return files, size, err
}

// mayKeepBelow reports whether a line with "!" could match something in a folder.
func mayKeepBelow(matcher *patternmatcher.PatternMatcher, folder string) bool {
	return slices.ContainsFunc(matcher.Patterns(), func(p *patternmatcher.Pattern) bool {
		return p.Exclusion() && (strings.ContainsAny(p.String(), `*?[\`) || strings.HasPrefix(p.String(), folder+"/"))
	})
}

// Archive is a context as a tar in a temporary file.
type Archive struct {
	// Hash leaves out times and owners, as Docker's cache does, so that two checkouts of the same files have the same.
	Hash string
	file *os.File
	size int64
}

// Content returns the tar.
func (a Archive) Content() *io.SectionReader { return io.NewSectionReader(a.file, 0, a.size) }

// Close deletes the file.
func (a Archive) Close() error { return a.file.Close() }

// Pack makes the archive, unless the files have more than limit bytes.
func (c Context) Pack(ctx context.Context, limit int64) (a Archive, err error) {
	files, size, err := c.list(ctx)
	if err != nil {
		return a, err
	}
	if size > limit {
		return a, fmt.Errorf("the context has %s, and the server's builds.max_uploads_size is %s; leave files out with .dockerignore",
			humanize.IBytes(uint64(size)), humanize.IBytes(uint64(limit)))
	}
	if a.file, err = os.CreateTemp("", "agentenv-context-"); err != nil {
		return a, err
	}
	hash := sha256.New()
	p := packer{root: c.root, tar: tar.NewWriter(a.file), hash: hash, linked: map[[2]uint64]string{}}
	err = os.Remove(a.file.Name())
	for i := 0; i < len(files) && err == nil; i++ {
		err = errors.Join(p.add(files[i]), ctx.Err())
	}
	if err = errors.Join(err, p.tar.Close()); err == nil {
		a.size, err = a.file.Seek(0, io.SeekCurrent)
	}
	if err != nil {
		return a, errors.Join(err, a.Close())
	}
	a.Hash = hex.EncodeToString(hash.Sum(nil))
	return a, nil
}

type packer struct {
	root string
	tar  *tar.Writer
	hash io.Writer
	// linked has the first name of each file that has several, by device and inode.
	linked map[[2]uint64]string
}

func (p packer) add(f file) error {
	path := filepath.Join(p.root, f.name)
	target, _ := os.Readlink(path) // empty for anything else
	h, err := tar.FileInfoHeader(f.info, target)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	h.Name, h.Format = f.name, tar.FormatPAX
	h.Uid, h.Gid, h.Uname, h.Gname = 0, 0, "", ""
	if stat := f.info.Sys().(*syscall.Stat_t); stat.Nlink > 1 && h.Typeflag == tar.TypeReg {
		inode := [2]uint64{stat.Dev, stat.Ino}
		if first, seen := p.linked[inode]; seen {
			h.Typeflag, h.Linkname, h.Size = tar.TypeLink, first, 0
		} else {
			p.linked[inode] = f.name
		}
	}
	fmt.Fprintf(p.hash, "%q %c %o %q %d %d %d\n", h.Name, h.Typeflag, h.Mode, h.Linkname, h.Size, h.Devmajor, h.Devminor)
	if err := p.tar.WriteHeader(h); err != nil || h.Typeflag != tar.TypeReg {
		return err
	}
	content, err := os.Open(path)
	if err != nil {
		return err
	}
	defer content.Close()
	if _, err := io.CopyN(io.MultiWriter(p.tar, p.hash), content, h.Size); err != nil {
		return fmt.Errorf("copy %s: %w", path, err)
	}
	return nil
}
