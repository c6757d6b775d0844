package tree

import (
	"errors"
	"strings"
	"syscall"
)

// firstCookie leaves the ones below it for . and .. and for the start of a listing.
const firstCookie = 3

// ErrChanged refuses Settings whose IfCtime is out of date.
var ErrChanged = errors.New("the file has changed")

// Stat returns an inode. Like every call, it fails with ESTALE if the number is of none.
func (v *Volume) Stat(number uint64) (Inode, error) {
	return view(v, func(t *txn) (Inode, error) { return t.get(number) })
}

// Lookup returns the inode of a name in a folder. It does not follow links, and the root is its own parent.
func (v *Volume) Lookup(dir uint64, name string) (Inode, error) {
	return view(v, func(t *txn) (Inode, error) {
		_, i, err := t.member(dir, name)
		return i, err
	})
}

// List returns up to limit of a folder's entries, from the one after a cookie, or from the start for 0. The first two are . and ..
func (v *Volume) List(dir, after uint64, limit int) (self Inode, entries []Entry, err error) {
	entries, err = view(v, func(t *txn) ([]Entry, error) {
		var parent Inode
		if self, parent, err = t.member(dir, ".."); err != nil {
			return nil, err
		}
		dots := []Entry{{".", 1, self}, {"..", 2, parent}}[min(after, 2):]
		rest, err := t.list(dir, after, limit-len(dots))
		return append(dots[:min(len(dots), limit)], rest...), err
	})
	return self, entries, err
}

// member returns a folder and the inode of a name in it. The folder is valid after ENOENT too.
func (t *txn) member(number uint64, name string) (dir, i Inode, err error) {
	if dir, err = t.get(number); err == nil {
		i, err = t.child(dir, name)
	}
	return dir, i, err
}

func checkName(name string) error {
	if name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00") {
		return syscall.EINVAL
	}
	return nil
}

// vacancy returns the folder in which the caller is to make a name.
func (t *txn) vacancy(who Caller, number uint64, name string) (Inode, error) {
	dir, _, err := t.member(number, name)
	switch {
	case err == nil:
		return dir, syscall.EEXIST
	case !errors.Is(err, syscall.ENOENT):
		return dir, err
	}
	return dir, errors.Join(checkName(name), who.mayAlter(dir))
}

// Spec describes a new inode.
type Spec struct {
	// Type is one such as syscall.S_IFREG.
	Type uint32
	Settings
	Target string
	Device [2]uint32
	// Reuse accepts a regular file that exists, and sets only its size.
	Reuse bool
}

// Make adds an inode that belongs to the caller.
func (v *Volume) Make(who Caller, dir uint64, name string, spec Spec) (Result, error) {
	return v.update(who, func(t *txn) (Inode, error) {
		if _, i, err := t.member(dir, name); err == nil && spec.Reuse && i.Is(syscall.S_IFREG) {
			if spec.Size == nil {
				return i, nil
			}
			if !who.May(i, Write) {
				return i, syscall.EACCES
			}
			return t.set(who, i, Settings{Size: spec.Size})
		}
		return t.make(who, dir, name, spec)
	})
}

func (t *txn) make(who Caller, number uint64, name string, spec Spec) (Inode, error) {
	dir, err := t.vacancy(who, number, name)
	if err != nil {
		return Inode{}, err
	}
	at := now(Inode{})
	i := Inode{Number: t.nextNumber(), Attrs: Attrs{Mode: spec.Type | 0o600, Links: 1, UID: who.UID, GID: who.GID, Atime: at, Mtime: at, Ctime: at}}
	inherited := dir.Mode & syscall.S_ISGID
	if inherited != 0 {
		i.GID = dir.GID
	}
	if i, err = spec.apply(who, i); err != nil {
		return i, err
	}
	switch spec.Type {
	case syscall.S_IFDIR:
		i.Links, i.Parent, i.Mode = 2, dir.Number, i.Mode|inherited
	case syscall.S_IFLNK:
		if len(spec.Target) > MaxPath {
			return i, syscall.ENAMETOOLONG
		} else if spec.Target == "" || strings.Contains(spec.Target, "\x00") {
			return i, syscall.EINVAL
		}
		i.Target, i.Size, i.Mode = spec.Target, int64(len(spec.Target)), i.Mode|0o777
	case syscall.S_IFBLK, syscall.S_IFCHR:
		if who.UID != 0 {
			return i, syscall.EPERM
		}
		i.Device = spec.Device
	}
	if err := errors.Join(t.putAsIs(i), t.attach(dir.Number, name, i, i.Number)); err != nil || spec.Size == nil || *spec.Size == 0 {
		return i, err
	}
	return t.set(who, i, Settings{Size: spec.Size})
}

