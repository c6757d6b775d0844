package imagecache

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"agentenv/imagecache/bounded"
	"agentenv/internal/bucket"
	"agentenv/internal/localrpc"
)

// shareLimit bounds the copying of one layer's index to or from the bucket.
const shareLimit = 5 * time.Minute

// sharedPath matches the files of an image, as paths in the service's folder.
var sharedPath = regexp.MustCompile(`^((local|cache)/(images|layers)/[a-z0-9]{1,64}\.[a-z]+|logins/[a-z0-9]{1,64})$`)

// IsLazy reports whether a stub can stand in for a file of an image: the tar of an imported layer.
func IsLazy(path string) bool {
	return strings.HasPrefix(path, localDir+"/"+layersDir+"/") && strings.HasSuffix(path, dataSuffix)
}

// IsLogin reports whether a file of an image is its login, which alone can change.
func IsLogin(path string) bool { return strings.HasPrefix(path, loginsDir+"/") }

// Export lists the files that another host needs of an image.
func (c *Cache) Export(id string) (paths []string, err error) {
	folder, dir := c.folderOf(id), cacheDir
	if folder == c.local {
		dir = localDir
	}
	index, err := readIndex(folder, id)
	for _, name := range append(imageFiles(id), index.layerFiles()...) {
		paths = append(paths, dir+"/"+name)
	}
	if _, missing := os.Stat(c.loginPath(id)); missing == nil {
		paths = append(paths, loginsDir+"/"+id)
	}
	return paths, err
}

// Shared is an image in the bucket.
type Shared struct {
	ID    string                 `json:"id"`
	Files map[string]bucket.File `json:"files"`
}

// Adopt adds an image from the bucket under a lease. It fetches the indexes that are not here, and no layer.
func (c *Cache) Adopt(ctx context.Context, s Shared, lease string) (Image, error) {
	b := c.bucket()
	if b == nil {
		return Image{}, errNoBucket
	}
	leave, err := c.gates.Enter(ctx, "adopt "+s.ID, 1)
	if err != nil {
		return Image{}, err
	}
	defer leave()
	for _, path := range slices.Sorted(maps.Keys(s.Files)) {
		dir, name, _ := strings.Cut(path, "/")
		folder := map[string]*bounded.Folder{localDir: c.local, cacheDir: c.cached}[dir]
		if !sharedPath.MatchString(path) {
			return Image{}, localrpc.Invalid("an image has no file %.200q", path)
		} else if folder == nil {
			continue
		}
		folder.Hold(name)
		defer folder.Release(name)
		switch {
		case folder.Has(name):
		case IsLazy(path):
			err = folder.Put(name, bounded.Index, s.Files[path].Stub())
		default:
			err = fill(folder, name, func(w io.Writer) error { return b.Download(ctx, w, s.Files[path]) })
		}
		if err != nil {
			return Image{}, err
		}
	}
	image, err := c.lease(lease, s.ID)
	if login, has := s.Files[loginsDir+"/"+s.ID]; has && err == nil {
		err = c.adoptLogin(ctx, b, s.ID, login)
	}
	return image, err
}

func (c *Cache) adoptLogin(ctx context.Context, b *bucket.Bucket, id string, login bucket.File) error {
	if _, err := os.Stat(c.loginPath(id)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	var content bytes.Buffer
	if err := b.Download(ctx, &content, login); err != nil {
		return err
	}
	defer c.dropDevice(id)
	return stateFiles.WriteFile(c.loginPath(id), content.Bytes(), 0o600)
}

func fill(folder *bounded.Folder, name string, write func(io.Writer) error) error {
	draft, err := folder.Create()
	if err != nil {
		return err
	}
	defer draft.Discard()
	if err := write(draft); err != nil {
		return err
	}
	return draft.Commit(name, bounded.Index)
}

// Evict leaves only stubs of imported layers that the bucket has.
func (c *Cache) Evict(files map[string]bucket.File) (err error) {
	for path, file := range files {
		if name := strings.TrimPrefix(path, localDir+"/"); sharedPath.MatchString(path) && IsLazy(path) && c.local.Has(name) {
			err = errors.Join(err, c.local.Put(name, bounded.Index, file.Stub()))
		}
	}
	return err
}

// borrowIndex reports whether another host has streamed a layer, and its index is now here.
func (c *Cache) borrowIndex(ctx context.Context, key string) bool {
	b := c.bucket()
	if b == nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, shareLimit)
	defer cancel()
	for _, name := range layerFiles(key) {
		if fill(c.cached, name, func(w io.Writer) error { return b.CopyTo(ctx, w, bucket.Indexes+filepath.Base(name)) }) != nil {
			return false
		}
	}
	_, err := readListing(c.cached, key)
	return err == nil && c.checkLayer(key) == nil
}

// lendIndex saves other hosts the streaming of a layer. A failure costs only that.
func (c *Cache) lendIndex(ctx context.Context, key string) {
	b := c.bucket()
	if b == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, shareLimit)
	defer cancel()
	for _, name := range slices.Backward(layerFiles(key)) { // the one that borrowIndex asks for first goes last
		if err := lendFile(ctx, b, c.cached.Path(name)); err != nil {
			slog.Warn("cannot share the index of a layer", "error", err)
			return
		}
	}
}

func lendFile(ctx context.Context, b *bucket.Bucket, path string) error {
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
