package snapshots

import (
	"bytes"
	"cmp"
	"maps"
	"slices"

	"agentenv/internal/bucket"
	"agentenv/internal/byterange"
)

const tableSize = 512

// draft is a layer being written over a stack: the top of a running VM's disk, or a memory
// capture as it arrives. Writes must not run alongside other calls.
type draft struct {
	below *stack // not owned
	// keepAll stores blocks that equal what lies below too, which a merged layer needs.
	keepAll bool
	// buffered, if not nil, has the last appended blocks, which are not in the file yet. A failed flush loses them,
	// so only a draft that is discarded after any failure may have a buffer.
	buffered []byte

	layer  *layer                        // nil until a block is stored
	tables map[uint32]*[tableSize]uint32 // block to position+1 or zeroPos; 0 where absent
	behind writeBehind
}

func newDraft(below *stack) *draft {
	return &draft{below: below, tables: map[uint32]*[tableSize]uint32{}}
}

func (d *draft) find(block uint32) (pos uint32, ok bool) {
	table := d.tables[block/tableSize]
	if table == nil || table[block%tableSize] == 0 {
		return 0, false
	}
	pos = table[block%tableSize]
	if pos != zeroPos {
		pos--
	}
	return pos, true
}

func (d *draft) place(block, pos uint32) {
	table := d.tables[block/tableSize]
	if table == nil {
		table = new([tableSize]uint32)
		d.tables[block/tableSize] = table
	}
	if pos != zeroPos {
		pos++
	}
	table[block%tableSize] = pos
}

// flush writes the buffered blocks.
func (d *draft) flush() error {
	if len(d.buffered) == 0 {
		return nil
	}
	_, err := d.layer.file.WriteAt(d.buffered, blockOffset(uint32(len(d.layer.sums)-len(d.buffered)/BlockSize)))
	d.buffered = d.buffered[:0]
	return err
}

// write puts blocks at a position. Appends are buffered, since a memory capture arrives as hundreds of small writes.
func (d *draft) write(data []byte, pos uint32) (int, error) {
	appending := int(pos) == len(d.layer.sums)
	if !appending || len(d.buffered)+len(data) > cap(d.buffered) {
		if err := d.flush(); err != nil {
			return 0, err
		}
	}
	if !appending || len(data) > cap(d.buffered) {
		return d.layer.file.WriteAt(data, blockOffset(pos))
	}
	d.buffered = append(d.buffered, data...)
	return len(data), nil
}

func (d *draft) readBlocks(p []byte, block uint32) error {
	if err := d.flush(); err != nil {
		return err
	}
	for len(p) > 0 {
		pos, own := d.find(block)
		n := uint32(1)
		for ; int(n)*BlockSize < len(p); n++ {
			next, nextOwn := d.find(block + n)
			if nextOwn != own || own && (pos == zeroPos || next != pos+n) {
				break
			}
		}
		var err error
		part := p[:n*BlockSize]
		if own {
			err = d.layer.read(part, pos, bucket.Wait)
		} else {
			err = d.below.readBlocks(part, block)
		}
		if err != nil {
			return err
		}
		p, block = p[n*BlockSize:], block+n
	}
	return nil
}

// overwrites reports whether a write would take no more space.
func (d *draft) overwrites(off int64, size int) bool {
	for at := off - off%BlockSize; at < off+int64(size); at += BlockSize {
		if pos, own := d.find(uint32(at / BlockSize)); !own || pos == zeroPos {
			return false
		}
	}
	return true
}

func (d *draft) writeAt(p []byte, off int64) error {
	block, lead := uint32(off/BlockSize), int(off%BlockSize)
	if lead == 0 && len(p)%BlockSize == 0 {
		return d.writeBlocks(p, block)
	}
	whole := make([]byte, roundUp(lead+len(p)))
	if err := d.readBlocks(whole, block); err != nil {
		return err
	}
	copy(whole[lead:], p)
	return d.writeBlocks(whole, block)
}

