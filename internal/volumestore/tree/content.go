package tree

import (
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"agentenv/internal/durable"
	"agentenv/internal/fault"
)

// The database has the last word on a file's size. Its content on the host is never shorter, since it is synced before
// it is counted and cut only afterwards. A crash can leave it longer, and that tail is dropped before it could be seen.

var atSync = fault.New("volume.sync")

// maxUnsynced bounds the files whose writes are known only in memory.
const maxUnsynced = 1024

// unsynced is a file that has been written since it was stored.
type unsynced struct {
	file       Inode
	storedSize int64
	// flushed says that the content is durable, and only the record is missing.
	flushed bool
}

func (u unsynced) promised() int64 { return u.file.Cost() - blocks(u.storedSize) }

// forgetUnsynced needs both locks.
func (v *Volume) forgetUnsynced(number uint64) {
	v.promised -= v.unsynced[number].promised()
	delete(v.unsynced, number)
}

func checkRegular(i Inode) error {
	switch {
	case i.Is(syscall.S_IFDIR):
		return syscall.EISDIR
	case !i.Is(syscall.S_IFREG):
		return syscall.EINVAL
	}
	return nil
}

// ReadAt is io.ReaderAt's method for one file.
func (v *Volume) ReadAt(number uint64, p []byte, offset int64) (int, error) {
	return view(v, func(t *txn) (int, error) {
		i, err := t.get(number)
		if err != nil {
			return 0, err
		}
		if err := checkRegular(i); err != nil {
			return 0, err
		}
		if offset < 0 || offset >= i.Size {
			return 0, io.EOF
		}
		f, err := v.files.Open(i.file())
		if err != nil {
			return 0, hostError(err)
		}
		defer f.Close()
		n, err := f.ReadAt(p[:min(int64(len(p)), i.Size-offset)], offset)
		switch {
		case errors.Is(err, io.EOF):
			return n, errShort(i)
		case err == nil && n < len(p):
			return n, io.EOF
		}
		return n, hostError(err)
	})
}

func errShort(i Inode) error {
	return fmt.Errorf("%w: %s/%s has less than its %d bytes", ErrDamaged, filesName, i.file(), i.Size)
}

