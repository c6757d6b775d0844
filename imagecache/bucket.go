package imagecache

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"agentenv/imagecache/bounded"
	"agentenv/internal/bucket"
	"agentenv/internal/keyed"
	"agentenv/internal/localrpc"
)

// sharedPath matches the files of an image, as paths in the service's folder.
var sharedPath = regexp.MustCompile(`^((local|cache)/(images|layers)/[a-z0-9]{1,64}\.[a-z]+|logins/[a-z0-9]{1,64})$`)

// CanBeStub reports whether a stub can stand in for a file of an image: the tar of an imported layer.
func CanBeStub(path string) bool {
	return strings.HasPrefix(path, localDir+"/"+layersDir+"/") && strings.HasSuffix(path, dataSuffix)
}

// IsLogin reports whether a file of an image is its login, the only one of its files that can change.
func IsLogin(path string) bool { return strings.HasPrefix(path, loginsDir+"/") }

// bucketImages moves images between this host and the bucket. The API service does the uploading, from the files that export lists.
type bucketImages struct {
	folders  folders
	logins   logins
	holds    *holds
	devices  *devices
	settings *settings
	adopting keyed.Locks // by image
}

func (bi *bucketImages) export(id string) (paths []string, err error) {
	folder := bi.folders.of(id)
	dir := cacheDir
	if folder == bi.folders.local {
		dir = localDir
	}
	index, err := readIndex(folder, id)
	for _, name := range append(imageFiles(id), index.layerFiles()...) {
		paths = append(paths, dir+"/"+name)
	}
	if _, err := os.Stat(bi.logins.path(id)); err == nil {
		paths = append(paths, loginsDir+"/"+id)
	}
	return paths, err
}

// Shared is an image in the bucket.
type Shared struct {
	ID    string                 `json:"id"`
	Files map[string]bucket.File `json:"files"`
}

func (bi *bucketImages) adopt(ctx context.Context, s Shared, lease string) (Image, error) {
	b := bi.settings.bucket()
	if b == nil {
		return Image{}, errNoBucket
	}
	leave, err := bi.adopting.Lock(ctx, s.ID)
	if err != nil {
		return Image{}, err
	}
	defer leave()
	for _, path := range slices.Sorted(maps.Keys(s.Files)) {
		if !sharedPath.MatchString(path) {
			return Image{}, localrpc.Invalid("an image has no file %.200q", path)
		}
		if IsLogin(path) {
			continue
		}
		dir, name, _ := strings.Cut(path, "/")
		folder := bi.folders.cached
		if dir == localDir {
			folder = bi.folders.local
		}
		folder.Hold(name)
		defer folder.Release(name)
		switch {
		case folder.Has(name):
		case CanBeStub(path):
			err = folder.Put(name, bounded.Index, s.Files[path].Stub())
		default:
			err = fill(folder, name, func(w io.Writer) error { return b.Download(ctx, w, s.Files[path]) })
		}
		if err != nil {
			return Image{}, err
		}
	}
	image, err := bi.holds.lease(lease, s.ID)
	if login, has := s.Files[loginsDir+"/"+s.ID]; has && err == nil {
		err = bi.adoptLogin(ctx, b, s.ID, login)
	}
	return image, err
}

func (bi *bucketImages) adoptLogin(ctx context.Context, b *bucket.Bucket, id string, login bucket.File) error {
	if _, err := os.Stat(bi.logins.path(id)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	var content bytes.Buffer
	if err := b.Download(ctx, &content, login); err != nil {
		return err
	}
	defer bi.devices.drop(id)
	return stateFiles.WriteFile(bi.logins.path(id), content.Bytes(), 0o600)
}

// fill stores what write produces as an Index file.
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

func (bi *bucketImages) evict(files map[string]bucket.File) (err error) {
	for path, file := range files {
		name := strings.TrimPrefix(path, localDir+"/")
		if sharedPath.MatchString(path) && CanBeStub(path) && bi.folders.local.Has(name) {
			err = errors.Join(err, bi.folders.local.Put(name, bounded.Index, file.Stub()))
		}
	}
	return err
}
