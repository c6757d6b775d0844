package spans

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/klauspost/compress/zstd"
)

// mixed has noise, zeros and repeats, so that a compressor uses every kind of block and refers far back.
func mixed(seed uint64, size int) []byte {
	r := rand.New(rand.NewPCG(seed, 0))
	var data []byte
	for len(data) < size {
		switch n := 1 + r.IntN(1<<r.IntN(18)); {
		case r.IntN(4) == 0:
			data = append(data, make([]byte, n)...)
		case r.IntN(2) == 0 && len(data) > 0:
			from := len(data) - 1 - r.IntN(min(len(data), windowSize))
			data = append(data, data[from:min(from+n, len(data))]...)
		default:
			noise := make([]byte, n)
			_, _ = rand.NewChaCha8([32]byte{byte(r.Uint32()), byte(r.Uint32()), byte(r.Uint32())}).Read(noise)
			data = append(data, noise...)
		}
	}
	return data[:size]
}

func gzipped(level int) func([]byte) []byte {
	return func(data []byte) []byte {
		var out bytes.Buffer
		w, _ := gzip.NewWriterLevel(&out, level)
		w.Name, w.Comment, w.Extra = "name", "comment", []byte("extra")
		_, _ = w.Write(data)
		_ = w.Close()
		return out.Bytes()
	}
}

func zstdFrame(data []byte) []byte {
	w, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1))
	return append([]byte("\x50"+skippableMagic+"\x02\x00\x00\x00hi"), w.EncodeAll(data, nil)...)
}

func inParts(pack func([]byte) []byte) func([]byte) []byte {
	return func(data []byte) (blob []byte) {
		for part := range slices.Chunk(data, 700_001) {
			blob = slices.Concat(blob, pack(part), pack(nil))
		}
		return blob
	}
}

func scan(blob io.Reader) (table Table, windows, content []byte, err error) {
	var written bytes.Buffer
	s, err := NewScanner(blob, &written)
	for err == nil && len(content) < 64<<20 {
		var span Span
		var data []byte
		if span, data, err = s.Next(); err == nil {
			span.Sum = new(sha256.Sum256(data))[:]
			table.Codec, table.Spans, content = s.Codec, append(table.Spans, span), append(content, data...)
		}
	}
	return table, written.Bytes(), content, err
}

// fetch gives the reader exactly the range that the table asks for.
func fetch(table Table, blob, windows []byte, i int) (data []byte, err error) {
	first := table.Start(i)
	ranged := io.NewSectionReader(bytes.NewReader(blob), table.Spans[first].Restart.At, table.Spans[i].End-table.Spans[first].Restart.At)
	r, err := table.NewReader(ranged, first, bytes.NewReader(windows))
	for ; first <= i && err == nil; first++ {
		data, err = r.Next()
	}
	return data, err
}

func TestEverySpanComesFromItsOwnRange(t *testing.T) {
	for seed, c := range []struct {
		name     string
		pack     func([]byte) []byte
		restarts int // at least
	}{
		{"plain", func(data []byte) []byte { return data }, 6},
		{"gzip", gzipped(gzip.BestSpeed), 3},
		{"gzip without compression", gzipped(gzip.NoCompression), 3},
		{"gzip members", inParts(gzipped(2)), 4},
		{"one zstd frame", zstdFrame, 1},
		{"zstd frames", inParts(zstdFrame), 4},
	} {
		t.Run(c.name, func(t *testing.T) {
			want := mixed(uint64(seed), 6<<20)
			blob := c.pack(want)
			table, windows, content, err := scan(iotest.HalfReader(bytes.NewReader(blob)))
			if !errors.Is(err, io.EOF) || !bytes.Equal(content, want) || table.Check() != nil {
				t.Fatalf("the scan gave %d bytes: %v, %v", len(content), err, table.Check())
			}
			for i, span := range table.Spans {
				if span.Restart != nil {
					c.restarts--
				}
				if data, err := fetch(table, blob, windows, i); !bytes.Equal(data, want[span.Offset:][:span.Size]) {
					t.Errorf("span %d differs: %v", i, err)
				}
			}
			if c.restarts > 0 || len(windows) > len(want)/50 {
				t.Errorf("%d restarts are missing, and the windows take %d bytes", c.restarts, len(windows))
			}
			last := len(table.Spans) - 1
			blob[(table.Spans[last-1].End+table.Spans[last].End)/2]++
			if _, err := fetch(table, blob, windows, last); !errors.Is(err, ErrMalformed) {
				t.Errorf("a changed byte gave %v", err)
			}
		})
	}
}

func TestABrokenBlobIsToldFromABrokenConnection(t *testing.T) {
	broken := errors.New("broken")
	for _, blob := range [][]byte{gzipped(1)(mixed(0, 50_000)), zstdFrame(mixed(0, 50_000))} {
		for _, size := range []int{12, len(blob) / 2, len(blob) - 1} {
			if _, _, _, err := scan(bytes.NewReader(blob[:size])); !errors.Is(err, ErrMalformed) {
				t.Errorf("%d of %d bytes gave %v", size, len(blob), err)
			}
			if _, _, _, err := scan(io.MultiReader(bytes.NewReader(blob[:size]), iotest.ErrReader(broken))); !errors.Is(err, broken) {
				t.Errorf("a break after %d of %d bytes gave %v", size, len(blob), err)
			}
		}
	}
}

func TestEndlessEmptyBlocksAreRefused(t *testing.T) {
	blob := append([]byte(gzipMagic+"\x00\x00\x00\x00\x00\x00\x00"), bytes.Repeat([]byte("\x00\x00\x00\xff\xff"), 1<<20)...)
	if _, _, _, err := scan(bytes.NewReader(blob)); !errors.Is(err, errBlocks) {
		t.Errorf("got %v", err)
	}
}

func FuzzScan(f *testing.F) {
	for _, pack := range []func([]byte) []byte{gzipped(0), gzipped(6), inParts(gzipped(1)), zstdFrame, inParts(zstdFrame)} {
		f.Add(pack(mixed(1, 300)))
	}
	f.Fuzz(func(t *testing.T, blob []byte) {
		table, windows, _, err := scan(bytes.NewReader(blob))
		if !errors.Is(err, io.EOF) || table.Spans == nil {
			return
		}
		if err := table.Check(); err != nil {
			t.Fatal(err)
		}
		if _, err := fetch(table, blob, windows, len(table.Spans)-1); err != nil {
			t.Errorf("what was scanned cannot be fetched: %v", err)
		}
	})
}

func FuzzTable(f *testing.F) {
	content := mixed(1, 300)
	blob := gzipped(1)(content)
	var chunks Chunker
	_, _ = chunks.Add(Piece{Skip: 100, Size: 200}, new(sha256.Sum256(content[100:]))[:])
	chunked, _ := chunks.Table(int64(len(blob)))
	scanned, _, _, _ := scan(bytes.NewReader(blob))
	for _, table := range []Table{scanned, chunked} {
		text, _ := json.Marshal(table)
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var table Table
		if json.Unmarshal(text, &table) != nil || table.Check() != nil || table.Size() == 0 {
			return
		}
		if data, err := fetch(table, blob, nil, table.Find(table.Size()-1)); err == nil && !bytes.Contains(content, data) && !bytes.Contains(blob, data) {
			t.Errorf("got bytes that the blob does not have")
		}
	})
}
