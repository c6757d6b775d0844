package archive

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"agentenv/imagecache"
	"agentenv/internal/bucket"
	"agentenv/internal/cluster"
	"agentenv/internal/durable"
	"agentenv/internal/engine"
	"agentenv/internal/fault"
	"agentenv/snapshots"
)

const layersFolder, imagesFolder = "snapshots/layers/", "images/"

var atSent, atEntered = fault.New("archive.sent"), fault.New("archive.entered")

// document is a snapshot in the bucket, with all that it needs.
type document struct {
	Version  int                 `json:"version"`
	Snapshot snapshots.Shared    `json:"snapshot"`
	Images   []imagecache.Shared `json:"images"`
}

func (d document) parts() (parts []Part) {
	for id, file := range d.Snapshot.Layers {
		parts = append(parts, Part{layersFolder + id, file})
	}
	for _, image := range d.Images {
		for path, file := range image.Files {
			parts = append(parts, Part{imagesFolder + path, file})
		}
	}
	return parts
}

func splitPath(path string) (folder, name string) {
	folder, name, _ = strings.Cut(path, "/")
	return folder, name
}

func canBeStub(path string) bool {
	return strings.HasPrefix(path, layersFolder) || imagecache.CanBeStub(strings.TrimPrefix(path, imagesFolder))
}

func (a *Archive) readDocument(ctx context.Context, file bucket.File) (d document, err error) {
	var content bytes.Buffer
	if err := a.Bucket.Download(ctx, &content, file); err != nil {
		return d, err
	}
	err = json.Unmarshal(content.Bytes(), &d)
	return d, errors.Join(durable.CheckVersion("a snapshot in the bucket", d.Version, formatVersion), err)
}

// Upload returns once a snapshot, which the caller holds, is whole in the bucket and in the ledger.
func (a *Archive) Upload(ctx context.Context, id string) error {
	unlock, err := a.locks.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	compactions, blocking := 0, false
	for !a.holds(id) {
		switch err := a.uploadOnce(ctx, id); {
		case errors.Is(err, errReplaced) && compactions < maxCompactions: // the store has merged the snapshot's layers meanwhile
			compactions++
		case errors.Is(err, ErrSwept) && !blocking:
			end, err := a.Ledger.BlockSweeps(ctx)
			if err != nil {
				return err
			}
			defer end()
			blocking = true
		case err != nil && !errors.Is(err, ErrSwept):
			return fmt.Errorf("upload snapshot %s: %w", id, err)
		}
	}
	return nil
}

// UploadIfHere is Upload for a snapshot that may be missing, as the start of a sandbox may be.
func (a *Archive) UploadIfHere(ctx context.Context, id string) error {
	if _, err := a.Store.Describe(ctx, id); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return a.Upload(ctx, id)
}

// maxCompactions is more than the merges that can follow one capture, for its memory and its disk together.
const maxCompactions = 8

var errReplaced = errors.New("one of its files is missing")

func (a *Archive) uploadOnce(ctx context.Context, id string) error {
	if err := a.ensureBound(ctx); err != nil {
		return err
	}
	if a.Ledger.Has(id) { // uploaded by a process that died before it wrote its own record
		_, err := a.hold(ctx, id)
		return err
	}
	token, err := a.Ledger.WaitForSweep(ctx)
	if err != nil {
		return err
	}
	exported, err := a.Store.Export(ctx, id)
	if err != nil {
		return err
	}
	d := document{Version: formatVersion, Snapshot: snapshots.Shared{ID: id, Manifest: exported.Manifest}}
	if d.Snapshot.Layers, err = a.uploadFiles(ctx, layersFolder, exported.Layers, token); err != nil {
		return err
	}
	platform := exported.Platform
	for _, image := range []string{platform.Image, platform.Modules} {
		if image == "" {
			continue
		}
		shared := imagecache.Shared{ID: image}
		paths, err := a.Images.Export(ctx, image)
		if err != nil {
			return err
		}
		if shared.Files, err = a.uploadFiles(ctx, imagesFolder, paths, token); err != nil {
			return err
		}
		d.Images = append(d.Images, shared)
	}
	content, err := json.Marshal(d)
	if err != nil {
		return err
	}
	var e cluster.Upload
	if !platform.DiskOnly {
		e.VMM = engine.IdentityOf(platform).String()
	}
	if e.Document, err = a.Bucket.Upload(ctx, bytes.NewReader(content), int64(len(content))); err != nil {
		return err
	}
	if err := durable.Step(atSent, func() error { return a.Ledger.Add(ctx, id, e, token) }); err != nil {
		return err
	}
	return durable.Step(atEntered, func() error { return a.record(id, e, d) })
}

func (a *Archive) record(id string, e cluster.Upload, d document) error {
	stored := Stored{e, d.parts(), time.Now().UTC()}
	err := a.table.Put(id, stored)
	if err == nil {
		a.remember(id, stored)
	}
	return err
}

func (a *Archive) uploadFiles(ctx context.Context, folder string, names []string, token int64) (map[string]bucket.File, error) {
	files := map[string]bucket.File{}
	for _, name := range names {
		path := folder + name
		a.mu.Lock()
		known := a.byPath[path]
		a.mu.Unlock()
		if known != nil && !imagecache.IsLogin(name) {
			files[name] = known.File
			continue
		}
		// Uploads share the work only if no sweep lies between their starts.
		select {
		case r := <-a.files.DoChan(fmt.Sprint(token, path), func() (any, error) { return a.uploadFile(context.WithoutCancel(ctx), path) }):
			if r.Err != nil {
				return nil, r.Err
			}
			files[name] = r.Val.(bucket.File)
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	return files, nil
}

func (a *Archive) uploadFile(ctx context.Context, path string) (bucket.File, error) {
	f, err := openPart(a.DataDir, path)
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("%w: %s", errReplaced, path)
	}
	if err != nil {
		return bucket.File{}, err
	}
	defer f.Close()
	if file, isStub := bucket.ReadStub(f); isStub { // another upload has just finished with it
		return file, a.Bucket.Check(ctx, file)
	}
	info, err := f.Stat()
	if err != nil {
		return bucket.File{}, err
	}
	return a.Bucket.Upload(ctx, f, info.Size())
}

// hold makes this host one of those that depend on a snapshot. The caller has its lock.
func (a *Archive) hold(ctx context.Context, id string) (d document, err error) {
	e, err := a.Ledger.Hold(ctx, id)
	if err == nil {
		d, err = a.readDocument(ctx, e.Document)
	}
	if err == nil && !a.holds(id) {
		err = a.record(id, e, d)
	}
	return d, err
}

// Fetch brings a snapshot that the caller holds into the store, unless it is there. Its data follows as it is read.
func (a *Archive) Fetch(ctx context.Context, id string) error {
	unlock, err := a.locks.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	if _, err := a.Store.Describe(ctx, id); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := a.ensureBound(ctx); err != nil {
		return err
	}
	d, err := a.hold(ctx, id)
	if err != nil {
		return err
	}
	for _, shared := range d.Images {
		_, image, err := a.Holds.AddImage(func(lease string) (imagecache.Image, error) { return a.Images.Adopt(ctx, shared, lease) })
		if err != nil {
			return err
		}
		defer image.Close()
	}
	return a.Store.Adopt(ctx, d.Snapshot)
}
