package imagecache

import (
	"math"
	"path/filepath"

	"agentenv/imagecache/bounded"
)

// The folders of images, layers, spans and tags. The files of one image or layer share a stem.
const (
	localDir, cacheDir                      = "local", "cache"
	imagesDir, layersDir, spansDir, tagsDir = "images", "layers", "spans", "tags"

	indexSuffix   = ".index"   // an imageIndex, or a layer's listing
	extentsSuffix = ".extents" // where an image's files lie in its layers
	dataSuffix    = ".data"    // a blob
	sumsSuffix    = ".sums"    // its hashes
	tableSuffix   = ".table"   // the spans of a registry's layer
	windowsSuffix = ".windows" // what unpacking needs to begin at each of them

	unlimited = math.MaxInt64 / 2
)

// folders are the two places that images are kept in.
type folders struct {
	cached *bounded.Folder // what a registry can give again
	local  *bounded.Folder // what was imported from files
}

func openFolders(dir string) (folders, error) {
	kinds := map[string]bounded.Class{imagesDir: bounded.Index, layersDir: bounded.Index}
	local, err := bounded.Open(filepath.Join(dir, localDir), kinds, bounded.Limits{Max: unlimited})
	if err != nil {
		return folders{}, err
	}
	kinds[tagsDir] = bounded.Index
	kinds[spansDir] = bounded.Once
	cached, err := bounded.Open(filepath.Join(dir, cacheDir), kinds, bounded.Limits{Max: unlimited})
	if err != nil {
		return folders{}, err
	}
	local.Yield = cached
	return folders{cached: cached, local: local}, nil
}

// of returns the folder that has an image, or would have it.
func (f folders) of(id string) *bounded.Folder {
	if f.local.Has(imageStem(id) + indexSuffix) {
		return f.local
	}
	return f.cached
}
