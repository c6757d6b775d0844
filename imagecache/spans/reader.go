package spans

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
)

// Reader unpacks and checks spans, one after the other.
type Reader struct {
	table   *Table
	next    int
	in      input
	decoder io.Reader
	// For pieces: where the decoder's member began, and how much of it has been read.
	member, read int64
}

// NewReader reads from span first, which must have a restart. blob begins at that restart.
func (t *Table) NewReader(blob io.Reader, first int, windows io.ReaderAt) (*Reader, error) {
	restart := t.Spans[first].Restart
	r := &Reader{table: t, next: first, in: newInput(blob, restart.At), member: -1}
	var err error
	r.decoder, err = newDecoder(t.Codec, r.in, nil)
	if err != nil || restart.WindowSize == 0 || t.Codec != Gzip {
		return r, err
	}
	window, err := restart.window(windows)
	r.decoder.(*gzipDecoder).resume(restart.Bit, window)
	return r, err
}

func (r *Restart) window(windows io.ReaderAt) (window []byte, err error) {
	window = make([]byte, r.WindowSize)
	if _, err = windows.ReadAt(window, r.Window); err == nil {
		window, err = windowUnpacker.DecodeAll(window, nil)
	}
	if err != nil {
		return nil, fmt.Errorf("the layer's index is damaged: %w", err)
	}
	return window, nil
}

// CheckWindows reads every window.
func (t *Table) CheckWindows(windows io.ReaderAt) error {
	for _, span := range t.Spans {
		if r := span.Restart; r != nil && r.WindowSize > 0 {
			if _, err := r.window(windows); err != nil {
				return err
			}
		}
	}
	return nil
}

// Next returns the content of the next span. Wrong bytes give ErrMalformed.
func (r *Reader) Next() (data []byte, err error) {
	span := &r.table.Spans[r.next]
	data = make([]byte, span.Size)
	hash := sha256.New()
	if span.Pieces == nil {
		err = r.fill(data)
		hash.Write(data)
	}
	rest := data
	for _, p := range span.Pieces {
		if err = r.readPiece(p, rest[:p.Size]); err != nil {
			break
		}
		sum := sha256.Sum256(rest[:p.Size])
		hash.Write(sum[:])
		rest = rest[p.Size:]
	}
	if err != nil {
		return nil, r.in.classify(err)
	}
	if !bytes.Equal(hash.Sum(nil), span.Sum) {
		return nil, fmt.Errorf("%w: span %d does not match its hash", ErrMalformed, r.next)
	}
	r.next++
	return data, nil
}

func (r *Reader) fill(p []byte) error {
	_, err := io.ReadFull(r.decoder, p)
	return err
}

func (r *Reader) readPiece(p Piece, into []byte) error {
	if p.At != r.member {
		if p.At < r.in.offset() {
			return fmt.Errorf("the gzip member at %d overlaps the one before", p.At)
		}
		if err := r.in.skip(p.At - r.in.offset()); err != nil {
			return err
		}
		r.decoder = &gzipDecoder{in: r.in}
		r.member = p.At
		r.read = 0
	}
	if _, err := io.CopyN(io.Discard, r.decoder, p.Skip-r.read); err != nil {
		return err
	}
	r.read = p.Skip + int64(p.Size)
	return r.fill(into)
}
