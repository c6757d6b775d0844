package spans

import (
	"errors"
	"io"
	"strings"

	"github.com/klauspost/compress/zstd"
)

const (
	gzipMagic = "\x1f\x8b\x08"
	zstdMagic = "\x28\xb5\x2f\xfd"
	// skippableMagic follows the first byte of a zstd frame that holds no data.
	skippableMagic = "\x2a\x4d\x18"
)

// Neither can fail with these options.
var (
	windowPacker, _   = zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithEncoderCRC(true), zstd.WithWindowSize(windowSize), zstd.WithEncoderLevel(zstd.SpeedBetterCompression))
	windowUnpacker, _ = zstd.NewReader(nil, zstd.WithDecoderMaxMemory(windowSize))
)

// Scanner unpacks a whole blob and cuts it into spans, with memory for one.
type Scanner struct {
	// Codec is known from the blob's first bytes, since media types are often wrong.
	Codec Codec

	in      input
	decoder io.Reader
	windows io.Writer
	written int64 // to windows

	cuts    []cut // restarts that the returned spans have not reached
	lastCut int64
	offset  int64  // of data
	data    []byte // unpacked, and not yet returned
	err     error
}

type cut struct {
	offset  int64
	restart Restart
}

// NewScanner returns a scanner that writes to windows what a Reader will need besides the table.
func NewScanner(blob io.Reader, windows io.Writer) (*Scanner, error) {
	s := &Scanner{Codec: Plain, in: newInput(blob, 0), windows: windows, lastCut: -windowGap}
	start, _ := s.in.Peek(len(zstdMagic))
	switch magic := string(start); {
	case s.in.source.failed != nil:
		return nil, s.in.source.failed
	case strings.HasPrefix(magic, gzipMagic):
		s.Codec = Gzip
	case magic == zstdMagic, strings.HasSuffix(magic, skippableMagic):
		s.Codec = Zstd
	}
	var err error
	s.decoder, err = newDecoder(s.Codec, s.in, s.consider)
	return s, err
}

func (s *Scanner) consider(offset int64, r Restart, window []byte) {
	if gap := offset - s.lastCut; gap < restartGap || window != nil && gap < windowGap || s.err != nil {
		return
	}
	if window != nil {
		r.Window = s.written
		r.WindowSize, s.err = s.windows.Write(windowPacker.EncodeAll(window, nil))
		s.written += int64(r.WindowSize)
	}
	s.cuts = append(s.cuts, cut{offset, r})
	s.lastCut = offset
}

// Next returns the next span and its content, which is the caller's to keep, or io.EOF.
// The span's Sum is left to the caller, who can work it out on another core.
func (s *Scanner) Next() (Span, []byte, error) {
	span := Span{Offset: s.offset}
	s.data = append(make([]byte, 0, cutSize), s.data...)
	for {
		if len(s.cuts) > 0 && s.cuts[0].offset == s.offset {
			span.Restart = new(s.cuts[0].restart)
			s.cuts = s.cuts[1:]
		}
		span.Size = cutSize
		if len(s.cuts) > 0 {
			span.Size = int(min(cutSize, s.cuts[0].offset-s.offset))
		}
		if len(s.data) >= span.Size || s.err != nil {
			break
		}
		n, err := s.decoder.Read(s.data[len(s.data):min(len(s.data)+128<<10, cutSize)])
		s.data = s.data[:len(s.data)+n]
		if err != nil && s.err == nil {
			s.err = err
			if !errors.Is(err, io.EOF) || s.in.source.failed != nil {
				s.err = s.in.classify(err)
			}
		}
	}
	span.Size = min(span.Size, len(s.data))
	if span.Size == 0 || s.err != nil && !errors.Is(s.err, io.EOF) {
		return Span{}, nil, s.err
	}
	content := s.data[:span.Size:span.Size]
	s.data = s.data[span.Size:]
	s.offset += int64(span.Size)
	span.End = s.in.offset()
	return span, content, nil
}
