package snapshots

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/bucket"
	"agentenv/internal/byterange"
	"agentenv/internal/durable"
)

// BlockSize is the unit in which memory and disks are stored.
const BlockSize = 4096

const (
	layerVersion = 1
	// zeroPos stands for the position of blocks that hold only zeros, which take no space.
	zeroPos = math.MaxUint32
)

var (
	layerMagic = [8]byte{'A', 'E', 'N', 'V', 'L', 'A', 'Y', 'R'}
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	zeroBlock  [BlockSize]byte
)

// layerHeader starts a layer file and is padded to one block. The data blocks follow,
// then the index: the extents, then a CRC-32C for each data block. All is little-endian.
type layerHeader struct {
	Magic    [8]byte
	Version  uint32
	Extents  uint32
	Blocks   uint32
	IndexSum [sha256.Size]byte // over the layer's ID and its index, so that a swapped file is noticed
	// Sealed is the modification time that the file was given. A different one means that it has been written to or copied since.
	Sealed int64
}

// extent places Count blocks of the device, from Start on, at consecutive positions of a layer.
type extent struct {
	Start, Count, Pos uint32
}

func (e extent) end() uint32 { return e.Start + e.Count }

func (e extent) bytes() byterange.Range {
	return byterange.Range{Offset: int64(e.Start) * BlockSize, Size: int64(e.Count) * BlockSize}
}

// dataBytes is the space that the blocks of extents take.
func dataBytes(extents []extent) (bytes int64) {
	for _, e := range extents {
		if e.Pos != zeroPos {
			bytes += e.bytes().Size
		}
	}
	return bytes
}

// from returns the part of e that begins at block.
func (e extent) from(block uint32) extent {
	skip := block - e.Start
	if e.Pos != zeroPos {
		e.Pos += skip
	}
	return extent{Start: block, Count: e.Count - skip, Pos: e.Pos}
}

// layer is a set of changed blocks. It never changes once its draft is sealed.
type layer struct {
	id, path string
	reader   ImageReader
	// These are guarded by layerSet.mu.
	refs   int // holders that need the file to exist
	owners map[*owner]struct{}
	// leanFrom is the lowest layer of a run that ends with this one, and was found to have little dead data.
	leanFrom atomic.Pointer[string]

	mu      sync.Mutex
	opens   int  // stacks that read it
	durable bool // until then the index exists only in memory, so the layer stays loaded
	// checked is the modification time that the file had when it was last written or verified.
	checked time.Time
	// These are set while the layer is loaded. A holder of an open reads them without the lock.
	file    *os.File
	remote  bucket.File // set if file is only a stub
	extents []extent    // sorted, disjoint
	sums    []uint32    // by position

	persistMu  sync.Mutex
	syncFailed bool // guarded by persistMu
}

func blockOffset(pos uint32) int64 { return (int64(pos) + 1) * BlockSize }

func checksum(block []byte) uint32 { return crc32.Checksum(block, castagnoli) }

func (l *layer) damaged(format string, args ...any) error {
	return fmt.Errorf("layer %s is damaged: %s", l.id, fmt.Sprintf(format, args...))
}

func (l *layer) indexSum(index []byte) [sha256.Size]byte {
	h := sha256.New()
	h.Write([]byte(l.id))
	h.Write(index)
	return [sha256.Size]byte(h.Sum(nil))
}

// read fills p, a whole number of blocks, from pos on and checks each block.
func (l *layer) read(p []byte, pos uint32, patience bucket.Patience) error {
	if pos == zeroPos {
		clear(p)
		return nil
	}
	if err := l.readFile(p, blockOffset(pos), patience); err != nil {
		return fmt.Errorf("read layer %s: %w", l.id, err)
	}
	for ; len(p) > 0; p, pos = p[BlockSize:], pos+1 {
		if checksum(p[:BlockSize]) != l.sums[pos] {
			return l.damaged("block %d does not match its checksum", pos)
		}
	}
	return nil
}

func (l *layer) open() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.file == nil {
		f, err := os.Open(l.path)
		if err != nil {
			return l.damaged("%v", err)
		}
		l.file = f
		if err := l.load(false); err != nil {
			l.unloadLocked()
			return err
		}
	}
	l.opens++
	return nil
}

func (l *layer) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.opens--
	if l.opens == 0 && l.durable {
		l.unloadLocked()
	}
}

func (l *layer) unloadLocked() {
	if l.file != nil {
		_ = l.file.Close() // either synced already or about to be removed
	}
	l.file = nil
	l.extents = nil
	l.sums = nil
}