// Set changes an inode's attributes.
func (v *Volume) Set(who Caller, number uint64, s Settings) (Result, error) {
	return v.update(who, func(t *txn) (Inode, error) {
		i, err := t.get(number)
		if err != nil {
			return i, err
		}
		return t.set(who, i, s)
	})
}

func (t *txn) set(who Caller, old Inode, s Settings) (Inode, error) {
	if s.IfCtime != nil && *s.IfCtime != old.Ctime {
		return old, ErrChanged
	}
	i, err := s.apply(who, old)
	if err != nil {
		return i, err
	}
	if s.Size != nil {
		if err := t.prepareSize(who, old, *s.Size); err != nil {
			return i, err
		}
		if i.Size = *s.Size; s.Mtime == nil {
			i.Mtime = now(old)
		}
	}
	return i, t.put(i)
}

// Link gives an inode another name.
func (v *Volume) Link(who Caller, number, dir uint64, name string) (Result, error) {
	return v.update(who, func(t *txn) (Inode, error) {
		i, err := t.get(number)
		if err != nil {
			return i, err
		}
		if _, err := t.vacancy(who, dir, name); err != nil {
			return i, err
		}
		if i.Is(syscall.S_IFDIR) {
			return i, syscall.EPERM
		}
		i.Links++
		return i, errors.Join(t.put(i), t.attach(dir, name, i, t.nextNumber()))
	})
}

// Remove takes away a name: of an empty folder if folder is set, and otherwise of anything else.
func (v *Volume) Remove(who Caller, dir uint64, name string, folder bool) (Result, error) {
	return v.update(who, func(t *txn) (Inode, error) {
		_, err := t.remove(who, dir, name, folder)
		return Inode{}, err
	})
}

func (t *txn) remove(who Caller, number uint64, name string, folder bool) (cookie uint64, err error) {
	dir, i, err := t.member(number, name)
	if err != nil {
		return 0, err
	}
	if err := errors.Join(checkName(name), who.mayRemove(dir, i)); err != nil {
		return 0, err
	}
	switch isFolder := i.Is(syscall.S_IFDIR); {
	case folder && !isFolder:
		return 0, syscall.ENOTDIR
	case isFolder && !folder:
		return 0, syscall.EISDIR
	case isFolder:
		if members, err := t.list(i.Number, 0, 1); err != nil {
			return 0, err
		} else if len(members) > 0 {
			return 0, syscall.ENOTEMPTY
		}
		i.Links = 0
	default:
		i.Links--
	}
	cookie, err = t.detach(number, name, i)
	return cookie, errors.Join(err, t.put(i))
}

// Rename moves a name, and replaces what the new one stood for.
func (v *Volume) Rename(who Caller, fromDir uint64, from string, toDir uint64, to string) (Result, error) {
	return v.update(who, func(t *txn) (Inode, error) { return Inode{}, t.rename(who, fromDir, from, toDir, to) })
}

func (t *txn) rename(who Caller, fromDir uint64, from string, toDir uint64, to string) error {
	source, i, err := t.member(fromDir, from)
	if err != nil {
		return err
	}
	target, replaced, err := t.member(toDir, to)
	if err != nil && !errors.Is(err, syscall.ENOENT) {
		return err
	}
	if err := errors.Join(checkName(from), checkName(to), who.mayRemove(source, i), who.mayAlter(target)); err != nil || replaced.Number == i.Number {
		return err
	}
	if i.Is(syscall.S_IFDIR) && fromDir != toDir {
		if err := t.checkOutside(target, i); err != nil {
			return err
		}
		if !who.May(i, Write) {
			return syscall.EACCES
		}
		i.Parent = toDir
	}
	// A name that is replaced keeps its place, so that a listing under way has it once.
	cookie := t.nextNumber()
	if replaced.Number != 0 {
		if cookie, err = t.remove(who, toDir, to, i.Is(syscall.S_IFDIR)); err != nil {
			return err
		}
	}
	_, err = t.detach(fromDir, from, i)
	return errors.Join(err, t.attach(toDir, to, i, cookie), t.put(i))
}

// checkOutside refuses to move a folder into itself.
func (t *txn) checkOutside(target, moved Inode) (err error) {
	for ; err == nil && target.Number != Root; target, err = t.get(target.Parent) {
		if target.Number == moved.Number {
			return syscall.EINVAL
		}
	}
	return err
}
