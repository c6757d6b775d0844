package imagecache

import (
	"context"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

	"agentenv/internal/bucket"
)

// shareTimeout bounds the copying of one layer's index to or from the bucket.
const shareTimeout = 5 * time.Minute

// downloadIndex copies from the bucket the index that another host has made of a layer, and reports whether that worked.
func (x *layerIndexer) downloadIndex(ctx context.Context, key string) bool {
	b := x.settings.bucket()
	if b == nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, shareTimeout)
	defer cancel()
	for _, name := range layerFiles(key) {
		if fill(x.cached, name, func(w io.Writer) error { return b.CopyTo(ctx, w, bucket.Indexes+filepath.Base(name)) }) != nil {
			return false
		}
	}
	_, err := readListing(x.cached, key)
	return err == nil && checkLayer(x.cached, key) == nil
}

// uploadIndex copies a layer's index to the bucket, so that other hosts need not scan the layer. A failure is only logged.
func (x *layerIndexer) uploadIndex(ctx context.Context, key string) {
	b := x.settings.bucket()
	if b == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, shareTimeout)
	defer cancel()
	for _, name := range slices.Backward(layerFiles(key)) { // in reverse, so that a host which finds the first file finds them all
		if err := uploadFile(ctx, b, x.cached.Path(name)); err != nil {
			slog.Warn("cannot share the index of a layer", "error", err)
			return
		}
	}
}

func uploadFile(ctx context.Context, b *bucket.Bucket, path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	return b.CopyFrom(ctx, bucket.Indexes+filepath.Base(path), f, info.Size())
}
