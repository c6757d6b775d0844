package imagecache

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"log/slog"
	"os"

	"github.com/containerd/stargz-snapshotter/estargz"
	v1 "github.com/google/go-containerregistry/pkg/v1"

	"agentenv/imagecache/bounded"
	"agentenv/imagecache/registry"
	"agentenv/imagecache/spans"
	"agentenv/internal/keyed"
	"agentenv/internal/localrpc"
)

// maxScans bounds the layers that are streamed from one registry at once.
const maxScans = 4

// layerTable is what reading a registry's layer needs.
type layerTable struct {
	Digest string `json:"digest"`
	spans.Table
}

func readTable(cached *bounded.Folder, key string) (table layerTable, err error) {
	path := cached.Path(layerStem(key) + tableSuffix)
	if err := readDocument(path, &table); err != nil {
		return table, err
	}
	if _, malformed := v1.NewHash(table.Digest); malformed != nil || table.Check() != nil {
		return table, fmt.Errorf("%s is damaged: %w", path, errors.Join(malformed, table.Check()))
	}
	return table, nil
}

// checkLayer verifies the table and the windows of a registry's layer.
func checkLayer(cached *bounded.Folder, key string) error {
	table, err := readTable(cached, key)
	if err != nil {
		return err
	}
	path := cached.Path(layerStem(key) + windowsSuffix)
	windows, err := os.Open(path)
	if err != nil {
		return err
	}
	defer windows.Close()
	if err := table.CheckWindows(windows); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// layerSource is a layer that a manifest lists.
type layerSource struct {
	repo        registry.Repository
	digest, toc string
	size        int64
	// A layer has one key when it is streamed, and another when it is indexed from its table of contents. Both include
	// the registry, since a different registry could claim any digest and must prove it by sending the blob.
	streamKey, tocKey string
}

func newLayerSource(repo registry.Repository, d v1.Descriptor) layerSource {
	l := layerSource{repo: repo, digest: d.Digest.String(), toc: d.Annotations[estargz.TOCJSONDigestAnnotation], size: d.Size}
	l.streamKey = hashOf(repo.Tenant, repo.RegistryStr(), l.digest)
	l.tocKey = hashOf(repo.Tenant, repo.RegistryStr(), l.digest, l.toc)
	return l
}

func layerFiles(key string) []string {
	return filesOf(layerStem(key), indexSuffix, tableSuffix, windowsSuffix)
}

func (l layerSource) files() []string {
	return append(layerFiles(l.streamKey), layerFiles(l.tocKey)...)
}

// layerIndexer makes the index of a registry's layer: its listing, its table of spans and their windows.
type layerIndexer struct {
	cached   *bounded.Folder
	settings *settings
	// layers is locked by streamKey, so that two pulls do not scan the same layer.
	layers keyed.Locks
	// scanLimits bounds the scans by registry, so that one that stalls holds up no other.
	scanLimits keyed.Locks
}

// index indexes a layer unless that has been done, and returns the key of its index.
func (x *layerIndexer) index(ctx context.Context, l layerSource) (string, error) {
	leave, err := x.layers.Lock(ctx, l.streamKey)
	if err != nil {
		return "", err
	}
	defer leave()
	client := x.settings.registries()
	for _, key := range []string{l.tocKey, l.streamKey} {
		if x.cached.Has(layerFiles(key)...) && checkLayer(x.cached, key) == nil {
			// Naming a digest must not be enough to read another repository's layer.
			return key, client.Confirm(ctx, l.repo, l.digest)
		}
	}
	if x.downloadIndex(ctx, l.streamKey) {
		return l.streamKey, client.Confirm(ctx, l.repo, l.digest)
	}
	leaveRegistry, err := x.scanLimits.Enter(ctx, l.repo.RegistryStr(), maxScans)
	if err != nil {
		return "", err
	}
	defer leaveRegistry()
	if l.toc != "" {
		err := x.indexFromTOC(ctx, l)
		if !errors.Is(err, errUnusableTOC) {
			return l.tocKey, err
		}
		slog.Warn("streaming an eStargz layer whole", "layer", l.digest, "error", err)
	}
	err = x.scanLayer(ctx, l)
	if errors.Is(err, spans.ErrMalformed) {
		err = localrpc.Invalid("%v", err)
	} else if err == nil {
		x.uploadIndex(ctx, l.streamKey)
	}
	return l.streamKey, err
}

// storeLayer keeps a layer's index. Making one again gives the same windows, so a reader of the old table is not disturbed.
func (x *layerIndexer) storeLayer(key string, windows *bounded.Draft, table layerTable, entries listing) error {
	stem := layerStem(key)
	if err := windows.Commit(stem+windowsSuffix, bounded.Index); err != nil {
		return err
	}
	if err := putDocument(x.cached, stem+tableSuffix, table); err != nil {
		return err
	}
	return putDocument(x.cached, stem+indexSuffix, entries)
}

// scanLayer streams a layer once. One goroutine unpacks it, while this one hashes and lists it.
func (x *layerIndexer) scanLayer(ctx context.Context, l layerSource) error {
	windows, err := x.cached.Create()
	if err != nil {
		return err
	}
	defer windows.Discard()
	ctx, cancel := context.WithCancel(ctx)
	cut := make(chan scanned, 1)
	stream := &unpacked{tenant: l.repo.Tenant, cached: x.cached, spans: cut, packed: l.size, diffID: sha256.New(), table: layerTable{Digest: l.digest}}
	go func() {
		defer close(cut)
		stream.table.Codec, stream.end = x.cutLayer(ctx, l, windows, cut)
	}()
	entries, err := readEntries(ctx, stream, &stream.offset)
	cancel()
	for range cut { // waits for the goroutine
	}
	if err != nil {
		return err
	}
	return x.storeLayer(l.streamKey, windows, stream.table, listing{hex.EncodeToString(stream.diffID.Sum(nil)), entries})
}

type scanned struct {
	span spans.Span
	data []byte
}

// cutLayer downloads a blob and sends its spans to out. It returns io.EOF if it reached the end and the digest is right.
func (x *layerIndexer) cutLayer(ctx context.Context, l layerSource, windows io.Writer, out chan<- scanned) (spans.Codec, error) {
	blob := x.settings.registries().Open(ctx, l.repo, l.digest, 0, l.size)
	sum := sha256.New()
	defer blob.Close()
	scanner, err := spans.NewScanner(io.TeeReader(blob, sum), windows)
	if err != nil {
		return "", err
	}
	for err == nil {
		var next scanned
		if next.span, next.data, err = scanner.Next(); err == nil {
			out <- next
			err = ctx.Err()
		}
	}
	if got := "sha256:" + hex.EncodeToString(sum.Sum(nil)); errors.Is(err, io.EOF) && got != l.digest {
		err = localrpc.Invalid("its blob has digest %s, but the image says %s", got, l.digest)
	}
	return scanner.Codec, err
}

// unpacked reads the spans of a scan as one stream, and on the way makes their table and offers them to the cache.
type unpacked struct {
	tenant string
	cached *bounded.Folder
	spans  <-chan scanned
	end    error // set before spans is closed
	packed int64

	table  layerTable
	diffID hash.Hash
	offset int64
	rest   []byte
}

func (u *unpacked) Read(p []byte) (int, error) {
	if len(u.rest) == 0 {
		next, ok := <-u.spans
		if !ok {
			return 0, u.end
		}
		if err := checkUnpacked(u.offset+int64(len(next.data)), u.packed); err != nil {
			return 0, err
		}
		sum := sha256.Sum256(next.data)
		next.span.Sum = sum[:]
		u.diffID.Write(next.data)
		u.table.Spans = append(u.table.Spans, next.span)
		u.rest = next.data
		_ = putSpan(u.cached, spanFile(u.tenant, &next.span), next.data) // one that has no room is fetched when it is read
	}
	n := copy(p, u.rest)
	u.rest = u.rest[n:]
	u.offset += int64(n)
	return n, nil
}
