package imagecache

import (
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/klauspost/compress/zstd"

	"agentenv/imagecache/registry"
)

const mib = 1 << 20

// haystack is a tar with the file "needle" in the middle of noise.
func haystack(t testing.TB, seed byte, size int) []byte {
	return archive(t, layerOf(file("before", noise(seed, size/2)), file("needle", "found"), file("after", noise(seed+100, size/2))))
}

func stargzOf(t testing.TB, tar []byte, options ...estargz.Option) packed {
	built, err := estargz.Build(io.NewSectionReader(bytes.NewReader(tar), 0, int64(len(tar))), append(options, estargz.WithCompressionLevel(0))...)
	if err != nil {
		t.Fatal(err)
	}
	defer built.Close()
	blob, err := io.ReadAll(built)
	if err != nil {
		t.Fatal(err)
	}
	return packed{blob, built.TOCDigest().String()}
}

func TestOnlyWhatIsReadIsFetchedAndOnlyOnce(t *testing.T) {
	w := newWorld(t)
	tree := w.cold(w.push("big", gzipped(haystack(t, 1, 12*mib))))
	var readers sync.WaitGroup
	for range 20 {
		readers.Go(func() { w.expect(tree, "needle", "found") })
	}
	readers.Wait()
	if w.requests.Load() != 1 || w.bytes.Load() > 3*mib {
		t.Errorf("%d requests fetched %d bytes", w.requests.Load(), w.bytes.Load())
	}
	w.expect(tree, "needle", "found")
	if u := w.cache.Usage(); u.Hits == 0 || u.Misses == 0 || u.Hits+u.Misses != 21 {
		t.Errorf("21 reads were counted as %+v", u)
	}
}

func TestASequentialReadMakesFewRequests(t *testing.T) {
	w := newWorld(t)
	tree := w.cold(w.push("big", packed{blob: haystack(t, 1, 48*mib)}))
	w.expect(tree, "before", noise(1, 24*mib))
	if w.requests.Load() > 8 {
		t.Errorf("24 spans took %d requests", w.requests.Load())
	}
}

func TestALayerLargerThanTheCache(t *testing.T) {
	w := newWorld(t)
	w.config.MaxBytes = 6 * mib
	w.configure()
	tree := w.cold(w.push("big", gzipped(haystack(t, 1, 16*mib))))
	w.expect(tree, "after", noise(101, 8*mib))
	if u := w.cache.Usage(); u.Bytes > u.MaxBytes || u.Evictions == 0 || w.bytes.Load() > 12*mib {
		t.Errorf("%d bytes were fetched into %+v", w.bytes.Load(), u)
	}
}

func TestWithoutRangesALayerIsStreamedAgain(t *testing.T) {
	tar := haystack(t, 1, 44*mib)
	encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest))
	for name, blob := range map[string][]byte{"in the registry": tar, "in the layer": encoder.EncodeAll(tar, nil)} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			if name == "in the registry" {
				w.fail(func(_ http.ResponseWriter, r *http.Request) bool { r.Header.Del("Range"); return false })
			}
			tree := w.cold(w.push("big", packed{blob: blob}))
			w.expect(tree, "needle", "found")
			w.expect(tree, "after", noise(101, 22*mib))
			w.expect(tree, "before", noise(1, 22*mib))
			if w.requests.Load() > 3 {
				t.Errorf("it was streamed %d times", w.requests.Load())
			}
		})
	}
}

func TestReadsGoOnWhenTheDiskIsFull(t *testing.T) {
	w := newWorld(t)
	tree := w.cold(w.push("big", gzipped(haystack(t, 1, 4*mib))))
	w.config.MinFreeBytes = 1 << 60
	w.configure()
	if w.expect(tree, "before", noise(1, 2*mib)); w.requests.Load() != 1 {
		t.Errorf("one span took %d requests", w.requests.Load())
	}
	_, err := w.pull(w.small())
	w.refused(err, syscall.ENOSPC, "cache.min_free")
}

func TestEStargzStartsWithoutAPass(t *testing.T) {
	members := layerOf(dir("d"), file("d/empty", ""), file("d/big", noise(1, 3*mib+1)), hardLink("d/link", "d/big"), symlink("s", "d"))
	for i := range 200 {
		members = append(members, file(fmt.Sprint("small", i), noise(byte(i), i*40)))
	}
	for name, options := range map[string][]estargz.Option{
		"a member for each chunk": {estargz.WithChunkSize(700_000)}, "shared members": {estargz.WithMinChunkSize(2 * mib), estargz.WithChunkSize(300_000)},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			layer := stargzOf(t, archive(t, members), options...)
			image, err := w.pull(w.push("lazy", layer))
			if w.must(err); w.bytes.Load() > int64(len(layer.blob)/20) {
				t.Errorf("the pull fetched %d of %d bytes", w.bytes.Load(), len(layer.blob))
			}
			if !maps.Equal(describe(t, treeOf(t, w.cache, image)), describe(t, mount(t, w.cache, members))) {
				t.Error("its tree differs from that of its tar")
			}
		})
	}
}

