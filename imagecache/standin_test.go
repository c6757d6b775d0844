package imagecache

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/klauspost/compress/gzip"

	"agentenv/imagecache/registry"
	"agentenv/internal/ids"
)

// standIn is a registry that counts what it sends, and whose faults a test chooses.
type standIn struct {
	*httptest.Server
	host    string
	content sync.Map // by path below /v2/
	// fault, if set, sees each request first, and reports whether it has answered it.
	fault           atomic.Pointer[func(http.ResponseWriter, *http.Request) bool]
	requests, bytes atomic.Int64 // for blobs
}

func newStandIn(t *testing.T, start func(http.Handler) *httptest.Server) *standIn {
	s := new(standIn)
	s.Server = start(s)
	s.host = s.Listener.Addr().String()
	t.Cleanup(func() { s.CloseClientConnections(); s.Close() })
	return s
}

func (s *standIn) fail(fault func(http.ResponseWriter, *http.Request) bool) { s.fault.Store(&fault) }

type countingWriter struct {
	http.ResponseWriter
	count *atomic.Int64
}

func (w countingWriter) Write(p []byte) (int, error) {
	w.count.Add(int64(len(p)))
	return w.ResponseWriter.Write(p)
}

func (s *standIn) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if fault := s.fault.Load(); fault != nil && (*fault)(w, r) || r.URL.Path == "/v2/" {
		return
	}
	s.serve(w, r)
}

func (s *standIn) serve(w http.ResponseWriter, r *http.Request) {
	data, ok := s.content.Load(strings.TrimPrefix(r.URL.Path, "/v2/"))
	if !ok {
		http.NotFound(w, r)
		return
	}
	if path.Base(path.Dir(r.URL.Path)) == "blobs" {
		s.requests.Add(1)
		w = countingWriter{w, &s.bytes}
	}
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(data.([]byte)))
}

// packed is a layer's blob, with the digest of its table of contents if it has one.
type packed struct {
	blob []byte
	toc  string
}

// push stores an image under the tag 1, and returns its reference.
func (s *standIn) push(repository string, layers ...packed) string {
	describe := func(p packed) any {
		s.content.Store(repository+"/blobs/"+registry.DigestOf(p.blob), p.blob)
		return map[string]any{
			"digest": registry.DigestOf(p.blob), "size": len(p.blob), "annotations": map[string]string{"containerd.io/snapshot/stargz/toc.digest": p.toc},
		}
	}
	var described []any
	for _, layer := range layers {
		described = append(described, describe(layer))
	}
	manifest, _ := json.Marshal(map[string]any{"schemaVersion": 2, "config": describe(packed{blob: []byte("{}")}), "layers": described})
	s.content.Store(repository+"/manifests/1", manifest)
	return s.host + "/" + repository + ":1"
}

func noise(seed byte, size int) string {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return string(data)
}

func gzipped(data []byte) packed {
	var out bytes.Buffer
	w, _ := gzip.NewWriterLevel(&out, gzip.NoCompression) // quick under the race detector
	_, _ = w.Write(data)
	_ = w.Close()
	return packed{blob: out.Bytes()}
}

// world is a cache and a registry.
type world struct {
	*testing.T
	*standIn
	cache  *Cache
	config Config
	login  atomic.Pointer[authn.AuthConfig] // the host's
}

func newWorld(t *testing.T) *world {
	t.Parallel()
	w := &world{T: t, standIn: newStandIn(t, httptest.NewServer)}
	w.config = Config{MaxBytes: 1 << 30, Registries: registry.Config{PlainHTTP: []string{"127.0.0.1"}, Outage: time.Minute}}
	w.start(t.TempDir())
	return w
}

func (w *world) start(dir string) {
	w.cache = openCache(w.T, dir)
	w.configure()
	go func(ctx context.Context, k *keychain) {
		for q, err := k.poll(ctx, loginReply{}); err == nil; {
			q, err = k.poll(ctx, loginReply{ID: q.ID, Login: w.login.Load()})
		}
	}(w.Context(), w.cache.keychain)
}

func (w *world) configure() { w.must(w.cache.Configure(w.config)) }

func (w *world) must(errs ...error) {
	w.Helper()
	if err := errors.Join(errs...); err != nil {
		w.Fatal(err)
	}
}

func (w *world) pull(reference string) (Image, error) {
	return w.cache.Pull(w.Context(), Remote{Reference: reference}, ids.New())
}

// cold returns the files of an image that is indexed and has no span cached.
func (w *world) cold(reference string) fs.FS {
	w.Helper()
	image, err := w.pull(reference)
	w.must(err)
	w.chill()
	return treeOf(w.T, w.cache, image)
}

func (w *world) chill() {
	w.must(w.cache.Clear(false))
	w.requests.Store(0)
	w.bytes.Store(0)
}

func (w *world) expect(tree fs.FS, name, content string) {
	w.Helper()
	if got, err := fs.ReadFile(tree, name); string(got) != content {
		w.Errorf("%s has %d bytes that differ from the %d expected: %v", name, len(got), len(content), err)
	}
}

func (w *world) refused(err, kind error, words string) {
	w.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), words) {
		w.Errorf("got %v, want %v about %q", err, kind, words)
	}
}

// small pushes an image whose file "a" has the content "1".
func (w *world) small() string { return w.push("small", gzipped(archive(w, layerOf(file("a", "1"))))) }
