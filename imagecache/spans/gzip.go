package spans

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"

	"github.com/klauspost/compress/flate"
)

var errBlocks = errors.New("it has far more deflate blocks than its size can need")

// gzipDecoder reads a series of gzip members. It is our own because the library's cannot begin inside one.
// It skips their checksums, since every span has a stronger one.
type gzipDecoder struct {
	in      input
	restart onRestart

	member   io.Reader // nil between members
	unpacked int64
	blocks   int64
}

// resume begins inside a member.
func (d *gzipDecoder) resume(bit uint8, window []byte) {
	d.member = flate.NewReaderOpts(d.in.Reader, flate.WithResumeFrom(flate.InflateCheckpoint{BitOffset: bit, Window: window}))
}

func (d *gzipDecoder) Read(p []byte) (int, error) {
	for {
		if d.member == nil {
			if err := d.begin(); err != nil {
				return 0, err
			}
		}
		n, err := d.member.Read(p)
		d.unpacked += int64(n)
		if errors.Is(err, io.EOF) {
			const trailerSize = 8
			d.member = nil
			err = d.in.skip(trailerSize)
		}
		if n > 0 || err != nil {
			return n, err
		}
	}
}

func (d *gzipDecoder) begin() error {
	if err := d.in.atEnd(); err != nil {
		return err
	}
	if d.restart != nil {
		d.restart(d.unpacked, Restart{At: d.in.offset()}, nil)
	}
	if err := skipGzipHeader(d.in.Reader); err != nil {
		return unexpected(err)
	}
	if d.restart == nil {
		d.member = flate.NewReader(d.in.Reader)
		return nil
	}
	at := d.in.offset()
	unpacked := d.unpacked
	d.member = flate.NewReaderOpts(d.in.Reader, flate.WithEobCallback(func(c flate.InflateCheckpoint) {
		// Refuse a flood of tiny blocks: one can be ten bits long, and each costs a copy of the window. Only a failing input stops the decoder.
		d.blocks++
		if d.blocks > 1<<16+d.in.offset()/16 {
			d.in.source.Reader = failing{errBlocks}
		}
		if !c.Final && len(c.Window) > 0 {
			d.restart(unpacked+c.UncompressedOffset, Restart{At: at + c.CompressedOffset, Bit: c.BitOffset}, c.Window)
		}
	}))
	return nil
}

type failing struct{ cause error }

func (f failing) Read([]byte) (int, error) { return 0, errors.Join(ErrMalformed, f.cause) }

func skipGzipHeader(r *bufio.Reader) error {
	const hasCRC, hasExtra, hasName, hasComment = 2, 4, 8, 16
	var fixed [10]byte
	if _, err := io.ReadFull(r, fixed[:]); err != nil {
		return err
	}
	if string(fixed[:3]) != gzipMagic {
		return errors.New("a gzip member has no header")
	}
	flags := fixed[3]
	if flags&hasExtra != 0 {
		if _, err := io.ReadFull(r, fixed[:2]); err != nil {
			return err
		}
		if _, err := r.Discard(int(binary.LittleEndian.Uint16(fixed[:]))); err != nil {
			return err
		}
	}
	for _, text := range []byte{hasName, hasComment} {
		if flags&text != 0 {
			if _, err := r.ReadSlice(0); err != nil {
				return err
			}
		}
	}
	_, err := r.Discard(int(flags & hasCRC))
	return err
}
