// Package records is the API service's database: tables of JSON values in one bbolt file.
package records

import (
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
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
type DB struct{ bolt *bbolt.DB }

// Open opens or creates the database at path, for this process alone.
func Open(path string) (*DB, error) {
	bolt, err := bbolt.Open(path, 0o600, &bbolt.Options{Timeout: 2 * time.Second, FreelistType: bbolt.FreelistMapType})
	if errors.Is(err, bolterrors.ErrTimeout) {
		err = ErrLocked
	}
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	err = bolt.Update(func(tx *bbolt.Tx) error {
		meta, err := tx.CreateBucketIfNotExists(metaBucket)
		if err != nil {
			return err
		}
		if stored := meta.Get(versionKey); stored != nil {
			version, _ := strconv.Atoi(string(stored))
			return durable.CheckVersion(path, version, formatVersion)
		}
		return meta.Put(versionKey, []byte(strconv.Itoa(formatVersion)))
	})
	if err = errors.Join(err, durable.SyncDir(filepath.Dir(path))); err != nil {
		return nil, errors.Join(err, bolt.Close())
	}
	return &DB{bolt}, nil
}

// Close waits for writes in progress.
func (db *DB) Close() error { return db.bolt.Close() }

// Table holds values of one type by key.
type Table[T any] struct {
	db   *DB
	name []byte
}

// NewTable returns the table of that name, which exists once something is put in it.
func NewTable[T any](db *DB, name string) Table[T] { return Table[T]{db, []byte(name)} }

func (t Table[T]) update(fn func(*bbolt.Bucket) error) error {
	err := t.db.bolt.Update(func(tx *bbolt.Tx) error {
		bucket, err := tx.CreateBucketIfNotExists(t.name)
		if err != nil {
			return err
		}
		return fn(bucket)
	})
	if err != nil {
		return fmt.Errorf("write to the %s records: %w", t.name, err)
	}
	return nil
}

// Put stores a value.
func (t Table[T]) Put(key string, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return t.update(func(b *bbolt.Bucket) error { return b.Put([]byte(key), data) })
}

// Delete removes values, all or none.
func (t Table[T]) Delete(keys ...string) error {
	return t.update(func(b *bbolt.Bucket) (err error) {
		for _, key := range keys {
			err = errors.Join(err, b.Delete([]byte(key)))
		}
		return err
	})
}

// All returns every value by key.
func (t Table[T]) All() (map[string]T, error) {
	all := map[string]T{}
	err := t.db.bolt.View(func(tx *bbolt.Tx) error {
		bucket := tx.Bucket(t.name)
		if bucket == nil {
			return nil
		}
		return bucket.ForEach(func(key, data []byte) error {
			var value T
			if err := json.Unmarshal(data, &value); err != nil {
				return fmt.Errorf("the record %s of %s is damaged: %w", key, t.name, err)
			}
			all[string(key)] = value
			return nil
		})
	})
	return all, err
}

// Ping returns once the database could be written.
func (db *DB) Ping() error {
	tx, err := db.bolt.Begin(true)
	if err != nil {
		return err
	}
	return tx.Rollback()
}
