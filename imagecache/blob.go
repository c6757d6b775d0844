package imagecache

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"

	"agentenv/internal/durable"
)

// spanSize is the unit that is hashed, and so the smallest that can be dropped and fetched again.
const spanSize = 128 << 10

// The files of one layer or image share a stem.
const (
	dataSuffix  = ".data"  // a layer's uncompressed tar, or an image's EROFS metadata
	spansSuffix = ".spans" // the blob that describes .data
	indexSuffix = ".index" // written last, so its presence means that the rest is whole
)

// blob is a byte stream that can be read in any order with every byte checked.
type blob struct {
	Size int64  `json:"size"`
	Sums []byte `json:"sums"` // SHA-256 of each span

	path string
}

func openBlob(stem string) (*blob, error) {
	b := &blob{path: stem + dataSuffix}
	return b, readDocument(stem+spansSuffix, b)
}

// blobWriter stores a stream in a temporary file and hashes its spans.
type blobWriter struct {
	blob
	file *os.File
	span []byte
}

func newBlobWriter(dir string) (*blobWriter, error) {
	f, err := durable.CreateTemp(dir)
	return &blobWriter{file: f, span: make([]byte, 0, spanSize)}, err
}

func (w *blobWriter) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		n := min(len(rest), spanSize-len(w.span))
		w.span, rest = append(w.span, rest[:n]...), rest[n:]
		if len(w.span) == spanSize {
			if err := w.flush(); err != nil {
				return 0, err
			}
		}
	}
	w.Size += int64(len(p))
	return len(p), nil
}

func (w *blobWriter) flush() error {
	if len(w.span) == 0 {
		return nil
	}
	sum := sha256.Sum256(w.span)
	w.Sums = append(w.Sums, sum[:]...)
	_, err := w.file.Write(w.span)
	w.span = w.span[:0]
	return err
}

// commit stores the blob, then its index, under stem.
func (w *blobWriter) commit(stem string, index any) error {
	if err := w.flush(); err != nil {
		return err
	}
	if err := durable.Commit(w.file, stem+dataSuffix); err != nil {
		return err
	}
	if err := writeDocument(stem+spansSuffix, w.blob); err != nil {
		return err
	}
	return writeDocument(stem+indexSuffix, index)
}

func (w *blobWriter) discard() { durable.Discard(w.file) }

// spanReader serves one request. It keeps the last span, since neighbouring small files share one.
type spanReader struct {
	blob  *blob
	index int64
	data  []byte
}

func (r *spanReader) readAt(b *blob, p []byte, off int64) error {
	if off+int64(len(p)) > b.Size {
		return fmt.Errorf("%s is shorter than its index says", b.path)
	}
	for len(p) > 0 {
		if err := r.load(b, off/spanSize); err != nil {
			return err
		}
		n := copy(p, r.data[off%spanSize:])
		p, off = p[n:], off+int64(n)
	}
	return nil
}

func (r *spanReader) load(b *blob, index int64) error {
	if r.blob == b && r.index == index {
		return nil
	}
	r.blob = nil
	if r.data == nil {
		r.data = make([]byte, spanSize)
	}
	r.data = r.data[:min(spanSize, b.Size-index*spanSize)]
	f, err := os.Open(b.path)
	if err != nil {
		return err
	}
	defer f.Close()
	if _, err := f.ReadAt(r.data, index*spanSize); err != nil {
		return fmt.Errorf("read %s: %w", b.path, err)
	}
	if sum := sha256.Sum256(r.data); !bytes.Equal(sum[:], b.Sums[index*sha256.Size:][:sha256.Size]) {
		return fmt.Errorf("%s is damaged: span %d does not match its hash", b.path, index)
	}
	r.blob, r.index = b, index
	return nil
}
