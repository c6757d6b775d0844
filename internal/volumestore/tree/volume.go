// Package tree is the filesystem of one volume. Names, owners, modes and links are records in a database, and only the
// content of regular files is in files of the host, under numbers. So nothing in a volume can name anything outside it.
//
// Every change is durable when it returns, except that a Write is so only after Sync.
package tree

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.etcd.io/bbolt"
	"golang.org/x/sys/unix"

	"agentenv/internal/durable"
)

// rootOwner is the default user of a sandbox. Git refuses a work tree whose top folder is another user's.
const rootOwner = 1000

// Volume is an open volume.
type Volume struct {
	db *bbolt.DB
	// files is the folder of contents, and folder is the same for the calls that a Root lacks.
	files   *os.Root
	folder  *os.File
	reserve *atomic.Int64
	// epoch changes whenever writes that were not synced may have been lost.
	epoch atomic.Uint64

	// changing is held throughout a change, and guards receipts.
	changing sync.Mutex
	receipts map[Digest]uint64
	// mu lets readers go on while a change waits for the disk. What follows is written under both locks.
	mu       sync.RWMutex
	header   header
	unsynced map[uint64]unsynced
	// promised is what unsynced writes and unfinished uploads cost.
	promised int64
}

// Create makes an empty volume in dir, which must exist.
func Create(dir string, limit int64) error {
	db, err := bbolt.Open(filepath.Join(dir, databaseName), 0o600, nil)
	if err != nil {
		return err
	}
	err = db.Update(func(tx *bbolt.Tx) error {
		for _, name := range [][]byte{metaTable, inodesTable, namesTable, listingsTable, receiptsTable} {
			if _, err := tx.CreateBucket(name); err != nil {
				return err
			}
		}
		now := time.Now().UnixNano()
		root := Attrs{Mode: syscall.S_IFDIR | 0o777, Links: 2, UID: rootOwner, GID: rootOwner, Atime: now, Mtime: now, Ctime: now, Parent: Root}
		return errors.Join(
			tx.Bucket(metaTable).Put(versionKey, []byte(strconv.Itoa(formatVersion))),
			store(tx.Bucket(metaTable), headerKey, header{Limit: limit, Next: firstCookie}, ""),
			store(tx.Bucket(inodesTable), key(Root), root, ""),
		)
	})
	return errors.Join(err, db.Close(), os.Mkdir(filepath.Join(dir, filesName), 0o700), durable.SyncDir(dir))
}

// Open opens the volume in dir for this process alone. It grows only while the host's disk has more free bytes than reserve.
func Open(dir string, reserve *atomic.Int64) (*Volume, error) {
	v, err := open(filepath.Join(dir, databaseName), filepath.Join(dir, filesName), false)
	if err != nil {
		return nil, err
	}
	v.reserve = reserve
	if v.header.Untidy {
		if err := v.tidy(); err != nil {
			return nil, errors.Join(err, v.release())
		}
	}
	return v, nil
}

func open(database, files string, readOnly bool) (_ *Volume, err error) {
	v := &Volume{unsynced: map[uint64]unsynced{}}
	v.epoch.Store(rand.Uint64())
	defer func() {
		if err != nil {
			_ = v.release()
		}
	}()
	defer recoverDamage(&err)()
	// bbolt would take a missing or empty file for a new database.
	if info, err := os.Stat(database); err != nil || info.Size() == 0 {
		return nil, fmt.Errorf("%w: %s is missing or empty", ErrDamaged, databaseName)
	}
	if v.files, err = os.OpenRoot(files); err == nil {
		v.folder, err = v.files.Open(".")
	}
	if err != nil {
		return nil, hostError(err)
	}
	if v.db, err = bbolt.Open(database, 0o600, &bbolt.Options{Timeout: 2 * time.Second, FreelistType: bbolt.FreelistMapType, ReadOnly: readOnly}); err != nil {
		return nil, fmt.Errorf("open %s: %w", databaseName, err)
	}
	v.db.AllocSize = 1 << 20
	return v, v.db.View(func(tx *bbolt.Tx) error {
		meta := tx.Bucket(metaTable)
		version, _ := strconv.Atoi(string(meta.Get(versionKey))) // zero counts as damage
		if err := durable.CheckVersion("the volume", version, formatVersion); err != nil {
			return err
		}
		_, err := decode(headerKey, meta.Get(headerKey), &v.header)
		return err
	})
}

