package tree

import (
	"errors"
	"io"
	"os"
	"strings"
	"syscall"
)

// Paths reaches a volume's files by path, as root. Links are followed as if the volume were the whole filesystem.
type Paths struct{ v *Volume }

// Paths returns the volume's calls that take paths.
func (v *Volume) Paths() Paths { return Paths{v} }

const (
	maxLinksFollowed = 40
	// removalBatch is how many names one transaction removes, between which other changes get their turn.
	removalBatch = 1000
)

// spot is where a path leads. Its inode is zero if only the last name is missing.
type spot struct {
	dir  uint64
	name string
	Inode
}

// walk follows a path, and a link at its end too if follow is set. parents, if set, describes the folders to make on the way.
func (t *txn) walk(path string, follow bool, parents *Settings) (spot, error) {
	split := func(path string) []string { return strings.FieldsFunc(path, func(r rune) bool { return r == '/' }) }
	root, err := t.get(Root)
	at := spot{Root, ".", root}
	for names, followed := split(path), 0; err == nil && len(names) > 0; {
		dir, name := at.Inode, names[0]
		names = names[1:]
		at = spot{dir: dir.Number, name: name}
		at.Inode, err = t.child(dir, name)
		switch missing := errors.Is(err, syscall.ENOENT); {
		case missing && len(names) == 0:
			return at, nil
		case missing && parents != nil:
			at.Inode, err = t.make(Caller{}, dir.Number, name, Spec{Type: syscall.S_IFDIR, Settings: *parents})
		case at.Is(syscall.S_IFLNK) && (follow || len(names) > 0):
			if followed++; followed > maxLinksFollowed {
				return at, syscall.ELOOP
			}
			if strings.HasPrefix(at.Target, "/") {
				dir = root
			}
			names = append(split(at.Target), names...)
			at = spot{dir.Number, ".", dir}
		}
	}
	return at, err
}

// reach is walk for a path that must exist.
func (t *txn) reach(path string, follow bool) (spot, error) {
	at, err := t.walk(path, follow, nil)
	if err == nil && at.Number == 0 {
		err = syscall.ENOENT
	}
	return at, err
}

// Stat returns the inode at a path.
func (p Paths) Stat(path string, follow bool) (Inode, error) {
	at, err := view(p.v, func(t *txn) (spot, error) { return t.reach(path, follow) })
	return at.Inode, err
}

// Set changes the attributes of what a path leads to.
func (p Paths) Set(path string, s Settings) (Inode, error) {
	r, err := p.v.update(Caller{}, func(t *txn) (Inode, error) {
		at, err := t.reach(path, true)
		if err != nil {
			return at.Inode, err
		}
		return t.set(Caller{}, at.Inode, s)
	})
	return r.Inode, err
}

// Mkdir makes a folder. If parents is set, it makes those that are missing with these settings, and accepts a folder that exists.
func (p Paths) Mkdir(path string, s Settings, parents *Settings) (Inode, error) {
	r, err := p.v.update(Caller{}, func(t *txn) (Inode, error) {
		at, err := t.walk(path, parents != nil, parents)
		if err != nil || parents != nil && at.Is(syscall.S_IFDIR) {
			return at.Inode, err
		}
		return t.make(Caller{}, at.dir, at.name, Spec{Type: syscall.S_IFDIR, Settings: s})
	})
	return r.Inode, err
}

// Open returns a file's content, which stays readable if the file is removed or replaced.
func (p Paths) Open(path string) (content io.ReadCloser, size int64, err error) {
	content, err = view(p.v, func(t *txn) (io.ReadCloser, error) {
		at, err := t.reach(path, true)
		if err == nil {
			err = checkRegular(at.Inode)
		}
		if size = at.Size; err != nil || size == 0 {
			return io.NopCloser(strings.NewReader("")), err
		}
		f, err := p.v.files.OpenFile(at.file(), os.O_RDONLY, 0)
		return f, hostError(err)
	})
	return content, size, err
}

// RemoveAll removes a path and all that is below it. A crash can leave a part of that.
func (p Paths) RemoveAll(path string) error {
	for done := false; !done; {
		_, err := p.v.update(Caller{}, func(t *txn) (Inode, error) {
			top, err := t.reach(path, false)
			if err == nil {
				err = checkName(top.name)
			}
			if err == nil {
				done, err = t.removeSome(top)
			}
			return Inode{}, err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// removeSome keeps no trail of where it has been, since a tree can be millions of folders deep.
func (t *txn) removeSome(top spot) (done bool, err error) {
	for dir, removed := top.Inode, 0; err == nil && removed < removalBatch; {
		var first []Entry
		switch first, err = t.list(dir.Number, 0, 1); {
		case err != nil:
		case len(first) > 0:
			if _, err = t.remove(Caller{}, dir.Number, first[0].Name, first[0].Is(syscall.S_IFDIR)); errors.Is(err, syscall.ENOTEMPTY) {
				dir, err = first[0].Inode, nil
			} else {
				removed++
			}
		case dir.Number != top.Number:
			dir, err = t.get(dir.Parent)
		default:
			_, err = t.remove(Caller{}, top.dir, top.name, top.Is(syscall.S_IFDIR))
			return true, err
		}
	}
	return false, err
}
