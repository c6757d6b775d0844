package imagecache

import (
	"bytes"
	"errors"
	"hash/crc32"
	"os"
	"slices"

	"agentenv/imagecache/bounded"
	"agentenv/imagecache/spans"
)

// A span's file is spanMagic, a CRC for each checked part, and the content. The span's hash is checked
// when it arrives. The CRCs make a small read cheap, and catch what a crash has torn, so the file needs no fsync.
const (
	spanMagic   = "AENVSPAN\x01\x00\x00\x00"
	checkedSize = 32 << 10
)

var (
	castagnoli     = crc32.MakeTable(crc32.Castagnoli)
	errDamagedSpan = errors.New("a cached span is damaged")
)

// spanFile is the name of a span's file. It differs by tenant, since an eStargz table of contents could claim the hash of another tenant's span.
func spanFile(tenant string, s *spans.Span) string { return spansDir + "/" + hashOf(tenant, s.Name()) }

// partSum covers the file's name too, so that one span cannot pass for another.
func partSum(name string, part []byte) uint32 {
	return crc32.Update(crc32.Checksum([]byte(name), castagnoli), castagnoli, part)
}

func putSpan(cached *bounded.Folder, name string, data []byte) error {
	if cached.Has(name) {
		return nil
	}
	header := []byte(spanMagic)
	for part := range slices.Chunk(data, checkedSize) {
		header = le.AppendUint32(header, partSum(name, part))
	}
	return cached.Put(name, bounded.Passing, header, data)
}

// readSpan fills p from a span of the given size.
func readSpan(cached *bounded.Folder, name string, size int, p []byte, off int) error {
	f, err := os.Open(cached.Path(name))
	if err != nil {
		return err
	}
	defer f.Close()
	header := make([]byte, len(spanMagic)+4*((size+checkedSize-1)/checkedSize))
	if _, err := f.ReadAt(header, 0); err != nil || !bytes.HasPrefix(header, []byte(spanMagic)) {
		return errDamagedSpan
	}
	buffer := buffers.Get().(*[hashedSize]byte)
	defer buffers.Put(buffer)
	for len(p) > 0 {
		from := off - off%checkedSize
		data := buffer[:min(len(buffer), size-from, int(alignUp(int64(off+len(p)-from), checkedSize)))]
		if _, err := f.ReadAt(data, int64(len(header)+from)); err != nil {
			return errDamagedSpan
		}
		sums := header[len(spanMagic)+4*(from/checkedSize):]
		for part := range slices.Chunk(data, checkedSize) {
			if partSum(name, part) != le.Uint32(sums) {
				return errDamagedSpan
			}
			sums = sums[4:]
		}
		n := copy(p, data[off-from:])
		p, off = p[n:], off+n
	}
	return nil
}
