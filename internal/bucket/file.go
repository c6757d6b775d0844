package bucket

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sync/errgroup"
)

// ChunkSize is the most that one object has of a file, and so the least that a read fetches.
const ChunkSize = 512 << 10

// The folders of the bucket. Indexes are of registries' layers, and only a cache.
const (
	Chunks  = "chunks/"
	Indexes = "indexes/"
)

// Neither can fail with these options.
var (
	packer, _   = zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(4), zstd.WithWindowSize(ChunkSize))
	unpacker, _ = zstd.NewReader(nil, zstd.WithDecoderMaxMemory(2*ChunkSize))
)

// Hash is a chunk's SHA-256.
type Hash [sha256.Size]byte

// MarshalText writes hexadecimal.
func (h Hash) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, h[:]), nil }

// UnmarshalText reads hexadecimal.
func (h *Hash) UnmarshalText(text []byte) error {
	if len(text) != 2*len(h) {
		return errors.New("a hash has 64 digits")
	}
	_, err := hex.Decode(h[:], text)
	return err
}

// Key is the name of the chunk's object.
func (h Hash) Key() string { return Chunks + hex.EncodeToString(h[:]) }

// File is all that is needed to read a file and check every byte. One that fits a chunk has the hash of its
// content. Any other has the hash of another file, which lists those of its chunks.
type File struct {
	Hash Hash  `json:"hash"`
	Size int64 `json:"size"`
}

func (f File) list() File { return File{f.Hash, (f.Size + ChunkSize - 1) / ChunkSize * sha256.Size} }

// Chunk returns the file of one chunk that has the byte at off. read reads a part of such a file.
func (f File) Chunk(off int64, read func(chunk File, p []byte, off int64) error) (File, error) {
	if f.Size <= ChunkSize {
		return f, nil
	}
	index := off / ChunkSize
	chunk := File{Size: min(ChunkSize, f.Size-index*ChunkSize)}
	err := f.list().ReadAt(chunk.Hash[:], index*sha256.Size, read)
	return chunk, err
}

// ReadAt fills p, with a function that reads a part of one chunk.
func (f File) ReadAt(p []byte, off int64, read func(chunk File, p []byte, off int64) error) error {
	if off < 0 || off > f.Size-int64(len(p)) {
		return io.ErrUnexpectedEOF
	}
	for len(p) > 0 {
		chunk, err := f.Chunk(off, read)
		if err != nil {
			return err
		}
		n := min(int64(len(p)), chunk.Size-off%ChunkSize)
		if err := read(chunk, p[:n], off%ChunkSize); err != nil {
			return err
		}
		p, off = p[n:], off+n
	}
	return nil
}

// Fetch returns the content of a file of one chunk, and how many bytes that took.
func (b *Bucket) Fetch(ctx context.Context, chunk File) (content []byte, sent int, err error) {
	packed, err := b.Get(ctx, chunk.Hash.Key())
	if err != nil {
		return nil, 0, err
	}
	content, err = unpacker.DecodeAll(packed, make([]byte, 0, min(max(chunk.Size, 0), ChunkSize)))
	if err != nil || int64(len(content)) != chunk.Size || sha256.Sum256(content) != chunk.Hash {
		return nil, 0, fmt.Errorf("the object %s of the bucket %s is damaged: it does not match its hash", b.prefix+chunk.Hash.Key(), b.name)
	}
	return content, len(packed), nil
}

// Download writes all of a file to w.
func (b *Bucket) Download(ctx context.Context, w io.Writer, f File) error {
	return b.Walk(ctx, f, func(chunk File, ofList bool) error {
		if ofList {
			return nil
		}
		content, _, err := b.Fetch(ctx, chunk)
		if err == nil {
			_, err = w.Write(content)
		}
		return err
	})
}

// Walk visits the chunks of a file in order, after those of the lists that lead to them.
func (b *Bucket) Walk(ctx context.Context, f File, visit func(chunk File, ofList bool) error) error {
	if f.Size <= ChunkSize {
		return visit(f, false)
	}
	left := f.Size
	return b.Walk(ctx, f.list(), func(list File, above bool) error {
		if err := visit(list, true); err != nil || above {
			return err
		}
		hashes, _, err := b.Fetch(ctx, list)
		for hash := range slices.Chunk(hashes, sha256.Size) {
			if err == nil {
				err, left = visit(File{Hash(hash), min(left, ChunkSize)}, false), left-ChunkSize
			}
		}
		return err
	})
}

// Upload stores a file, and sends only the chunks that the bucket lacks. Nothing keeps those from a sweep until a snapshot names the file.
func (b *Bucket) Upload(ctx context.Context, content io.ReaderAt, size int64) (File, error) {
	hashes := make([]byte, max(File{Size: size}.list().Size, sha256.Size))
	g, sending := errgroup.WithContext(ctx)
	for i := range int64(len(hashes) / sha256.Size) {
		if b.uploads.Acquire(sending, 1) != nil {
			break
		}
		g.Go(func() error {
			defer b.uploads.Release(1)
			chunk := make([]byte, min(ChunkSize, size-i*ChunkSize))
			if n, err := content.ReadAt(chunk, i*ChunkSize); n < len(chunk) {
				return err
			}
			hash := Hash(sha256.Sum256(chunk))
			copy(hashes[i*sha256.Size:], hash[:])
			if there, err := b.has(sending, hash.Key()); there || err != nil {
				return err
			}
			return b.Put(sending, hash.Key(), packer.EncodeAll(chunk, nil))
		})
	}
	if err := errors.Join(g.Wait(), ctx.Err()); err != nil {
		return File{}, err
	}
	if size <= ChunkSize {
		return File{Hash(hashes), size}, nil
	}
	list, err := b.Upload(ctx, bytes.NewReader(hashes), int64(len(hashes)))
	return File{list.Hash, size}, err
}

// Check returns an error unless the bucket has every chunk of a file.
func (b *Bucket) Check(ctx context.Context, f File) error {
	return b.Walk(ctx, f, func(chunk File, _ bool) error {
		there, err := b.has(ctx, chunk.Hash.Key())
		if err == nil && !there {
			err = fmt.Errorf("the bucket %s has lost the object %s", b.name, b.prefix+chunk.Hash.Key())
		}
		return err
	})
}
