package imagecache

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"agentenv/imagecache/bounded"
	"agentenv/imagecache/registry"
	"agentenv/internal/ids"
	"agentenv/internal/localrpc"
)

// maxMerges bounds the images whose whole trees are in memory at once.
const maxMerges = 2

// Image is an image in the cache. Its ID covers the exact metadata and layers, so a snapshot that names it sees the same bytes for good.
type Image struct {
	ID string `json:"id"`
	// Origin is repository@digest, or empty for an import from files.
	Origin     string   `json:"origin,omitempty"`
	Tenant     string   `json:"tenant,omitempty"`
	Env        []string `json:"env,omitempty"`
	User       string   `json:"user,omitempty"`
	WorkingDir string   `json:"workingDir,omitempty"`
}

// IsID tells an image's ID from the shorter ones of snapshots and leases.
func IsID(id string) bool { return len(id) == 2*sha256.Size }

// imageIndex is an image as stored.
type imageIndex struct {
	Image  Image    `json:"image"`
	Layers []string `json:"layers"`
}

func filesOf(stem string, suffixes ...string) (names []string) {
	for _, suffix := range suffixes {
		names = append(names, stem+suffix)
	}
	return names
}

func imageStem(id string) string  { return imagesDir + "/" + id }
func layerStem(key string) string { return layersDir + "/" + key }

func imageFiles(id string) []string {
	return filesOf(imageStem(id), indexSuffix, extentsSuffix, dataSuffix, sumsSuffix)
}

// layerFiles are what reading the image needs besides its own. A registry's layer needs its listing only to be merged.
func (index imageIndex) layerFiles() (names []string) {
	suffixes := []string{tableSuffix, windowsSuffix}
	if index.Image.Origin == "" {
		suffixes = []string{dataSuffix, sumsSuffix, indexSuffix}
	}
	for _, key := range index.Layers {
		names = append(names, filesOf(layerStem(key), suffixes...)...)
	}
	return names
}

func (c *Cache) folderOf(id string) *bounded.Folder {
	if c.local.Has(imageStem(id) + indexSuffix) {
		return c.local
	}
	return c.cached
}

func readIndex(folder *bounded.Folder, id string) (index imageIndex, err error) {
	if !ids.Valid(id) {
		return index, localrpc.Invalid("malformed image ID %q", id)
	}
	err = readDocument(folder.Path(imageStem(id)+indexSuffix), &index)
	if errors.Is(err, fs.ErrNotExist) {
		err = localrpc.NotFound("image %s is not in the cache", id)
	} else if slices.ContainsFunc(index.Layers, func(key string) bool { return !ids.Valid(key) }) {
		err = fmt.Errorf("the index of image %s is damaged: it has a malformed layer ID", id)
	}
	return index, err
}

func checkConfig(config *v1.ConfigFile, layers int) error {
	switch listed := len(config.RootFS.DiffIDs); {
	case config.OS != "" && config.OS != registry.Platform.OS || config.Architecture != "" && config.Architecture != registry.Platform.Architecture:
		return localrpc.Invalid("the image is for %.20s/%.20s, and sandboxes run %s", config.OS, config.Architecture, registry.Platform)
	case layers > maxLayers:
		return localrpc.Invalid("the image has more than %d layers", maxLayers)
	case listed > 0 && listed != layers:
		return localrpc.Invalid("the image has %d layers, but its configuration lists %d", layers, listed)
	}
	return nil
}

// merge makes an image of layers that the caller holds in folder, lowest first, and gives it a lease.
func (c *Cache) merge(ctx context.Context, folder *bounded.Folder, config *v1.ConfigFile, index imageIndex, lease string) (Image, error) {
	leave, err := c.gates.Enter(ctx, "merge", maxMerges)
	if err != nil {
		return Image{}, err
	}
	defer leave()
	merged := newTree()
	for n, key := range index.Layers {
		layer, err := readListing(folder, key)
		if listed := config.RootFS.DiffIDs; err == nil && n < len(listed) && layer.DiffID != "" && layer.DiffID != listed[n].Hex {
			err = localrpc.Invalid("its content has digest sha256:%s, but the image says %s", layer.DiffID, listed[n])
		}
		if err == nil {
			err = errors.Join(merged.apply(n, layer.Entries), ctx.Err())
		}
		if err != nil {
			return Image{}, fmt.Errorf("layer %d: %w", n+1, err)
		}
	}
	metadata, extents, err := layOut(merged)
	if err != nil {
		return Image{}, err
	}
	index.Image.Env, index.Image.User, index.Image.WorkingDir = config.Config.Env, config.Config.User, config.Config.WorkingDir
	hash := sha256.New()
	hash.Write(metadata)
	if err := json.NewEncoder(hash).Encode([]any{index, extents}); err != nil {
		return Image{}, err
	}
	index.Image.ID = hex.EncodeToString(hash.Sum(nil))
	folder.Hold(imageFiles(index.Image.ID)...)
	defer folder.Release(imageFiles(index.Image.ID)...)
	if err := storeImage(folder, index, metadata, extents); err != nil {
		return Image{}, err
	}
	c.dropDevice(index.Image.ID) // it may have been opened from damaged files
	return c.lease(lease, index.Image.ID)
}

// readListing removes a listing that is damaged, so that the next pull makes it again.
func readListing(folder *bounded.Folder, key string) (layer listing, err error) {
	name := layerStem(key) + indexSuffix
	if err = readDocument(folder.Path(name), &layer); err != nil {
		err = errors.Join(err, folder.Remove(name))
	}
	return layer, err
}

func storeImage(folder *bounded.Folder, index imageIndex, metadata []byte, extents []extent) error {
	stem := imageStem(index.Image.ID)
	w, err := newBlobWriter(folder)
	if err != nil {
		return err
	}
	defer w.draft.Discard()
	w.pack = true
	if _, err := w.Write(metadata); err != nil {
		return err
	}
	if err := w.commit(stem); err != nil {
		return err
	}
	if err := putDocument(folder, stem+extentsSuffix, extents); err != nil {
		return err
	}
	return putDocument(folder, stem+indexSuffix, index)
}
