package imagecache

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"agentenv/imagecache/bounded"
	"agentenv/imagecache/spans"
)

// Checker reads a cache's folder, which may be in use, and changes nothing in it.
type Checker struct {
	dir     string
	folders folders
	devices *devices
	blobs   map[string]error
}

// NewChecker returns a checker of the cache in dir.
func NewChecker(dir string) *Checker {
	folders := folders{local: bounded.Peek(filepath.Join(dir, localDir)), cached: bounded.Peek(filepath.Join(dir, cacheDir))}
	// A checker fetches nothing: it has no span fetcher, and its settings have no bucket.
	chunks := &chunkReader{cached: folders.cached, settings: new(settings)}
	return &Checker{dir: dir, folders: folders, devices: newDevices(folders, newLogins(dir), nil, chunks), blobs: map[string]error{}}
}

// Image reads all that the host has to have of an image. A registry's spans are not part of that.
func (k *Checker) Image(ctx context.Context, id string) error {
	folder := k.folders.local
	if _, err := os.Stat(folder.Path(imageStem(id) + indexSuffix)); err != nil {
		folder = k.folders.cached
	}
	d, err := k.devices.open(folder, id)
	if err != nil {
		return err
	}
	errs := []error{k.blob(ctx, d.metadata)}
	for _, layer := range d.layers {
		switch l := layer.(type) {
		case *blob:
			errs = append(errs, k.blob(ctx, l))
		case *remoteLayer:
			errs = append(errs, checkLayer(k.folders.cached, l.key))
		}
	}
	return errors.Join(errs...)
}

func (k *Checker) blob(ctx context.Context, b *blob) error {
	err, seen := k.blobs[b.path]
	if seen {
		return err
	}
	buf := make([]byte, 1<<20)
	for off := int64(0); off < b.Size && err == nil && ctx.Err() == nil; off += int64(len(buf)) {
		err = b.readAt(ctx, buf[:min(int64(len(buf)), b.Size-off)], off)
	}
	if errors.Is(err, errNoBucket) { // the file is an intact stub, which is all that the host needs
		err = nil
	}
	k.blobs[b.path] = err
	return err
}

// Pins returns the pinned images.
func (k *Checker) Pins() (pins []Pin, err error) {
	stored, err := readPins(k.dir)
	for _, p := range stored {
		pins = append(pins, p.Pin)
	}
	return pins, err
}

// Spans counts the cached spans, and returns the paths of the damaged ones. Those can be deleted at any time, and are then fetched again.
func (k *Checker) Spans(ctx context.Context) (count int, damaged []string) {
	entries, _ := os.ReadDir(k.folders.cached.Path(spansDir)) // there may be no cache yet
	buf := make([]byte, spans.MaxSize)
	for _, entry := range entries {
		name := spansDir + "/" + entry.Name()
		info, err := entry.Info()
		if err == nil && ctx.Err() == nil {
			// The file does not record the span's size, so subtract the magic and one CRC for each checked part.
			rest := int(info.Size()) - len(spanMagic)
			size := min(len(buf), max(1, rest-4*((rest+checkedSize+3)/(checkedSize+4))))
			err = readSpan(k.folders.cached, name, size, buf[:size], 0)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			damaged = append(damaged, k.folders.cached.Path(name))
		}
	}
	return len(entries), damaged
}
