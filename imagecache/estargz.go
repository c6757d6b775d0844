package imagecache

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"
	"time"

	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/klauspost/compress/gzip"

	"agentenv/imagecache/spans"
)

const maxTOCBytes = 512 << 20

// errUnusableTOC makes the indexer scan an eStargz layer like any other, which is slower but needs no table of contents.
var errUnusableTOC = errors.New("its table of contents cannot be used")

var tocTypes = map[string]byte{
	"reg": tar.TypeReg, "dir": tar.TypeDir, "symlink": tar.TypeSymlink, "hardlink": tar.TypeLink,
	"char": tar.TypeChar, "block": tar.TypeBlock, "fifo": tar.TypeFifo,
}

// indexFromTOC indexes an eStargz layer from its table of contents alone. The manifest has the table's digest, and the table has that of every chunk.
func (x *layerIndexer) indexFromTOC(ctx context.Context, l layerSource) error {
	client := x.settings.registries()
	if err := client.Confirm(ctx, l.repo, l.digest); err != nil {
		return err
	}
	if !client.HasRanges(l.repo) || l.size < estargz.FooterSize {
		return fmt.Errorf("%w: its end cannot be fetched alone", errUnusableTOC)
	}
	end := client.Open(ctx, l.repo, l.digest, l.size-estargz.FooterSize, l.size)
	defer end.Close()
	footer, err := io.ReadAll(end)
	if err != nil {
		return err
	}
	_, at, _, err := new(estargz.GzipDecompressor).ParseFooter(footer)
	if err != nil || at < 0 || at >= l.size {
		return fmt.Errorf("%w: the footer does not lead to it", errUnusableTOC)
	}
	packed := client.Open(ctx, l.repo, l.digest, at, l.size)
	defer packed.Close()
	entries, table, err := unpackTOC(packed, l.toc, at)
	if err == nil {
		err = checkUnpacked(table.Size(), l.size)
	}
	if err != nil {
		return fmt.Errorf("%w: %w", errUnusableTOC, err)
	}
	noWindows, err := x.cached.Create()
	if err != nil {
		return err
	}
	defer noWindows.Discard()
	return x.storeLayer(l.tocKey, noWindows, layerTable{l.digest, table}, listing{Entries: entries})
}

func unpackTOC(packed io.Reader, digest string, at int64) ([]entry, spans.Table, error) {
	unzipped, err := gzip.NewReader(packed)
	if err != nil {
		return nil, spans.Table{}, err
	}
	archive := tar.NewReader(unzipped)
	sum := sha256.New()
	if h, err := archive.Next(); err != nil || h.Name != estargz.TOCTarName || h.Size > maxTOCBytes {
		return nil, spans.Table{}, errors.Join(errors.New("it is missing or too large"), err)
	}
	entries, table, err := parseTOC(io.TeeReader(archive, sum), at)
	if err == nil {
		_, err = io.Copy(sum, archive)
	}
	if err == nil && "sha256:"+hex.EncodeToString(sum.Sum(nil)) != digest {
		err = errors.New("it does not have the digest that the manifest gives")
	}
	return entries, table, err
}

// parseTOC reads one entry at a time, so that the limits apply before the memory is spent.
func parseTOC(r io.Reader, end int64) ([]entry, spans.Table, error) {
	var toc tocBuilder
	d := json.NewDecoder(r)
	_, err := d.Token()
	for err == nil && d.More() {
		var key json.Token
		if key, err = d.Token(); err != nil {
			break
		}
		if key != "entries" {
			err = d.Decode(new(json.RawMessage))
			continue
		}
		_, err = d.Token() // the opening bracket
		for err == nil && d.More() {
			var e estargz.TOCEntry
			if err = d.Decode(&e); err == nil {
				err = toc.add(&e)
			}
		}
		if err == nil {
			_, err = d.Token()
		}
	}
	if err == nil && toc.missing != 0 {
		err = errors.New("the last file lacks chunks")
	}
	table, malformed := toc.chunks.Table(end)
	return toc.entries, table, errors.Join(err, malformed)
}

// tocBuilder collects the entries and chunks of a table of contents. A file's chunks are listed in a row, so they get consecutive offsets.
type tocBuilder struct {
	entries []entry
	total   entryTotals
	chunks  spans.Chunker
	missing int64 // bytes of the last file
}

func (c *tocBuilder) add(t *estargz.TOCEntry) error {
	if t.Type == "chunk" {
		_, err := c.addChunk(t)
		return errors.Join(err, c.total.add(new(entry)))
	}
	if c.missing != 0 {
		return errors.New("a file lacks chunks")
	}
	h := &tar.Header{
		Name: t.Name, Typeflag: tocTypes[t.Type], Linkname: t.LinkName, Mode: t.Mode, Uid: t.UID, Gid: t.GID, Size: t.Size,
		Devmajor: int64(t.DevMajor), Devminor: int64(t.DevMinor), ModTime: time.Unix(0, 0),
	}
	if modified, err := time.Parse(time.RFC3339, t.ModTime3339); err == nil {
		h.ModTime = modified
	}
	e, err := newEntry(h, 0)
	e.Xattrs = t.Xattrs
	c.missing = e.Size
	if err == nil && e.Size != 0 {
		e.Offset, err = c.addChunk(t)
	}
	// Encoding the table as JSON has replaced any bytes that are not UTF-8 with U+FFFD, so the real name is lost.
	if strings.ContainsRune(t.Name+t.LinkName, '\ufffd') {
		err = errors.New("a name is not UTF-8")
	}
	if name := path.Clean("/" + t.Name)[1:]; name != estargz.PrefetchLandmark && name != estargz.NoPrefetchLandmark {
		c.entries = append(c.entries, e)
	}
	return errors.Join(err, c.total.add(&e))
}

func (c *tocBuilder) addChunk(t *estargz.TOCEntry) (offset int64, err error) {
	size := t.ChunkSize
	if size == 0 {
		size = c.missing
	}
	sum, err := hex.DecodeString(strings.TrimPrefix(t.ChunkDigest, "sha256:"))
	if err != nil || size > c.missing {
		return 0, errors.New("a chunk has no SHA-256, or reaches beyond its file")
	}
	c.missing -= size
	return c.chunks.Add(spans.Piece{At: t.Offset, Skip: t.InnerOffset, Size: int(size)}, sum)
}
