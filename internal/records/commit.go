package records

import (
	"fmt"
	"log/slog"
	"os"

	"go.etcd.io/bbolt"
	"golang.org/x/sys/unix"

	"agentenv/internal/fault"
)

// spare is disk space that the file owns beyond its pages, so that a sandbox can be killed on a full disk.
const spare = 2 << 20

// exitIOError is EX_IOERR of sysexits.h.
const exitIOError = 74

var (
	atWrite = fault.New("record.write")
	// atSync fails a commit that has become visible, as when its last fsync fails.
	atSync = fault.New("record.sync")
)

type write struct {
	table  []byte
	change func(*bbolt.Bucket) error
	// These are guarded by DB.committing.
	done bool
	err  error
}

// update returns once a change is on disk. Those that arrive during one commit share the next.
func (db *DB) update(table []byte, change func(*bbolt.Bucket) error) error {
	w := &write{table: table, change: change}
	db.mu.Lock()
	db.waiting = append(db.waiting, w)
	db.mu.Unlock()

	db.committing.Lock()
	defer db.committing.Unlock()
	if !w.done {
		db.mu.Lock()
		batch := db.waiting
		db.waiting = nil
		db.mu.Unlock()
		err := db.commit(batch)
		for _, w := range batch {
			w.done = true
			w.err = err
		}
	}
	if w.err != nil {
		return fmt.Errorf("write to the %s records: %w", table, w.err)
	}
	return nil
}

// commit returns an error only if nothing has changed. Callers rely on that, for example to delete the snapshot that a record would have named.
// So a transaction that failed after it became visible is repeated.
func (db *DB) commit(batch []*write) error {
	id, err := db.try(batch)
	if err == nil || id == 0 || db.visible() < id {
		return err
	}
	if _, err = db.try(batch); err != nil {
		// Exit, so that the next process starts from whatever the disk has. The VMs keep running.
		slog.Error("cannot tell whether a record is on disk; exiting", "error", err)
		os.Exit(exitIOError)
	}
	return nil
}

func (db *DB) try(batch []*write) (id int, err error) {
	var size int64
	err = db.bolt.Update(func(tx *bbolt.Tx) error {
		id = tx.ID()
		size = tx.Size()
		for _, w := range batch {
			bucket, err := tx.CreateBucketIfNotExists(w.table)
			if err == nil {
				err = w.change(bucket)
			}
			if err != nil {
				return err
			}
		}
		return atWrite.Reach()
	})
	if err != nil {
		return id, err
	}
	db.allocate(size)
	return id, atSync.Reach()
}

// visible returns the ID of the last transaction that readers see.
func (db *DB) visible() (id int) {
	_ = db.bolt.View(func(tx *bbolt.Tx) error { id = tx.ID(); return nil }) // fails only once closed
	return id
}

// allocate keeps at least half of spare allocated beyond the database's size.
func (db *DB) allocate(size int64) {
	if size+spare/2 < db.allocated {
		return
	}
	if f, err := os.OpenFile(db.bolt.Path(), os.O_WRONLY, 0); err == nil {
		defer f.Close()
		db.allocated = size + spare
		_ = unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, db.allocated) // not every filesystem can
	}
}
