package tree

import (
	"slices"
	"syscall"
)

// Caller is the user on whose behalf a call is made. The zero Caller is root.
// A guest's kernel is trusted to say who that is: these checks part its users, and its root may do anything in the volume.
type Caller struct {
	UID, GID uint32
	Groups   []uint32
	// Request, if set, makes a change happen only once, however often it is asked for.
	Request Digest
}

// The permissions that May takes.
const (
	Execute = 1 << iota
	Write
	Read
)

func (c Caller) owns(i Inode) bool { return c.UID == 0 || c.UID == i.UID }

func (c Caller) inGroup(gid uint32) bool {
	return c.UID == 0 || c.GID == gid || slices.Contains(c.Groups, gid)
}

// May reports whether the inode's mode gives the caller all of the permissions.
func (c Caller) May(i Inode, permissions uint32) bool {
	granted := i.Mode
	switch {
	case c.UID == 0:
		return permissions&Execute == 0 || i.Is(syscall.S_IFDIR) || i.Mode&0o111 != 0
	case c.UID == i.UID:
		granted >>= 6
	case c.inGroup(i.GID):
		granted >>= 3
	}
	return granted&permissions == permissions
}

// MayUse is May for a file that is open. Its owner may have changed the mode since, and running a program reads it.
func (c Caller) MayUse(i Inode, permission uint32) bool {
	return c.owns(i) || c.May(i, permission) || permission == Read && c.May(i, Execute)
}

// mayAlter checks that the caller may add names to dir.
func (c Caller) mayAlter(dir Inode) error {
	if !c.May(dir, Write|Execute) {
		return syscall.EACCES
	}
	return nil
}

// mayRemove checks that the caller may take member's name out of dir.
func (c Caller) mayRemove(dir, member Inode) error {
	if err := c.mayAlter(dir); err != nil {
		return err
	}
	if dir.Mode&syscall.S_ISVTX != 0 && !c.owns(dir) && !c.owns(member) {
		return syscall.EPERM
	}
	return nil
}

// withoutPrivileges returns the mode of a file whose content or owner has changed.
func withoutPrivileges(mode uint32) uint32 {
	if mode&syscall.S_IXGRP != 0 {
		mode &^= syscall.S_ISGID
	}
	return mode &^ syscall.S_ISUID
}

// Now stands for the time of the change in Settings.
const Now = -1

// Settings are the attributes that a call sets.
type Settings struct {
	Mode, UID, GID     *uint32
	Size, Atime, Mtime *int64
	// IfCtime, if set, must be the inode's present ctime.
	IfCtime *int64
}

// apply returns the inode with all settings but the size, as far as the caller may make them.
func (s Settings) apply(who Caller, i Inode) (Inode, error) {
	old := i
	if s.UID != nil {
		i.UID = *s.UID
	}
	if s.GID != nil {
		i.GID = *s.GID
	}
	if i.UID != old.UID && who.UID != 0 || i.GID != old.GID && (!who.owns(old) || !who.inGroup(i.GID)) {
		return i, syscall.EPERM
	}
	if i.Is(syscall.S_IFREG) && (i.UID != old.UID || i.GID != old.GID || s.Size != nil && who.UID != 0) {
		i.Mode = withoutPrivileges(i.Mode)
	}
	if s.Mode != nil && !i.Is(syscall.S_IFLNK) {
		if !who.owns(old) {
			return i, syscall.EPERM
		}
		i.Mode = i.Mode&syscall.S_IFMT | *s.Mode&0o7777
		if !who.inGroup(i.GID) {
			i.Mode &^= syscall.S_ISGID
		}
	}
	for field, to := range map[*int64]*int64{&i.Atime: s.Atime, &i.Mtime: s.Mtime} {
		switch {
		case to == nil:
		case *to == Now && who.MayUse(old, Write):
			*field = now(old)
		case *to == Now:
			return i, syscall.EACCES
		case who.owns(old):
			*field = *to
		default:
			return i, syscall.EPERM
		}
	}
	return i, nil
}
