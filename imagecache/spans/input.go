package spans

import (
	"bufio"
	"errors"
	"fmt"
	"io"
)

// input reads a blob and knows how far the decoder has got.
type input struct {
	*bufio.Reader
	source *counter
}

type counter struct {
	io.Reader
	offset int64
	failed error
}

func (c *counter) Read(p []byte) (int, error) {
	n, err := c.Reader.Read(p)
	c.offset += int64(n)
	if err != nil && !errors.Is(err, io.EOF) {
		c.failed = err
	}
	return n, err
}

// newInput reads the part of a blob that begins at offset.
func newInput(r io.Reader, offset int64) input {
	source := &counter{Reader: r, offset: offset}
	return input{bufio.NewReaderSize(source, 128<<10), source}
}

func (in input) offset() int64 { return in.source.offset - int64(in.Buffered()) }

func (in input) skip(n int64) error {
	_, err := io.CopyN(io.Discard, in, n)
	return unexpected(err)
}

// atEnd returns io.EOF if nothing is left.
func (in input) atEnd() error {
	_, err := in.Peek(1)
	return err
}

// classify returns the source's error if reading failed. Otherwise the content is at fault, and it returns ErrMalformed.
func (in input) classify(err error) error {
	if in.source.failed != nil {
		return in.source.failed
	}
	return fmt.Errorf("%w: %v", ErrMalformed, err) //nolint:errorlint // an early end must not pass for io.EOF
}

func unexpected(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

// onRestart is told of each place at which unpacking could begin, before any byte after it has been returned.
// window is nil at the start of a member or frame, and valid only during the call.
type onRestart func(unpacked int64, r Restart, window []byte)

// plainDecoder can restart anywhere.
type plainDecoder struct {
	in      input
	restart onRestart
}

func (d plainDecoder) Read(p []byte) (int, error) {
	at := d.in.offset()
	if d.restart != nil && at%restartGap == 0 {
		d.restart(at, Restart{At: at}, nil)
	}
	return d.in.Read(p[:min(int64(len(p)), restartGap-at%restartGap)])
}

func newDecoder(codec Codec, in input, restart onRestart) (io.Reader, error) {
	switch codec {
	case Gzip:
		return &gzipDecoder{in: in, restart: restart}, nil
	case Zstd:
		return newZstdDecoder(in, restart)
	}
	return plainDecoder{in, restart}, nil
}
