package spans

import (
	"crypto/sha256"
	"errors"
	"hash"
)

// maxSkip bounds what is unpacked only to get at a piece.
const maxSkip = 64 << 20

// Chunker makes the table of an eStargz blob from the chunks that its table of contents lists.
type Chunker struct {
	spans []Span
	sums  hash.Hash // of the last span
	last  Piece
	size  int64
}

// Add appends a chunk with the SHA-256 of its content, and returns its offset in the unpacked layer.
func (c *Chunker) Add(p Piece, sum []byte) (int64, error) {
	sameMember := c.spans != nil && p.At == c.last.At
	switch {
	case p.Size <= 0 || p.Size > MaxSize || p.Skip < 0 || p.Skip > maxSkip || len(sum) != sha256.Size:
		return 0, errors.New("a chunk has an impossible size, or no SHA-256")
	case p.At < c.last.At || sameMember && p.Skip < c.last.Skip+int64(c.last.Size):
		return 0, errors.New("the chunks are out of order")
	}
	if !sameMember {
		c.endAt(p.At)
	}
	if n := len(c.spans); n == 0 || c.spans[n-1].Size+p.Size > restartGap {
		c.spans = append(c.spans, Span{Offset: c.size, Restart: &Restart{At: p.At}})
		c.sums = sha256.New()
	}
	span := &c.spans[len(c.spans)-1]
	c.sums.Write(sum)
	span.Size += p.Size
	span.Pieces = append(span.Pieces, p)
	span.End = 0
	span.Sum = c.sums.Sum(nil)
	c.last = p
	c.size += int64(p.Size)
	return c.size - int64(p.Size), nil
}

// endAt gives the spans of the last member their end.
func (c *Chunker) endAt(offset int64) {
	for i := len(c.spans) - 1; i >= 0 && c.spans[i].End == 0; i-- {
		c.spans[i].End = offset
	}
}

// Table returns the result, given where the blob's chunks end.
func (c *Chunker) Table(end int64) (Table, error) {
	c.endAt(end)
	t := Table{Codec: Chunked, Spans: c.spans}
	return t, t.Check()
}
