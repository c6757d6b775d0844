package imagecache

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/json"
	"io"
	"io/fs"
	"testing"

	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/erofs/go-erofs"
)

func sample(t testing.TB) []byte {
	return archive(t, layerOf(dir("d"), file("d/a", "content"), hardLink("b", "d/a"), symlink("s", "d"), file("s/c", "more"), file("d/.wh.x", "")))
}

// inMemory is a layer that fails a test which reads outside it.
type inMemory []byte

func (m inMemory) size() int64 { return int64(len(m)) }

func (m inMemory) readAt(_ context.Context, p []byte, off int64) error {
	copy(p, m[off:][:len(p)])
	return nil
}

// FuzzLayer checks that whatever is accepted becomes a filesystem that another implementation can walk.
func FuzzLayer(f *testing.F) {
	f.Add(sample(f))
	f.Fuzz(func(t *testing.T, data []byte) {
		w := &bombGuard{ReadCloser: io.NopCloser(bytes.NewReader(data))}
		entries, err := readEntries(t.Context(), w, &w.size)
		merged := newTree()
		if err != nil || merged.apply(0, entries) != nil {
			return
		}
		metadata, extents, err := layOut(merged)
		if err != nil {
			return
		}
		if err := (&device{extents: extents, metadata: &blob{Size: int64(len(metadata))}, layers: []content{inMemory(data)}}).check(); err != nil {
			t.Fatal(err)
		}
		tree, err := erofs.Open(bytes.NewReader(metadata))
		if err == nil {
			_, err = fs.ReadDir(tree, ".")
		}
		if err != nil {
			t.Error(err)
		}
	})
}

func FuzzTableOfContents(f *testing.F) {
	layer := stargzOf(f, sample(f), estargz.WithChunkSize(4))
	var gzip estargz.GzipDecompressor
	_, at, _, _ := gzip.ParseFooter(layer.blob[len(layer.blob)-estargz.FooterSize:])
	toc, _, _ := gzip.ParseTOC(bytes.NewReader(layer.blob[at:]))
	text, _ := json.Marshal(toc)
	f.Add(text)
	f.Fuzz(func(t *testing.T, text []byte) {
		entries, table, err := parseTOC(bytes.NewReader(text), at)
		for _, e := range entries {
			if err == nil && e.Type == tar.TypeReg && (e.Size < 0 || e.Offset+e.Size > table.Size()) {
				t.Errorf("%q lies outside its layer", e.Path)
			}
		}
	})
}

func FuzzExtents(f *testing.F) {
	f.Add(`{"version": 1, "body": [{"a": 4096, "l": 0, "o": 512, "s": 7}, {"a": 8192, "l": 0, "o": 1536, "s": 4}]}`)
	layer := inMemory(sample(f))
	f.Fuzz(func(t *testing.T, text string) {
		d := &device{metadata: new(blob), layers: []content{layer, layer[:100]}}
		if decodeDocument("extents", packer.EncodeAll([]byte(text), nil), &d.extents) != nil || d.check() != nil {
			return
		}
		for _, e := range d.extents {
			p := make([]byte, 3*blockSize)
			if err := d.readAt(t.Context(), p, e.At); err != nil || p[0] != layer[e.Offset] {
				t.Errorf("the file at %d has the wrong content: %v", e.At, err)
			}
		}
	})
}