func TestEStargzWithAForgedTableIsStreamed(t *testing.T) {
	w := newWorld(t)
	layer := stargzOf(t, haystack(t, 1, mib))
	layer.toc = registry.DigestOf(nil)
	image, err := w.pull(w.push("lazy", layer))
	if w.must(err); w.bytes.Load() < mib {
		t.Errorf("the pull fetched only %d bytes", w.bytes.Load())
	}
	w.expect(treeOf(t, w.cache, image), "needle", "found")
}

func TestLayersAreSharedButOnlyWithThoseWhoHaveThem(t *testing.T) {
	w := newWorld(t)
	layer := gzipped(haystack(t, 1, mib))
	w.cold(w.push("first", layer))
	_, err := w.pull(w.push("second", layer, gzipped(archive(t, nil))))
	if w.must(err); w.bytes.Load() > 2000 {
		t.Errorf("the second image fetched %d bytes", w.bytes.Load())
	}
	claimed := w.push("third", layer)
	w.content.Delete("third/blobs/" + registry.DigestOf(layer.blob))
	_, err = w.pull(claimed)
	w.refused(err, fs.ErrNotExist, "does not have it")
}

func TestATagIsResolvedOnce(t *testing.T) {
	w := newWorld(t)
	w.cold(w.small())
	moved := w.push("small", gzipped(archive(t, layerOf(file("a", "2")))))
	kept, err1 := w.pull(moved)
	fresh, err2 := w.cache.Pull(t.Context(), Remote{Reference: moved, Refresh: true}, "lease")
	w.must(err1, err2)
	w.expect(treeOf(t, w.cache, kept), "a", "1")
	w.expect(treeOf(t, w.cache, fresh), "a", "2")
}

func TestWrongBytesAreNeverServed(t *testing.T) {
	w := newWorld(t)
	layer := gzipped(haystack(t, 1, 1000))
	reference, path := w.push("image", layer), "image/blobs/"+registry.DigestOf(layer.blob)
	tree := w.cold(reference)
	w.expect(tree, "needle", "found")

	cached, _ := filepath.Glob(w.cache.folders.cached.Path(spansDir + "/*"))
	data, err := os.ReadFile(cached[0])
	w.must(err, os.WriteFile(cached[0], bytes.Replace(data, []byte("found"), []byte("wrong"), 1), 0))
	w.expect(tree, "needle", "found")

	w.content.Store(path, bytes.Replace(layer.blob, []byte("found"), []byte("wrong"), 1))
	w.chill()
	_, err = fs.ReadFile(tree, "needle")
	w.refused(err, nil, "keeps sending wrong bytes")

	w.must(keepOnly(w.cache), w.cache.Clear(true))
	_, err = w.pull(reference)
	w.refused(err, fs.ErrInvalid, "but the image says")
	if w.must(keepOnly(w.cache), w.cache.Clear(true)); w.cache.Usage().Bytes != 0 {
		t.Errorf("the refused image has left %+v", w.cache.Usage())
	}
}

func TestAPinNeedsNoRegistry(t *testing.T) {
	w := newWorld(t)
	w.config.MaxBytes = 8 * mib
	w.configure()
	reference := w.push("pinned", packed{blob: haystack(t, 1, 4*mib)})
	image, err := w.pull(reference)
	w.chill()
	_, pinErr := w.cache.Pin(t.Context(), Pin{Image: image.ID, Name: reference})
	w.must(err, pinErr)
	w.content.Clear()

	w.cache.Close()
	w.start(w.cache.dir)
	w.must(keepOnly(w.cache), w.cache.Clear(true))
	other, err := w.pull(w.push("other", packed{blob: haystack(t, 2, 16*mib)}))
	w.must(err)
	_, err = w.cache.Pin(t.Context(), Pin{Image: other.ID})
	w.refused(err, fs.ErrInvalid, "60% of cache.max_size")
	tree := w.cold(reference)
	w.expect(tree, "after", noise(101, 2*mib))

	w.must(w.cache.Unpin(reference))
	w.chill()
	_, err = fs.ReadFile(tree, "after")
	if w.refused(err, nil, "the registry does not have it"); !strings.Contains(err.Error(), "pinned@sha256:") {
		t.Errorf("the blob is not named in %v", err)
	}
}
