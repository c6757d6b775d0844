package spans

import (
	"errors"
	"io"

	"github.com/klauspost/compress/zstd"
)

// maxZstdWindow is the most that zstd's own tool accepts without a flag.
const maxZstdWindow = 128 << 20

// zstdDecoder unpacks one frame at a time, since only the start of a frame is a restart.
type zstdDecoder struct {
	in      input
	restart onRestart
	decoder *zstd.Decoder

	inFrame  bool
	unpacked int64
}

func newZstdDecoder(in input, restart onRestart) (io.Reader, error) {
	// Without concurrency it starts no goroutine, and reads no further than it has to.
	decoder, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
	return &zstdDecoder{in: in, restart: restart, decoder: decoder}, err
}

func (d *zstdDecoder) Read(p []byte) (int, error) {
	for {
		if !d.inFrame {
			if err := d.begin(); err != nil {
				return 0, err
			}
		}
		n, err := d.decoder.Read(p)
		d.unpacked += int64(n)
		if errors.Is(err, io.EOF) {
			d.inFrame = false
			err = nil
		}
		if n > 0 || err != nil {
			return n, err
		}
	}
}

func (d *zstdDecoder) begin() error {
	for {
		start, err := d.in.Peek(zstd.HeaderMaxSize)
		if len(start) == 0 {
			return err
		}
		var h zstd.Header
		if err := h.Decode(start); err != nil {
			return err
		}
		if h.Skippable {
			if err := d.in.skip(int64(h.HeaderSize) + int64(h.SkippableSize)); err != nil {
				return err
			}
			continue
		}
		if d.restart != nil {
			d.restart(d.unpacked, Restart{At: d.in.offset()}, nil)
		}
		d.inFrame = true
		return d.decoder.Reset(&frame{in: d.in, left: h.HeaderSize, checksum: h.HasCheckSum})
	}
}

// frame passes on one zstd frame, whose end it finds from the headers of its blocks.
type frame struct {
	in       input
	left     int // of the header or block
	last     bool
	checksum bool
}

func (f *frame) Read(p []byte) (int, error) {
	if f.left == 0 {
		if f.last {
			return 0, io.EOF
		}
		const headerSize, runLength, checksumSize = 3, 1, 4
		b, err := f.in.Peek(headerSize)
		if err != nil {
			return 0, unexpected(err)
		}
		header := int(b[0]) | int(b[1])<<8 | int(b[2])<<16
		f.left = headerSize + header>>3
		f.last = header&1 != 0
		if header>>1&3 == runLength {
			f.left = headerSize + 1
		}
		if f.last && f.checksum {
			f.left += checksumSize
		}
	}
	n, err := f.in.Read(p[:min(len(p), f.left)])
	f.left -= n
	return n, unexpected(err)
}
