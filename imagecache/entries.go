package imagecache

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"agentenv/internal/localrpc"
)

// Limits on an image, all far above those of images in real use.
const (
	maxLayers  = 1024
	maxEntries = 2 << 20
	// maxText bounds the names, link targets and extended attributes together, which are held in memory.
	maxText = 256 << 20
	maxPath = 4096
	maxName = 255

	maxLayerBytes = 256 << 30
	// A layer may unpack to freeBytes plus maxRatio times its packed size.
	freeBytes, maxRatio = 1 << 30, 200
)

func checkUnpacked(size, packed int64) error {
	switch {
	case size > maxLayerBytes:
		return localrpc.Invalid("it unpacks to more than %d GiB", maxLayerBytes>>30)
	case (size-freeBytes)/maxRatio > packed:
		return localrpc.Invalid("it unpacks to more than %d GiB plus %d times its size", freeBytes>>30, maxRatio)
	}
	return nil
}

// entryTotals keeps the entries of a layer, or of an image, within the limits.
type entryTotals struct{ entries, text int }

func (t *entryTotals) add(e *entry) error {
	t.text += len(e.Path) + len(e.Link)
	for name, value := range e.Xattrs {
		const overhead = 64
		t.text += len(name) + len(value) + overhead
	}
	t.entries++
	switch {
	case t.entries > maxEntries:
		return localrpc.Invalid("it has more than %d entries", maxEntries)
	case t.text > maxText:
		return localrpc.Invalid("its names and extended attributes take more than %d MiB", maxText>>20)
	}
	return nil
}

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

// listing lets a layer be merged into an image without reading its data again.
type listing struct {
	// DiffID is the hex SHA-256 of the uncompressed tar, if that has been read.
	DiffID  string  `json:"diffID,omitempty"`
	Entries []entry `json:"entries"`
}

// readEntries lists a tar. consumed counts the bytes taken from r, which locates each file's content.
func readEntries(ctx context.Context, r io.Reader, consumed *int64) ([]entry, error) {
	var entries []entry
	var total entryTotals
	for archive := tar.NewReader(r); ctx.Err() == nil; {
		h, err := archive.Next()
		switch {
		case errors.Is(err, io.EOF):
			_, err = io.Copy(io.Discard, r) // the padding counts towards the digest
			return entries, err
		case errors.Is(err, tar.ErrHeader), errors.Is(err, tar.ErrFieldTooLong), errors.Is(err, io.ErrUnexpectedEOF):
			return nil, localrpc.Invalid("it is not a whole tar archive: %v", err)
		case err != nil:
			return nil, err
		case h.Typeflag == tar.TypeXGlobalHeader:
			continue
		}
		e, err := newEntry(h, *consumed)
		if err != nil {
			return nil, localrpc.Invalid("entry %.200q: %v", h.Name, err)
		}
		if err := total.add(&e); err != nil {
			return nil, err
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
	if h.Uid < 0 || h.Gid < 0 || h.Uid>>32 != 0 || h.Gid>>32 != 0 {
		return e, errors.New("its owner is not a 32-bit number")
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
		e.Type = tar.TypeReg
		e.Offset = offset
		e.Size = h.Size
	case tar.TypeSymlink:
		e.Mode = 0o777 // as Linux has it, whatever the tar says
	case tar.TypeDir, tar.TypeLink, tar.TypeChar, tar.TypeBlock, tar.TypeFifo:
	default:
		return e, fmt.Errorf("unknown type %q", h.Typeflag)
	}
	return e, nil
}
