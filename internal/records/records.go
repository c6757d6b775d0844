// Package records is the API service's database: tables of JSON values in one bbolt file.
package records

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"sync"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"agentenv/internal/durable"
)

// formatVersion covers the set of tables and the values in them. Adding an optional field does not change it.
const formatVersion = 1

var metaBucket, versionKey = []byte("meta"), []byte("version")

// ErrLocked means that another process has the database open.
var ErrLocked = errors.New("another agentenv server is using this data folder")

// DB is an open database. Every write is on disk when it returns.
type DB struct {
	bolt *bbolt.DB

	mu      sync.Mutex
	waiting []*write
	// committing is held by the writer who commits for all that are waiting.
	committing sync.Mutex
	allocated  int64
}

// Open opens or creates the database at path, for this process alone.
func Open(path string) (db *DB, err error) {
	defer recoverDamage(path, &err)()
	bolt, err := bbolt.Open(path, 0o600, &bbolt.Options{Timeout: 2 * time.Second, FreelistType: bbolt.FreelistMapType})
	if errors.Is(err, bolterrors.ErrTimeout) {
		err = ErrLocked
	}
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	db = &DB{bolt: bolt}
	if err := db.checkVersion(); err != nil {
		return nil, errors.Join(err, bolt.Close())
	}
	return db, nil
}

// checkVersion writes only to a new database, so that a server can start on a full disk.
func (db *DB) checkVersion() error {
	var stored string
	err := db.bolt.View(func(tx *bbolt.Tx) error {
		if meta := tx.Bucket(metaBucket); meta != nil {
			stored = string(meta.Get(versionKey))
		}
		return nil
	})
	if err != nil {
		return err
	}
	if stored != "" {
		version, _ := strconv.Atoi(stored)
		return durable.CheckVersion(db.bolt.Path(), version, formatVersion)
	}
	err = db.update(metaBucket, func(meta *bbolt.Bucket) error { return meta.Put(versionKey, []byte(strconv.Itoa(formatVersion))) })
	return errors.Join(err, durable.SyncDir(filepath.Dir(db.bolt.Path())))
}

// recoverDamage turns bbolt's panic on a damaged page into an error. Defer its result.
func recoverDamage(path string, err *error) func() {
	before := debug.SetPanicOnFault(true)
	return func() {
		debug.SetPanicOnFault(before)
		if cause := recover(); cause != nil {
			*err = fmt.Errorf("%s is damaged (%v); restore the data folder from a backup", path, cause)
		}
	}
}

// Check reads every page.
func (db *DB) Check() (err error) {
	defer recoverDamage(db.bolt.Path(), &err)()
	return db.bolt.View(func(tx *bbolt.Tx) (err error) {
		// Read all pages here first, since a panic in the goroutine that tx.Check starts could not be recovered.
		_ = tx.ForEach(func(_ []byte, b *bbolt.Bucket) error { return b.ForEach(func(_, _ []byte) error { return nil }) })
		for damage := range tx.Check() {
			err = cmp.Or(err, fmt.Errorf("the records' database is damaged (%w); restore the data folder from a backup", damage))
		}
		return err
	})
}

// WriteTo writes a consistent copy of the database.
func (db *DB) WriteTo(w io.Writer) (n int64, err error) {
	err = db.bolt.View(func(tx *bbolt.Tx) (err error) { n, err = tx.WriteTo(w); return err })
	return n, err
}

// Close waits for writes in progress.
func (db *DB) Close() error { return db.bolt.Close() }

// Ping returns once the database could be written.
func (db *DB) Ping() error {
	tx, err := db.bolt.Begin(true)
	if err != nil {
		return err
	}
	return tx.Rollback()
}