// openToWrite opens a file's content, with exactly the file's size.
func (t *txn) openToWrite(i Inode) (*os.File, error) {
	flags := os.O_WRONLY
	if i.Size == 0 {
		flags |= os.O_CREATE
	}
	f, err := t.v.files.OpenFile(i.file(), flags, 0o600)
	if err != nil {
		return nil, hostError(err)
	}
	switch size, seekErr := f.Seek(0, io.SeekEnd); {
	case seekErr != nil:
		err = hostError(seekErr)
	case size < i.Size:
		err = errShort(i)
	case size > i.Size:
		err = hostError(f.Truncate(i.Size))
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// Write puts all of data in a file, or fails. If Epoch is the same after a Sync as before the Write, the data is durable.
func (v *Volume) Write(who Caller, number uint64, data []byte, offset int64) (Change, error) {
	v.changing.Lock()
	defer v.changing.Unlock()
	before, err := v.Stat(number)
	if err == nil {
		err = checkSize(who, before, offset)
	}
	if err != nil || len(data) == 0 {
		return Change{before, before}, err
	}
	size := max(before.Size, offset+int64(len(data)))
	if size > MaxFileSize {
		return Change{}, syscall.EFBIG
	}
	if err := v.admit(blocks(size)-before.Cost(), int64(len(data))); err != nil {
		return Change{}, err
	}
	if err := v.prepareWrite(who, before); err != nil {
		return Change{}, err
	}
	after, err := view(v, func(t *txn) (Inode, error) { return t.write(number, data, offset) })
	if err != nil {
		return Change{}, err
	}
	after.Size, after.Mtime = size, now(after)
	after.Ctime = after.Mtime

	v.mu.Lock()
	defer v.mu.Unlock()
	u := unsynced{file: after, storedSize: before.Size}
	if earlier, ok := v.unsynced[number]; ok {
		u.storedSize = earlier.storedSize
	}
	v.forgetUnsynced(number)
	v.unsynced[number] = u
	v.promised += u.promised()
	return Change{before, after}, nil
}

func (t *txn) write(number uint64, data []byte, offset int64) (Inode, error) {
	i, err := t.get(number)
	if err != nil {
		return i, err
	}
	f, err := t.openToWrite(i)
	if err != nil {
		return i, err
	}
	defer f.Close()
	if _, err = f.WriteAt(data, offset); err != nil {
		_ = f.Truncate(i.Size) // or else the next write drops the tail
	}
	return i, hostError(err)
}

// prepareWrite stores what must be on disk before a file is written, which mostly is nothing.
func (v *Volume) prepareWrite(who Caller, i Inode) error {
	_, known := v.unsynced[i.Number]
	crowded := !known && len(v.unsynced) >= maxUnsynced
	privileged := who.UID != 0 && withoutPrivileges(i.Mode) != i.Mode
	if v.header.Untidy && !crowded && !privileged {
		return nil
	}
	_, err := v.updateLocked(Caller{}, func(t *txn) (_ Inode, err error) {
		if crowded {
			for _, other := range v.unsynced {
				err = t.putAsIs(other.file)
				break
			}
		}
		if privileged {
			i.Mode = withoutPrivileges(i.Mode)
			err = errors.Join(err, t.put(i))
		}
		return i, err
	})
	return err
}

func checkSize(who Caller, i Inode, size int64) error {
	switch err := checkRegular(i); {
	case err != nil:
		return err
	case !who.MayUse(i, Write):
		return syscall.EACCES
	case size < 0 || size > MaxFileSize:
		return syscall.EFBIG
	}
	return nil
}

// prepareSize makes a file's content at least as long as the size that it is about to get.
func (t *txn) prepareSize(who Caller, i Inode, size int64) error {
	if err := checkSize(who, i, size); err != nil || size <= i.Size {
		return err
	}
	if err := t.v.admit(t.growth+blocks(size)-i.Cost(), 0); err != nil {
		return err
	}
	f, err := t.openToWrite(i)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := f.Truncate(size); err != nil {
		return hostError(err)
	}
	if err := durable.Sync(atSync, f); err != nil {
		t.v.loseWrites(i.Number)
		return hostError(err)
	}
	return t.v.syncFolder()
}

// leaveContent sees to the content of a file that is about to be stored as next.
func (t *txn) leaveContent(old, next Inode) error {
	// What fails afterwards is left over, like after a crash.
	files := t.v.files
	if next.Size == 0 || next.Generation != old.Generation {
		t.afterwards = append(t.afterwards, func() { _ = files.Remove(old.file()) })
		return nil
	}
	if next.Size < old.Size {
		t.afterwards = append(t.afterwards, func() { _ = cut(files, next) })
	}
	if u, ok := t.v.unsynced[old.Number]; ok && !u.flushed {
		if err := t.v.flush(u); err != nil {
			t.v.loseWrites(old.Number)
			return err
		}
	}
	return nil
}

// cut drops what lies beyond a file's size.
func cut(files *os.Root, i Inode) error {
	f, err := files.OpenFile(i.file(), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	return errors.Join(f.Truncate(i.Size), f.Close())
}

func (v *Volume) syncFolder() error { return hostError(durable.Sync(atSync, v.folder)) }

func (v *Volume) flush(u unsynced) error {
	f, err := v.files.Open(u.file.file())
	if err != nil {
		return hostError(err)
	}
	defer f.Close()
	if err := durable.Sync(atSync, f); err != nil || u.storedSize > 0 {
		return hostError(err)
	}
	return v.syncFolder()
}

// loseWrites is for a sync that has failed. The host has dropped those pages, so a second one would succeed without them. It needs changing.
func (v *Volume) loseWrites(number uint64) {
	v.epoch.Add(1)
	v.mu.Lock()
	defer v.mu.Unlock()
	if u, ok := v.unsynced[number]; ok {
		v.forgetUnsynced(number)
		u.file.Size = u.storedSize
		_ = cut(v.files, u.file) // or else the next write drops the tail
	}
}

// Sync makes the writes to a file durable.
func (v *Volume) Sync(number uint64) error {
	v.mu.RLock()
	u, ok := v.unsynced[number]
	v.mu.RUnlock()
	if !ok {
		return nil
	}
	// This is the slow part, so other changes go on meanwhile.
	err := v.flush(u)

	v.changing.Lock()
	defer v.changing.Unlock()
	latest, ok := v.unsynced[number]
	if err != nil && !errors.Is(err, ErrDamaged) { // content that has gone was replaced meanwhile, or else is found missing below
		v.loseWrites(number)
		return err
	}
	if !ok {
		return nil
	}
	if latest == u && err == nil {
		latest.flushed = true
		v.mu.Lock()
		v.unsynced[number] = latest
		v.mu.Unlock()
	}
	_, err = v.updateLocked(Caller{}, func(t *txn) (Inode, error) { return latest.file, t.putAsIs(latest.file) })
	return err
}
