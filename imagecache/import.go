package imagecache

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"mime/multipart"

	"agentenv/imagecache/bounded"
	"agentenv/imagecache/registry"
	"agentenv/internal/ids"
	"agentenv/internal/localrpc"
)

// importer adds images that are uploaded.
type importer struct {
	local   *bounded.Folder
	merger  *merger
	devices *devices
}

func (im *importer) importImage(ctx context.Context, stream io.Reader, lease string) (Image, error) {
	var boundary string
	if _, err := fmt.Fscanln(io.LimitReader(stream, 100), &boundary); err != nil {
		return Image{}, localrpc.Invalid("the upload is not an image: %v", err)
	}
	parts := multipart.NewReader(stream, boundary)
	var head uploadHead
	config := &head.ConfigFile
	part, err := parts.NextRawPart()
	if err == nil {
		err = json.NewDecoder(io.LimitReader(part, registry.MaxConfigBytes)).Decode(&head)
	}
	if err != nil {
		return Image{}, localrpc.Invalid("read the image's configuration: %v", err)
	}
	index := imageIndex{Image: Image{Built: head.Built}}
	defer func() { im.local.Release(index.layerFiles()...) }()
	for {
		if err := checkConfig(config, max(len(index.Layers), len(config.RootFS.DiffIDs))); err != nil {
			return Image{}, err
		}
		if part, err = parts.NextRawPart(); err != nil {
			return Image{}, localrpc.Invalid("the upload is cut short: %v", err)
		}
		if part.FormName() == partEnd {
			break
		}
		add := im.importLayer
		if part.FormName() == partKnown {
			add = im.reuseLayer
		}
		if err := add(ctx, part, &index); err != nil {
			return Image{}, fmt.Errorf("layer %d: %w", len(index.Layers)+1, err)
		}
	}
	if err := checkConfig(config, len(index.Layers)); err != nil {
		return Image{}, err
	}
	return im.merger.merge(ctx, im.local, config, index, lease)
}

// reuseLayer is like importLayer for a layer that the cache has. That of a registry's image is copied, so that the new image needs no registry.
func (im *importer) reuseLayer(ctx context.Context, part io.Reader, index *imageIndex) error {
	var known knownLayer
	if err := json.NewDecoder(part).Decode(&known); err != nil || !ids.Valid(known.DiffID) {
		return localrpc.Invalid("its reference to another image is malformed")
	}
	files := imageIndex{Layers: []string{known.DiffID}}.layerFiles()
	im.local.Hold(files...)
	if im.local.Has(files...) {
		index.Layers = append(index.Layers, known.DiffID)
		return nil
	}
	im.local.Release(files...)
	tar, err := im.devices.openLayer(ctx, known.LayerOf)
	if err != nil {
		return err
	}
	return im.importLayer(ctx, tar, index)
}

// importLayer stores a tar, and adds it to index with its files held.
func (im *importer) importLayer(ctx context.Context, tar io.Reader, index *imageIndex) error {
	w, err := newBlobWriter(im.local)
	if err != nil {
		return err
	}
	defer w.draft.Discard()
	hash := sha256.New()
	entries, err := readEntries(ctx, io.TeeReader(bufio.NewReaderSize(tar, hashedSize), io.MultiWriter(w, hash)), &w.Size)
	if err != nil {
		return err
	}
	diffID := hex.EncodeToString(hash.Sum(nil))
	files := imageIndex{Layers: []string{diffID}}.layerFiles()
	im.local.Hold(files...)
	if err = w.commit(layerStem(diffID)); err == nil {
		err = putDocument(im.local, layerStem(diffID)+indexSuffix, listing{diffID, entries})
	}
	if err != nil {
		im.local.Release(files...)
		return err
	}
	index.Layers = append(index.Layers, diffID)
	return nil
}
