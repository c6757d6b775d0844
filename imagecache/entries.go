package imagecache

import (
	"archive/tar"
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"agentenv/internal/localrpc"
)

// Limits on an image, all far above those of images in real use.
const (
	maxLayers     = 1024
	maxEntries    = 4 << 20
	maxLayerBytes = 256 << 30
	maxPath       = 4096
	maxName       = 255
)

// entry is one member of a layer's tar. Names are bytes because they need not be UTF-8.
type entry struct {
	Path   []byte            `json:"path"`
	Type   byte              `json:"type"` // a tar type flag
	Link   []byte            `json:"link,omitempty"`
	Mode   uint16            `json:"mode"`
	UID    uint32            `json:"uid,omitempty"`
	GID    uint32            `json:"gid,omitempty"`
	MTime  int64             `json:"mtime"`
	MNanos uint32            `json:"mnanos,omitempty"`
	Major  uint32            `json:"major,omitempty"`
	Minor  uint32            `json:"minor,omitempty"`
	Xattrs map[string][]byte `json:"xattrs,omitempty"`
	Offset int64             `json:"offset,omitempty"` // of the content, in the uncompressed tar
	Size   int64             `json:"size,omitempty"`
}

// layerIndex lets a layer be merged into an image without reading its data again.
type layerIndex struct {
	// Origin is the registry blob that the layer came from, as repository@digest. A local import has none.
	Origin  string  `json:"origin,omitempty"`
	Entries []entry `json:"entries"`
}

// layerSource is a layer that can be streamed once.
type layerSource struct {
	diffID string // hex SHA-256 of the uncompressed tar; empty if not known in advance
	origin string
	open   func() (io.ReadCloser, error)
}

func (c *Cache) layerStem(diffID string) string { return filepath.Join(c.dir, "layers", diffID) }

// addLayer returns a layer's ID and index, streaming it first unless the cache has it.
func (c *Cache) addLayer(ctx context.Context, src layerSource) (string, layerIndex, error) {
	var index layerIndex
	if src.diffID != "" && readDocument(c.layerStem(src.diffID)+indexSuffix, &index) == nil {
		if _, err := os.Stat(c.layerStem(src.diffID) + dataSuffix); err == nil {
			return src.diffID, index, nil
		}
	}
	stream, err := src.open()
	if err != nil {
		return "", index, err
	}
	defer stream.Close()
	w, err := newBlobWriter(c.layerStem(""))
	if err != nil {
		return "", index, err
	}
	defer w.discard()

	hash := sha256.New()
	limited := io.LimitReader(bufio.NewReaderSize(stream, spanSize), maxLayerBytes+1)
	tee := io.TeeReader(limited, io.MultiWriter(w, hash))
	index = layerIndex{Origin: src.origin}
	if index.Entries, err = readEntries(ctx, tee, &w.Size); err == nil {
		_, err = io.Copy(io.Discard, tee) // the padding counts towards the digest
	}
	if w.Size > maxLayerBytes {
		return "", index, localrpc.Invalid("it unpacks to more than %d GiB", maxLayerBytes>>30)
	}
	if err != nil {
		return "", index, err
	}
	diffID := hex.EncodeToString(hash.Sum(nil))
	if src.diffID != "" && diffID != src.diffID {
		return "", index, localrpc.Invalid("its content has digest sha256:%s, but the image says sha256:%s", diffID, src.diffID)
	}
	return diffID, index, w.commit(c.layerStem(diffID), index)
}

// readEntries lists a tar. consumed counts the bytes taken from r, which locates each file's content.
func readEntries(ctx context.Context, r io.Reader, consumed *int64) ([]entry, error) {
	var entries []entry
	for archive := tar.NewReader(r); ctx.Err() == nil; {
		h, err := archive.Next()
		switch {
		case errors.Is(err, io.EOF):
			return entries, nil
		case errors.Is(err, tar.ErrHeader), errors.Is(err, io.ErrUnexpectedEOF):
			return nil, localrpc.Invalid("it is not a whole tar archive: %v", err)
		case err != nil:
			return nil, err
		case h.Typeflag == tar.TypeXGlobalHeader:
			continue
		case len(entries) == maxEntries:
			return nil, localrpc.Invalid("it has more than %d entries", maxEntries)
		}
		e, err := newEntry(h, *consumed)
		if err != nil {
			return nil, localrpc.Invalid("entry %.200q: %v", h.Name, err)
		}
		entries = append(entries, e)
	}
	return nil, ctx.Err()
}

func newEntry(h *tar.Header, offset int64) (entry, error) {
	e := entry{
		Path: []byte(h.Name), Type: h.Typeflag, Link: []byte(h.Linkname), Mode: uint16(h.Mode & 0o7777),
		UID: uint32(h.Uid), GID: uint32(h.Gid), MTime: h.ModTime.Unix(), MNanos: uint32(h.ModTime.Nanosecond()),
		Major: uint32(h.Devmajor), Minor: uint32(h.Devminor),
	}
	if len(h.Name) > maxPath || len(h.Linkname) >= maxPath {
		return e, fmt.Errorf("a path is longer than %d bytes", maxPath)
	}
	sparse := h.Typeflag == tar.TypeGNUSparse
	for key, value := range h.PAXRecords {
		sparse = sparse || strings.HasPrefix(key, "GNU.sparse.")
		if name, ok := strings.CutPrefix(key, "SCHILY.xattr."); ok {
			if e.Xattrs == nil {
				e.Xattrs = map[string][]byte{}
			}
			e.Xattrs[name] = []byte(value)
		}
	}
	if sparse {
		return e, errors.New("sparse tar entries are not supported, as the OCI layer format advises against them")
	}
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeCont:
		e.Type, e.Offset, e.Size = tar.TypeReg, offset, h.Size
	case tar.TypeDir, tar.TypeSymlink, tar.TypeLink, tar.TypeChar, tar.TypeBlock, tar.TypeFifo:
	default:
		return e, fmt.Errorf("unknown type %q", h.Typeflag)
	}
	return e, nil
}
