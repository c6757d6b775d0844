package tree

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"syscall"

	"go.etcd.io/bbolt"
)

const (
	formatVersion = 1
	databaseName  = "tree.db"
	filesName     = "files"
)

// The tables of the database. Numbers in keys are big-endian, so that they sort.
var (
	metaTable     = []byte("meta")     // versionKey and headerKey
	inodesTable   = []byte("inodes")   // an inode's number → its Attrs, and a link's target
	namesTable    = []byte("names")    // a folder's number and a name → a place
	listingsTable = []byte("listings") // a folder's number and a cookie → a place, and its name
	receiptsTable = []byte("receipts") // a slot → a receipt

	versionKey, headerKey = []byte("version"), []byte("header")
)

// Root is the number of the top folder.
const Root = 1

// Block is what each name costs, and the unit in which content is counted.
const Block = 4096

// The limits of a volume, besides its size.
const (
	MaxName     = 255
	MaxPath     = 4095
	MaxNames    = 5_000_000
	MaxFileSize = 1 << 43
)

type header struct {
	Limit, Used, Names int64
	// Next is given to the next inode or name. None is used twice, so an old handle never reaches another file.
	Next     uint64
	Receipts uint64
	// Untidy says that the folder of files may have bytes which the database does not count.
	Untidy bool
}

// Attrs are the fixed fields of an inode. Times are in Unix nanoseconds.
type Attrs struct {
	// Mode includes the type, as in stat(2).
	Mode, Links, UID, GID     uint32
	Size, Atime, Mtime, Ctime int64
	// Parent is set for a folder.
	Parent uint64
	// Generation counts the uploads that have replaced a file's content.
	Generation uint64
	Device     [2]uint32
}

// Inode is a file of any type.
type Inode struct {
	Number uint64
	Attrs
	Target string
}

// Is reports whether the inode has a type such as syscall.S_IFDIR.
func (i Inode) Is(kind uint32) bool { return i.Mode&syscall.S_IFMT == kind }

// Cost is what the inode's content counts for. Holes count too, so that the sum is the same on every filesystem.
func (i Inode) Cost() int64 { return blocks(i.Size) }

func blocks(size int64) int64 { return (size + Block - 1) / Block * Block }

// file is the name of the inode's content on the host. No name that a user has chosen is ever used there.
func (i Inode) file() string { return fmt.Sprintf("%d.%d", i.Number, i.Generation) }

// place is what a name stands for. Its cookie orders a listing, and stays while the name does.
type place struct{ Number, Cookie uint64 }

func key(numbers ...uint64) (k []byte) {
	for _, n := range numbers {
		k = binary.BigEndian.AppendUint64(k, n)
	}
	return k
}

func nameKey(dir uint64, name string) []byte { return append(key(dir), name...) }

// ErrDamaged marks what a volume cannot have written.
var ErrDamaged = errors.New("the volume is damaged")

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(k, value []byte) uint32 {
	return crc32.Update(crc32.Checksum(k, castagnoli), castagnoli, value)
}

// store writes a struct of fixed size and a text, behind a checksum.
func store(table *bbolt.Bucket, k []byte, fixed any, text string) error {
	value, err := binary.Append(make([]byte, 4, 96), binary.BigEndian, fixed)
	if err != nil {
		return err
	}
	value = append(value, text...)
	binary.BigEndian.PutUint32(value, checksum(k, value[4:]))
	return table.Put(k, value)
}

// decode reads what store has written.
func decode(k, value []byte, fixed any) (text string, err error) {
	if len(value) >= 4 && binary.BigEndian.Uint32(value) == checksum(k, value[4:]) {
		if n, err := binary.Decode(value[4:], binary.BigEndian, fixed); err == nil {
			return string(value[4+n:]), nil
		}
	}
	return "", fmt.Errorf("%w: its record %x fails its checksum", ErrDamaged, k)
}
