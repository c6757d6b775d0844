package imagecache

import (
	"archive/tar"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"agentenv/internal/localrpc"
)

const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
	maxSymlinkHops = 40
	// maxSteps bounds the walking of paths, which symbolic links can make far longer than they look.
	maxSteps = 64 * maxEntries
)

// inode is a file of the merged tree. Hard links are several names for one inode.
type inode struct {
	entry
	layer    int               // which layer has the content
	children map[string]*inode // nil unless a directory
}

// tree merges layers as the OCI image specification defines. It exists only in memory,
// so no name in a layer can touch the host.
type tree struct {
	root   *inode
	inodes int
	steps  int
	total  entryTotals
}

func newTree() *tree {
	t := new(tree)
	t.root = t.impliedDir()
	return t
}

func (t *tree) impliedDir() *inode {
	t.inodes++
	return &inode{entry: entry{Type: tar.TypeDir, Mode: 0o755}, children: map[string]*inode{}}
}

// components splits a name, which cannot climb above the root.
func components(name []byte) []string {
	clean := path.Clean("/" + string(name))
	if clean == "/" {
		return nil
	}
	return strings.Split(clean[1:], "/")
}

func (t *tree) apply(layer int, entries []entry) error {
	// Whiteouts act on lower layers only, wherever they stand in their own.
	for _, e := range entries {
		if err := t.total.add(&e); err != nil {
			return fmt.Errorf("with the layers below, %w", err)
		}
		if parts := components(e.Path); len(parts) > 0 && strings.HasPrefix(parts[len(parts)-1], whiteoutPrefix) {
			t.whiteOut(parts[:len(parts)-1], parts[len(parts)-1])
		}
	}
	for _, e := range entries {
		if err := t.add(layer, e); err != nil {
			return localrpc.Invalid("entry %.200q: %v", e.Path, err)
		}
	}
	return nil
}

// whiteOut applies a whiteout. It follows no symlink, since the layer may be about to replace one with a directory.
func (t *tree) whiteOut(parents []string, marker string) {
	dir := t.root
	for _, name := range parents {
		dir = dir.children[name]
		if dir == nil {
			return
		}
	}
	if marker == opaqueMarker {
		clear(dir.children)
	} else {
		delete(dir.children, strings.TrimPrefix(marker, whiteoutPrefix))
	}
}

func (t *tree) add(layer int, e entry) error {
	parts := components(e.Path)
	if slices.ContainsFunc(parts, func(name string) bool { return strings.HasPrefix(name, whiteoutPrefix) }) {
		return nil
	}
	if len(parts) == 0 {
		if e.Type != tar.TypeDir {
			return errors.New("the root must be a directory")
		}
		t.root.entry = e
		return nil
	}
	dir, err := t.directory(parts[:len(parts)-1], true)
	if err != nil {
		return err
	}
	name := parts[len(parts)-1]
	if err := t.admit(name); err != nil {
		return err
	}
	switch old := dir.children[name]; {
	case e.Type == tar.TypeLink:
		target, err := t.linkTarget(e.Link)
		if err != nil {
			return err
		}
		dir.children[name] = target
	case e.Type == tar.TypeDir && old != nil && old.children != nil:
		old.entry = e
	case e.Type == tar.TypeDir:
		dir.children[name] = t.impliedDir()
		dir.children[name].entry = e
	default:
		t.inodes++
		dir.children[name] = &inode{entry: e, layer: layer}
	}
	return nil
}

func (t *tree) admit(name string) error {
	if len(name) > maxName {
		return fmt.Errorf("a name is longer than %d bytes", maxName)
	}
	if strings.Contains(name, "\x00") {
		return errors.New("a name has a NUL")
	}
	if t.inodes > maxEntries {
		return fmt.Errorf("the image has more than %d files", maxEntries)
	}
	return nil
}

func (t *tree) linkTarget(name []byte) (*inode, error) {
	if parts := components(name); len(parts) > 0 {
		if dir, err := t.directory(parts[:len(parts)-1], false); err == nil {
			if target := dir.children[parts[len(parts)-1]]; target != nil && target.children == nil {
				return target, nil
			}
		}
	}
	return nil, fmt.Errorf("it is a hard link to %.200q, which is missing or a directory", name)
}

// directory walks to a directory as a process in the image would, optionally making those that are missing.
func (t *tree) directory(parts []string, create bool) (*inode, error) {
	trail := []*inode{t.root}
	for hops := 0; len(parts) > 0; {
		name, dir := parts[0], trail[len(trail)-1]
		parts = parts[1:]
		t.steps++
		if t.steps > maxSteps {
			return nil, errors.New("the image's paths lead through too many symbolic links")
		}
		if name == "" || name == "." {
			continue
		}
		if name == ".." {
			trail = trail[:max(1, len(trail)-1)]
			continue
		}
		next := dir.children[name]
		if next == nil && create {
			if err := t.admit(name); err != nil {
				return nil, err
			}
			next = t.impliedDir()
			dir.children[name] = next
		}
		switch {
		case next != nil && next.children != nil:
			trail = append(trail, next)
		case next != nil && next.Type == tar.TypeSymlink:
			hops++
			if hops > maxSymlinkHops {
				return nil, errors.New("its path has a loop of symbolic links")
			}
			if path.IsAbs(string(next.Link)) {
				trail = trail[:1]
			}
			parts = append(strings.Split(string(next.Link), "/"), parts...)
			t.steps += len(parts)
		default:
			return nil, fmt.Errorf("%q in its path is not a directory", name)
		}
	}
	return trail[len(trail)-1], nil
}
