// Package imagemirror is a read-only registry through which Docker in one guest reads the host's image cache.
package imagemirror

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/net/netutil"

	"agentenv/imagecache"
	"agentenv/imagecache/registry"
	"agentenv/internal/keyed"
)

const (
	maxConnections = 16
	maxImages      = 256
	readSize       = 1 << 20
)

// Images is what a mirror can serve.
type Images interface {
	// Open returns an image, which stays until release is called.
	Open(ctx context.Context, reference string) (_ imagecache.Contents, release func(), _ error)
	ReadLayer(ctx context.Context, of imagecache.LayerOf, p []byte, off int64) error
}

// Mirror serves layers uncompressed, so its manifests are its own, and their digests are not those that a registry has.
type Mirror struct {
	images Images
	report func(error)
	cancel context.CancelFunc
	done   chan struct{}
	// resolving is locked by reference.
	resolving keyed.Locks

	mu sync.Mutex
	// indexes has the digest that each reference was resolved to, which then stays. The other maps are by digest.
	indexes   map[string]string
	documents map[string]document
	layers    map[string]servedLayer
	releases  []func()
	closed    bool
}

type document struct {
	kind types.MediaType
	data []byte
}

type servedLayer struct {
	imagecache.LayerOf
	size int64
}

// Serve answers a guest's connections until Close, or until the listener fails. report is told why an image cannot be had.
func Serve(l net.Listener, images Images, report func(error)) *Mirror {
	ctx, cancel := context.WithCancel(context.Background())
	m := &Mirror{
		images: images, report: report, cancel: cancel, done: make(chan struct{}),
		indexes: map[string]string{}, documents: map[string]document{}, layers: map[string]servedLayer{},
	}
	server := &http.Server{
		Handler: m, BaseContext: func(net.Listener) context.Context { return ctx },
		ReadHeaderTimeout: time.Minute, IdleTimeout: time.Minute, MaxHeaderBytes: 16 << 10,
		ErrorLog: slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
	}
	go func() {
		defer close(m.done)
		context.AfterFunc(ctx, func() { _ = server.Close() })
		_ = server.Serve(netutil.LimitListener(l, maxConnections))
		cancel()
		m.mu.Lock()
		defer m.mu.Unlock()
		m.closed = true
		for _, release := range m.releases {
			release()
		}
	}()
	return m
}

// Close ends the mirror, and lets go of its images.
func (m *Mirror) Close() {
	m.cancel()
	<-m.done
}

// Done is closed once the mirror has ended.
func (m *Mirror) Done() <-chan struct{} { return m.done }

var registryPath = regexp.MustCompile(`^/v2/(.+)/(manifests|blobs)/([^/]+)$`)

func (m *Mirror) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	parts := registryPath.FindStringSubmatch(r.URL.Path)
	switch {
	case r.Method != http.MethodGet && r.Method != http.MethodHead:
		refusePull(w, http.StatusMethodNotAllowed, "UNSUPPORTED", errors.New("this registry is read-only"))
	case r.URL.Path == "/v2/":
		w.WriteHeader(http.StatusOK)
	case parts == nil:
		refusePull(w, http.StatusNotFound, "UNSUPPORTED", errors.New("this registry has only manifests and blobs"))
	case parts[2] == "blobs" || strings.HasPrefix(parts[3], "sha256:"):
		m.serveDigest(w, r, parts[3])
	default:
		reference := originalReference(parts[1], parts[3])
		digest, err := m.resolve(r.Context(), reference)
		if err != nil {
			if r.Context().Err() == nil {
				m.report(err)
			}
			// Any other status would have Docker ask again.
			refusePull(w, http.StatusNotFound, "MANIFEST_UNKNOWN", err)
			return
		}
		m.serveDigest(w, r, digest)
	}
}

func refusePull(w http.ResponseWriter, status int, code string, err error) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]any{"errors": []map[string]string{{"code": code, "message": err.Error()}}})
}