// writeBlocks stores the blocks of p that differ from what lies below, in as few writes as it can.
func (d *draft) writeBlocks(p []byte, first uint32) error {
	var batch struct {
		block, pos uint32
		sums       []uint32
	}
	storeBatch := func() error {
		if len(batch.sums) == 0 {
			return nil
		}
		data := p[(batch.block-first)*BlockSize:][:len(batch.sums)*BlockSize]
		err := d.store(data, batch.block, batch.pos, batch.sums)
		batch.sums = batch.sums[:0]
		return err
	}
	for i := range uint32(len(p) / BlockSize) {
		block, data := first+i, p[i*BlockSize:][:BlockSize]
		sum := checksum(data)
		zero := bytes.Equal(data, zeroBlock[:])
		pos, own := d.find(block)
		if !own && !d.keepAll && d.below.hasContent(block, data, sum, zero) {
			continue
		}
		if err := d.start(); err != nil {
			return err
		}
		appending := !own || pos == zeroPos
		if appending && zero {
			d.place(block, zeroPos)
			continue
		}
		batchEnd := batch.pos + uint32(len(batch.sums))
		if appending {
			pos = max(uint32(len(d.layer.sums)), batchEnd)
		}
		if len(batch.sums) == 0 || pos != batchEnd || block != batch.block+uint32(len(batch.sums)) {
			if err := storeBatch(); err != nil {
				return err
			}
			batch.block = block
			batch.pos = pos
		}
		batch.sums = append(batch.sums, sum)
	}
	return storeBatch()
}

// erase makes a set of whole blocks read as zeros. Those that are in the draft's file stay there as dead data.
func (d *draft) erase(set byterange.Set) error {
	for _, r := range set {
		part := extent{Start: uint32(r.Offset / BlockSize), Count: uint32(r.Size / BlockSize)}
		for block := part.Start; block < part.end(); {
			n := min(part.end()-block, tableSize-block%tableSize)
			if table := d.tables[block/tableSize]; table != nil {
				clear(table[block%tableSize:][:n])
			}
			block += n
		}
		for data := range d.below.dataIn(part) {
			if err := d.placeZeros(data.extent); err != nil {
				return err
			}
		}
	}
	return nil
}

func (d *draft) placeZeros(e extent) error {
	if err := d.start(); err != nil {
		return err
	}
	for block := e.Start; block < e.end(); block++ {
		d.place(block, zeroPos)
	}
	return nil
}

// copyFrom fills an empty draft with extents, whose content read has. It calls admit before each write.
func (d *draft) copyFrom(extents []extent, read func(p []byte, block uint32) error, admit func() error) error {
	buf := make([]byte, maxTransfer)
	for _, e := range extents {
		if e.Pos == zeroPos {
			if err := d.placeZeros(e); err != nil {
				return err
			}
			continue
		}
		for block := e.Start; block < e.end(); block += maxTransfer / BlockSize {
			data := buf[:min(e.end()-block, maxTransfer/BlockSize)*BlockSize]
			if err := cmp.Or(admit(), read(data, block)); err != nil {
				return err
			}
			if err := d.writeBlocks(data, block); err != nil {
				return err
			}
		}
	}
	return nil
}

func (d *draft) start() (err error) {
	if d.layer == nil {
		d.layer, err = d.below.set.create()
	}
	return err
}

// store writes consecutive blocks at consecutive positions. After a short write,
// the blocks that did reach the file are recorded, so that the rest keep their old content.
func (d *draft) store(data []byte, block, pos uint32, sums []uint32) error {
	l := d.layer
	n, err := d.write(data, pos)
	for i, sum := range sums[:n/BlockSize] {
		if at := int(pos) + i; at < len(l.sums) {
			l.sums[at] = sum
		} else {
			l.sums = append(l.sums, sum)
		}
		d.place(block+uint32(i), pos+uint32(i))
	}
	d.behind.wrote(l, n)
	return err
}

// storedBytes is the space that the draft's blocks take.
func (d *draft) storedBytes() int64 {
	if d.layer == nil {
		return 0
	}
	return int64(len(d.layer.sums)) * BlockSize
}

// seal ends the draft and returns the stack that includes it. It does no I/O, so it cannot half succeed.
func (d *draft) seal() *stack {
	if d.layer == nil {
		return d.below.clone()
	}
	defer d.discard()
	d.layer.extents = d.extents()
	return d.below.withLoaded(d.layer)
}

func (d *draft) extents() []extent {
	var out []extent
	for _, key := range slices.Sorted(maps.Keys(d.tables)) {
		for i, pos := range d.tables[key] {
			if pos == 0 {
				continue
			}
			if pos != zeroPos {
				pos--
			}
			block := key*tableSize + uint32(i)
			if n := len(out) - 1; n >= 0 && out[n].end() == block && out[n].from(block).Pos == pos {
				out[n].Count++
			} else {
				out = append(out, extent{Start: block, Count: 1, Pos: pos})
			}
		}
	}
	return out
}

func (d *draft) discard() {
	if d.layer != nil {
		d.below.set.release(d.layer)
		d.layer = nil
	}
	clear(d.tables)
}
