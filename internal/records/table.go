package records

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"

	"go.etcd.io/bbolt"
)

// Table holds values of one type by key. Each is stored as JSON after a CRC-32C of key and JSON, since bbolt has none.
type Table[T any] struct {
	db   *DB
	name []byte
}

// NewTable returns the table of that name, which exists once something is put in it.
func NewTable[T any](db *DB, name string) Table[T] { return Table[T]{db, []byte(name)} }

// Name is the table's name.
func (t Table[T]) Name() string { return string(t.name) }

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(key, value []byte) uint32 {
	return crc32.Update(crc32.Checksum(key, castagnoli), castagnoli, value)
}

// Put stores a value.
func (t Table[T]) Put(key string, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	data = append(binary.LittleEndian.AppendUint32(nil, checksum([]byte(key), data)), data...)
	return t.db.update(t.name, func(b *bbolt.Bucket) error { return b.Put([]byte(key), data) })
}

// Delete removes values, all or none.
func (t Table[T]) Delete(keys ...string) error {
	return t.db.update(t.name, func(b *bbolt.Bucket) (err error) {
		for _, key := range keys {
			err = errors.Join(err, b.Delete([]byte(key)))
		}
		return err
	})
}

// All returns every value by key. One that is damaged is an error, since what it refers to would look unused.
func (t Table[T]) All() (map[string]T, error) {
	all, damaged, err := t.Salvage()
	if err == nil && damaged != nil {
		err = fmt.Errorf("the record %q of %s is damaged; run agentenv fsck", damaged[0], t.name)
	}
	return all, err
}

// Salvage returns the values that are whole, and the keys of the rest.
func (t Table[T]) Salvage() (all map[string]T, damaged []string, err error) {
	defer recoverDamage(t.db.bolt.Path(), &err)()
	all = map[string]T{}
	err = t.db.bolt.View(func(tx *bbolt.Tx) error {
		bucket := tx.Bucket(t.name)
		if bucket == nil {
			return nil
		}
		return bucket.ForEach(func(key, data []byte) error {
			var value T
			if len(data) < crc32.Size || binary.LittleEndian.Uint32(data) != checksum(key, data[crc32.Size:]) || json.Unmarshal(data[crc32.Size:], &value) != nil {
				damaged = append(damaged, string(key))
			} else {
				all[string(key)] = value
			}
			return nil
		})
	})
	return all, damaged, err
}