// serveDigest has only what this mirror has resolved, so naming a digest is not enough to read another team's layer.
func (m *Mirror) serveDigest(w http.ResponseWriter, r *http.Request, digest string) {
	m.mu.Lock()
	doc, isDocument := m.documents[digest]
	layer, isLayer := m.layers[digest]
	m.mu.Unlock()
	if !isDocument && !isLayer {
		refusePull(w, http.StatusNotFound, "BLOB_UNKNOWN", errors.New("no image that was asked for by its name has that digest"))
		return
	}
	w.Header().Set("Docker-Content-Digest", digest)
	if isDocument {
		w.Header().Set("Content-Type", string(doc.kind))
		w.Header().Set("Content-Length", strconv.Itoa(len(doc.data)))
		_, _ = w.Write(doc.data)
		return
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	http.ServeContent(w, r, "", time.Time{}, io.NewSectionReader(m.layerReader(r.Context(), layer), 0, layer.size))
}

// layerReader reads ahead, since each read is a call to the image service.
func (m *Mirror) layerReader(ctx context.Context, layer servedLayer) imagecache.ReaderAt {
	var buffer []byte
	var at int64
	return func(p []byte, off int64) error {
		if off < at || off+int64(len(p)) > at+int64(len(buffer)) {
			next := make([]byte, min(int64(max(readSize, len(p))), layer.size-off))
			if err := m.images.ReadLayer(ctx, layer.LayerOf, next, off); err != nil {
				if ctx.Err() == nil {
					m.report(err)
				}
				return err
			}
			buffer, at = next, off
		}
		copy(p, buffer[off-at:])
		return nil
	}
}

// resolve returns the digest of the index that the mirror has for a reference.
func (m *Mirror) resolve(ctx context.Context, reference string) (string, error) {
	unlock, err := m.resolving.Lock(ctx, reference)
	if err != nil {
		return "", err
	}
	defer unlock()
	m.mu.Lock()
	digest, count := m.indexes[reference], len(m.indexes)
	m.mu.Unlock()
	if digest != "" {
		return digest, nil
	} else if count >= maxImages {
		return "", fmt.Errorf("more than %d images were asked for", maxImages)
	}
	contents, release, err := m.images.Open(ctx, reference)
	if err != nil {
		return "", err
	}
	return m.add(reference, contents, release), nil
}

// add returns the digest of an image's index. The index makes Docker refuse any other platform.
func (m *Mirror) add(reference string, contents imagecache.Contents, release func()) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		release()
	}
	m.releases = append(m.releases, release)
	config := v1.ConfigFile{OS: registry.Platform.OS, Architecture: registry.Platform.Architecture, Config: contents.Config, RootFS: v1.RootFS{Type: "layers", DiffIDs: []v1.Hash{}}}
	manifest := v1.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Layers: []v1.Descriptor{}}
	for n, layer := range contents.Layers {
		digest := v1.Hash{Algorithm: "sha256", Hex: layer.DiffID}
		m.layers[digest.String()] = servedLayer{imagecache.LayerOf{Image: contents.Image.ID, N: n}, layer.Size}
		config.RootFS.DiffIDs = append(config.RootFS.DiffIDs, digest)
		manifest.Layers = append(manifest.Layers, v1.Descriptor{MediaType: types.OCIUncompressedLayer, Size: layer.Size, Digest: digest})
	}
	manifest.Config = m.addDocumentLocked(types.OCIConfigJSON, config)
	only := m.addDocumentLocked(types.OCIManifestSchema1, manifest)
	only.Platform = &registry.Platform
	index := m.addDocumentLocked(types.OCIImageIndex, v1.IndexManifest{SchemaVersion: 2, MediaType: types.OCIImageIndex, Manifests: []v1.Descriptor{only}})
	m.indexes[reference] = index.Digest.String()
	return index.Digest.String()
}

func (m *Mirror) addDocumentLocked(kind types.MediaType, body any) v1.Descriptor {
	data, _ := json.Marshal(body) // these types have nothing that could fail
	digest, _ := v1.NewHash(registry.DigestOf(data))
	m.documents[digest.String()] = document{kind, data}
	return v1.Descriptor{MediaType: kind, Size: int64(len(data)), Digest: digest}
}

// KnownLayer returns where the image cache has a layer that the mirror serves.
func (m *Mirror) KnownLayer(diffID v1.Hash) (imagecache.LayerOf, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	layer, found := m.layers[diffID.String()]
	return layer.LayerOf, found
}
