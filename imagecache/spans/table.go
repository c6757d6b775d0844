// Package spans cuts a layer's blob into parts that can each be fetched by a range, unpacked and checked alone.
package spans

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"sort"
)

// Codec is how a blob is packed.
type Codec string

// The codecs. The spans of Chunked, an eStargz blob, are the files' contents without the tar around them.
const (
	Plain   Codec = "plain"
	Gzip    Codec = "gzip"
	Zstd    Codec = "zstd"
	Chunked Codec = "estargz"
)

const (
	// MaxSize bounds a span, and so the memory that one fetch needs.
	MaxSize = 8 << 20
	// cutSize ends a span where the blob offers no restart.
	cutSize = 4 << 20
	// restartGap is the distance between restarts that cost nothing to store.
	restartGap = 1 << 20
	// windowGap is the distance between restarts that need a stored window. Even for data that does not compress, the windows are under 2% of it.
	windowGap = 5 << 19

	windowSize = 32 << 10
)

// ErrMalformed marks a blob that its codec cannot have written.
var ErrMalformed = errors.New("it is malformed")

// Table says where a blob's spans are.
type Table struct {
	Codec Codec `json:"codec"`
	// Spans follow each other without gaps.
	Spans []Span `json:"spans"`
}

// Span is a part of the unpacked layer.
type Span struct {
	Offset int64 `json:"offset"`
	Size   int   `json:"size"`
	// Sum is the SHA-256 of the content, or if there are pieces that of their sums.
	Sum []byte `json:"sum"`
	// Restart is nil if the span can be reached only through the one before.
	Restart *Restart `json:"restart,omitempty"`
	// End is how far the blob has to be read for it.
	End    int64   `json:"end"`
	Pieces []Piece `json:"pieces,omitempty"`
}

// Restart is a place in the blob at which unpacking can begin.
type Restart struct {
	At int64 `json:"at"`
	// The other fields are for a place inside a deflate stream: the bit offset, and where the windows file has the 32 KiB before it.
	Bit        uint8 `json:"bit,omitempty"`
	Window     int64 `json:"window,omitempty"`
	WindowSize int   `json:"windowSize,omitempty"`
}

// Piece is one chunk of a file: Size bytes after the first Skip of the gzip member that starts At.
type Piece struct {
	At   int64 `json:"a"`
	Skip int64 `json:"k,omitempty"`
	Size int   `json:"s"`
}

// Name identifies the span's content. A sum of pieces gets a prefix, or a span whose content is a list of sums could pass for the span that they describe.
func (s *Span) Name() string {
	if s.Pieces != nil {
		return "p" + hex.EncodeToString(s.Sum)
	}
	return hex.EncodeToString(s.Sum)
}

// Size is the size of the unpacked layer.
func (t *Table) Size() int64 {
	if len(t.Spans) == 0 {
		return 0
	}
	last := t.Spans[len(t.Spans)-1]
	return last.Offset + int64(last.Size)
}

// Find returns the span with an offset, which must be below Size.
func (t *Table) Find(offset int64) int {
	return sort.Search(len(t.Spans), func(i int) bool { return t.Spans[i].Offset > offset }) - 1
}

// Start returns the span at which unpacking has to begin to reach span i.
func (t *Table) Start(i int) int {
	for t.Spans[i].Restart == nil {
		i--
	}
	return i
}

// Check makes sure that the other methods are safe on a table from a file.
func (t *Table) Check() error {
	if t.Codec != Plain && t.Codec != Gzip && t.Codec != Zstd && t.Codec != Chunked {
		return fmt.Errorf("unknown codec %.20q", t.Codec)
	}
	var offset, at, end int64
	for i, s := range t.Spans {
		ok := s.Offset == offset && s.Size > 0 && s.Size <= MaxSize && len(s.Sum) == sha256.Size && s.End >= end
		if r := s.Restart; r != nil {
			ok = ok && r.At >= at && r.At < s.End && r.Bit < 8 && r.Window >= 0 && r.WindowSize >= 0 && r.WindowSize <= 2*windowSize
			at = r.At
		}
		inPieces := 0
		for _, p := range s.Pieces {
			ok = ok && p.At >= at && p.Skip >= 0 && p.Size > 0 && p.Size <= s.Size
			inPieces += p.Size
		}
		if !ok || i == 0 && s.Restart == nil || (t.Codec == Chunked) != (s.Pieces != nil) || s.Pieces != nil && inPieces != s.Size {
			return fmt.Errorf("span %d is impossible", i)
		}
		offset, end = offset+int64(s.Size), s.End
	}
	return nil
}
