package imagecache

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sync/semaphore"

	"agentenv/imagecache/bounded"
	"agentenv/internal/localrpc"
)

// maxMerges bounds the images whose whole trees are in memory at once.
const maxMerges = 2

// merger makes images out of indexed layers.
type merger struct {
	holds   *holds
	devices *devices
	running *semaphore.Weighted
}

func newMerger(holds *holds, devices *devices) *merger {
	return &merger{holds: holds, devices: devices, running: semaphore.NewWeighted(maxMerges)}
}

// merge makes an image of layers that the caller holds in folder, lowest first, and gives it a lease.
func (m *merger) merge(ctx context.Context, folder *bounded.Folder, config *v1.ConfigFile, index imageIndex, lease string) (Image, error) {
	if err := m.running.Acquire(ctx, 1); err != nil {
		return Image{}, err
	}
	defer m.running.Release(1)
	merged := newTree()
	for n, key := range index.Layers {
		layer, err := readListing(folder, key)
		if err == nil {
			err = checkDiffID(config, n, layer.DiffID)
		}
		if err == nil {
			err = errors.Join(merged.apply(n, layer.Entries), ctx.Err())
		}
		if err != nil {
			return Image{}, fmt.Errorf("layer %d: %w", n+1, err)
		}
		index.DiffIDs = append(index.DiffIDs, layer.DiffID)
	}
	metadata, extents, err := layOut(merged)
	if err != nil {
		return Image{}, err
	}
	index.Image.Env = config.Config.Env
	index.Image.User = config.Config.User
	index.Image.WorkingDir = config.Config.WorkingDir
	index.Image.Command = slices.Concat(config.Config.Entrypoint, config.Config.Cmd)
	index.Image.EntrypointLen = len(config.Config.Entrypoint)
	index.Image.Healthcheck = config.Config.Healthcheck
	index.Config = &config.Config
	hash := sha256.New()
	hash.Write(metadata)
	if err := json.NewEncoder(hash).Encode([]any{index, extents}); err != nil {
		return Image{}, err
	}
	id := hex.EncodeToString(hash.Sum(nil))
	index.Image.ID = id
	folder.Hold(imageFiles(id)...)
	defer folder.Release(imageFiles(id)...)
	if err := storeImage(folder, index, metadata, extents); err != nil {
		return Image{}, err
	}
	m.devices.drop(id) // it may have been opened from damaged files
	return m.holds.lease(lease, id)
}

// checkDiffID compares the digest of layer n's tar with what the configuration lists, if both are known.
func checkDiffID(config *v1.ConfigFile, n int, diffID string) error {
	listed := config.RootFS.DiffIDs
	if n < len(listed) && diffID != "" && diffID != listed[n].Hex {
		return localrpc.Invalid("its content has digest sha256:%s, but the image says %s", diffID, listed[n])
	}
	return nil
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
