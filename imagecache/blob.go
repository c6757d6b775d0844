package imagecache

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"os"

	"agentenv/imagecache/bounded"
	"agentenv/internal/bucket"
)

// hashedSize is the part of a blob that has a hash of its own.
const hashedSize = 128 << 10

// blob is a file that is kept whole, and can be read in any order with every byte checked:
// an image's EROFS metadata, or the tar of a layer that no registry has.
type blob struct {
	Size int64  `json:"size"`
	Sums []byte `json:"sums"` // SHA-256 of each part
	// Ends is set if each part is a zstd frame, and has where those end in the file.
	Ends []int64 `json:"ends,omitempty"`

	path string
	// readBucket reads an imported layer that has only a stub here.
	readBucket func(context.Context, bucket.Read, []byte) error
}

func openBlob(folder *bounded.Folder, stem string) (*blob, error) {
	b := &blob{path: folder.Path(stem + dataSuffix)}
	if err := readDocument(folder.Path(stem+sumsSuffix), b); err != nil {
		return nil, err
	}
	parts := len(b.Sums) / sha256.Size
	if b.Size < 0 || alignUp(b.Size, hashedSize)/hashedSize != int64(parts) || b.Ends != nil && len(b.Ends) != parts {
		return nil, fmt.Errorf("%s is damaged: its size and its hashes disagree", stem+sumsSuffix)
	}
	return b, nil
}

// blobWriter stores a stream and hashes its parts.
type blobWriter struct {
	blob
	folder *bounded.Folder
	draft  *bounded.Draft
	part   []byte
	// pack compresses each part, which is worthwhile for metadata.
	pack   bool
	stored int64
}

func newBlobWriter(folder *bounded.Folder) (*blobWriter, error) {
	draft, err := folder.Create()
	return &blobWriter{folder: folder, draft: draft, part: make([]byte, 0, hashedSize)}, err
}

func (w *blobWriter) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		n := min(len(rest), hashedSize-len(w.part))
		w.part = append(w.part, rest[:n]...)
		rest = rest[n:]
		if len(w.part) == hashedSize {
			if err := w.flush(); err != nil {
				return 0, err
			}
		}
	}
	w.Size += int64(len(p))
	return len(p), checkUnpacked(w.Size, w.Size)
}

func (w *blobWriter) flush() error {
	if len(w.part) == 0 {
		return nil
	}
	sum := sha256.Sum256(w.part)
	w.Sums = append(w.Sums, sum[:]...)
	data := w.part
	if w.pack {
		data = packer.EncodeAll(data, nil)
		w.stored += int64(len(data))
		w.Ends = append(w.Ends, w.stored)
	}
	_, err := w.draft.Write(data)
	w.part = w.part[:0]
	return err
}

func (w *blobWriter) commit(stem string) error {
	if err := w.flush(); err != nil {
		return err
	}
	if err := w.draft.Commit(stem+dataSuffix, bounded.Index); err != nil {
		return err
	}
	return putDocument(w.folder, stem+sumsSuffix, w.blob)
}

func (b *blob) size() int64 { return b.Size }

func (b *blob) readAt(ctx context.Context, p []byte, off int64) error {
	f, err := os.Open(b.path)
	if err != nil {
		return err
	}
	defer f.Close()
	remote, isStub := bucket.ReadStub(f)
	buffer := buffers.Get().(*[hashedSize]byte)
	defer buffers.Put(buffer)
	for len(p) > 0 {
		index := off / hashedSize
		part := buffer[:min(hashedSize, b.Size-index*hashedSize)]
		if isStub && b.readBucket != nil {
			if err := b.readBucket(ctx, bucket.Read{File: remote, Offset: index * hashedSize}, part); err != nil {
				return err
			}
		} else if err := b.readPart(f, part, index); err != nil {
			return fmt.Errorf("%s is damaged: %w", b.path, err)
		}
		if sum := sha256.Sum256(part); !bytes.Equal(sum[:], b.Sums[index*sha256.Size:][:sha256.Size]) {
			return fmt.Errorf("%s is damaged: part %d does not match its hash", b.path, index)
		}
		n := copy(p, part[off%hashedSize:])
		p, off = p[n:], off+int64(n)
	}
	return nil
}

func (b *blob) readPart(f *os.File, part []byte, index int64) error {
	if b.Ends == nil {
		_, err := f.ReadAt(part, index*hashedSize)
		return err
	}
	var start int64
	if index > 0 {
		start = b.Ends[index-1]
	}
	frame := make([]byte, min(max(0, b.Ends[index]-start), 2*hashedSize))
	if _, err := f.ReadAt(frame, start); err != nil {
		return err
	}
	data, err := unpacker.DecodeAll(frame, part[:0])
	copy(part, data)
	return err
}
