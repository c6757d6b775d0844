package imagecache

import (
	"crypto/sha256"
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

// Image is an image in the cache. Its ID covers the exact metadata and layers, so a snapshot that names it sees the same bytes for good.
type Image struct {
	ID string `json:"id"`
	// Origin is repository@digest, or empty for an import from files.
	Origin     string   `json:"origin,omitempty"`
	Tenant     string   `json:"tenant,omitempty"`
	Env        []string `json:"env,omitempty"`
	User       string   `json:"user,omitempty"`
	WorkingDir string   `json:"workingDir,omitempty"`
	// Command is ENTRYPOINT followed by CMD.
	Command []string `json:"command,omitempty"`
	// EntrypointLen is how much of Command is ENTRYPOINT.
	EntrypointLen int              `json:"entrypointLen,omitempty"`
	Healthcheck   *v1.HealthConfig `json:"healthcheck,omitempty"`
	// Built is set for the result of a team's build, which counts towards its quota.
	Built bool `json:"built,omitempty"`
}

// IsID tells an image's ID from the shorter ones of snapshots and leases.
func IsID(id string) bool { return len(id) == 2*sha256.Size }

// imageIndex is an image as stored.
type imageIndex struct {
	Image  Image    `json:"image"`
	Layers []string `json:"layers"`
	// Config and DiffIDs are for builds that start from the image. A layer that was indexed from its table of contents has an empty DiffID.
	Config  *v1.Config `json:"config,omitempty"`
	DiffIDs []string   `json:"diffIDs,omitempty"`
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

// readListing removes a listing that is damaged, so that the next pull makes it again.
func readListing(folder *bounded.Folder, key string) (layer listing, err error) {
	name := layerStem(key) + indexSuffix
	if err = readDocument(folder.Path(name), &layer); err != nil {
		err = errors.Join(err, folder.Remove(name))
	}
	return layer, err
}