// load reads the index. Blocks are normally verified as they are read. If thorough is set or the file has been modified,
// all are verified now, so that a resume is refused instead of its guest failing later.
func (l *layer) load(thorough bool) error {
	info, err := l.file.Stat()
	if err != nil {
		return err
	}
	fileSize := info.Size()
	remote, isStub := bucket.ReadStub(l.file)
	l.remote = bucket.File{}
	if isStub && l.reader == nil {
		return nil // a Checker has no reader, and accepts an intact stub
	}
	if isStub {
		l.remote = remote
		fileSize = remote.Size
	}
	var h layerHeader
	header := make([]byte, binary.Size(h))
	if err := l.readFile(header, 0, bucket.Try); err != nil && isStub {
		return fmt.Errorf("read layer %s: %w", l.id, err)
	}
	if _, err := binary.Decode(header, binary.LittleEndian, &h); err != nil || h.Magic != layerMagic {
		return l.damaged("its header is missing")
	}
	if err := durable.CheckVersion("layer "+l.id, int(h.Version), layerVersion); err != nil {
		return err
	}
	size := int64(h.Extents)*12 + int64(h.Blocks)*4
	if want := blockOffset(h.Blocks) + size; fileSize != want {
		return l.damaged("it has %d bytes instead of %d", fileSize, want)
	}
	index := make([]byte, size)
	if err := l.readFile(index, blockOffset(h.Blocks), bucket.Try); err != nil {
		return fmt.Errorf("read layer %s: %w", l.id, err)
	}
	if l.indexSum(index) != h.IndexSum {
		return l.damaged("its index does not match its checksum")
	}
	next := func() uint32 {
		v := binary.LittleEndian.Uint32(index)
		index = index[4:]
		return v
	}
	l.extents = make([]extent, h.Extents)
	l.sums = make([]uint32, h.Blocks)
	for i := range l.extents {
		l.extents[i] = extent{Start: next(), Count: next(), Pos: next()}
	}
	for i := range l.sums {
		l.sums[i] = next()
	}
	modified := info.ModTime()
	if thorough || !isStub && !modified.Equal(time.Unix(h.Sealed, 0)) && !modified.Equal(l.checked) {
		if err := l.eachPart(func([]byte, uint32) error { return nil }); err != nil {
			return err
		}
	}
	l.checked = modified
	return nil
}

// verifyIfModified verifies a layer whose file has changed while it was loaded, as loading it again would.
func (l *layer) verifyIfModified() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.file == nil || !l.durable {
		return nil
	}
	if info, err := os.Stat(l.path); err == nil && info.ModTime().Equal(l.checked) {
		return nil
	}
	again := &layer{id: l.id, path: l.path, reader: l.reader}
	if err := again.open(); err != nil {
		return err
	}
	again.unloadLocked()
	l.checked = again.checked
	return nil
}

// eachPart reads and checks all blocks.
func (l *layer) eachPart(visit func(data []byte, pos uint32) error) error {
	buf := make([]byte, maxTransfer)
	for pos := 0; pos < len(l.sums); pos += maxTransfer / BlockSize {
		data := buf[:min(maxTransfer, (len(l.sums)-pos)*BlockSize)]
		if err := l.read(data, uint32(pos), bucket.Wait); err != nil {
			return err
		}
		if err := visit(data, uint32(pos)); err != nil {
			return err
		}
	}
	return nil
}

// persist writes the index and syncs the file. It may be tried again after a failure.
func (l *layer) persist() error {
	l.persistMu.Lock()
	defer l.persistMu.Unlock()
	l.mu.Lock()
	done := l.durable
	l.mu.Unlock()
	if done {
		return nil
	}
	// After a failed fsync Linux marks the pages clean, so a second fsync would succeed without writing them. Dirty them again first.
	if l.syncFailed {
		if err := l.eachPart(func(data []byte, pos uint32) error { _, err := l.file.WriteAt(data, blockOffset(pos)); return err }); err != nil {
			return fmt.Errorf("write layer %s again: %w", l.id, err)
		}
	}
	sealed := time.Unix(time.Now().Unix()-1, 0) // in the past, so that no later write can leave the same time
	if err := durable.Step(atLayerIndex, func() error { return l.writeIndex(sealed) }); err != nil {
		return fmt.Errorf("write layer %s: %w", l.id, err)
	}
	if err := durable.Sync(atLayerSync, l.file); err != nil {
		l.syncFailed = true
		return fmt.Errorf("sync layer %s: %w", l.id, err)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.durable = true
	l.checked = sealed
	if l.opens == 0 {
		l.unloadLocked()
	}
	return nil
}

func (l *layer) writeIndex(sealed time.Time) error {
	le := binary.LittleEndian
	index := make([]byte, 0, len(l.extents)*12+len(l.sums)*4)
	for _, e := range l.extents {
		index = le.AppendUint32(le.AppendUint32(le.AppendUint32(index, e.Start), e.Count), e.Pos)
	}
	for _, sum := range l.sums {
		index = le.AppendUint32(index, sum)
	}
	h := layerHeader{layerMagic, layerVersion, uint32(len(l.extents)), uint32(len(l.sums)), l.indexSum(index), sealed.Unix()}
	var header bytes.Buffer
	if err := binary.Write(&header, le, h); err != nil {
		return err
	}
	if _, err := l.file.WriteAt(header.Bytes(), 0); err != nil {
		return err
	}
	if _, err := l.file.WriteAt(index, blockOffset(h.Blocks)); err != nil {
		return err
	}
	// A failed append may have left bytes past the last block.
	if err := l.file.Truncate(blockOffset(h.Blocks) + int64(len(index))); err != nil {
		return err
	}
	return os.Chtimes(l.path, time.Time{}, sealed)
}