// recoverDamage turns bbolt's panics over a bad page into an error, so that one volume does not take the others down.
func recoverDamage(err *error) func() {
	before := debug.SetPanicOnFault(true)
	return func() {
		debug.SetPanicOnFault(before)
		if cause := recover(); cause != nil {
			*err = fmt.Errorf("%w: %v", ErrDamaged, cause)
		}
	}
}

// hostError keeps a failure of the host's disk from passing for one of a path in the volume.
func hostError(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return errHostFull
	case errors.Is(err, syscall.ENOENT):
		return fmt.Errorf("%w: %s", ErrDamaged, err.Error())
	}
	return errors.New(err.Error())
}

// Close syncs what has been written. Nothing else may be under way.
func (v *Volume) Close() (err error) {
	if v.header.Untidy {
		for number := range v.unsynced {
			err = cmp.Or(err, v.Sync(number))
		}
		if err = cmp.Or(err, v.syncFolder()); err == nil {
			_, err = v.update(Caller{}, func(t *txn) (Inode, error) { t.header.Untidy = false; return Inode{}, nil })
		}
	}
	return errors.Join(err, v.release())
}

// Discard is Close for a volume that is being deleted.
func (v *Volume) Discard() { _ = v.release() }

func (v *Volume) release() (err error) {
	if v.db != nil {
		err = v.db.Close()
	}
	if v.files != nil {
		err = errors.Join(err, v.files.Close(), v.folder.Close())
	}
	return err
}

// Epoch changes whenever writes that were not synced may have been lost.
func (v *Volume) Epoch() uint64 { return v.epoch.Load() }

// SetLimit changes the volume's size. It may be less than what is used.
func (v *Volume) SetLimit(limit int64) error {
	if v.Usage().Limit == limit {
		return nil
	}
	_, err := v.update(Caller{}, func(t *txn) (Inode, error) { t.header.Limit = limit; return Inode{}, nil })
	return err
}

// Usage is a volume's size in bytes, and its count of names. Free is less than the rest of the limit if the host lacks the room.
type Usage struct{ Limit, Used, Free, Names int64 }

// Usage includes writes that are not synced yet.
func (v *Volume) Usage() Usage {
	v.mu.RLock()
	u := Usage{Limit: v.header.Limit, Used: v.header.Used + v.promised, Names: v.header.Names}
	v.mu.RUnlock()
	u.Free = max(0, min(u.Limit-u.Used, v.hostRoom()))
	return u
}

var (
	errFull     = fmt.Errorf("the volume is full: %w", syscall.ENOSPC)
	errHostFull = fmt.Errorf("the host's disk is full: %w", syscall.ENOSPC)
)

// hostRoom returns the bytes that the host's disk has beyond its reserve. The last fiftieth of its inodes is kept too.
func (v *Volume) hostRoom() int64 {
	var disk unix.Statfs_t
	if unix.Fstatfs(int(v.folder.Fd()), &disk) != nil || disk.Ffree < disk.Files/50 {
		return 0
	}
	return int64(disk.Bavail)*disk.Bsize - v.reserve.Load()
}

// admit checks that the volume may grow by growth, and that the host can take written, which may fill holes. It needs changing.
func (v *Volume) admit(growth, written int64) error {
	if growth > 0 && growth > v.header.Limit-v.header.Used-v.promised {
		return errFull
	}
	if need := max(growth, written); need > 0 && need > v.hostRoom() {
		return errHostFull
	}
	return nil
}
