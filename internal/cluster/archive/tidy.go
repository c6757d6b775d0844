package archive

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"agentenv/internal/bucket"
)

// Tidy lets go of the snapshots that the host no longer needs, and frees the disk of what the bucket has if room is short.
func (a *Archive) Tidy(ctx context.Context) error {
	a.tidying.Lock()
	defer a.tidying.Unlock()
	return errors.Join(a.evict(ctx), a.releaseUnused(ctx))
}

func (a *Archive) releaseUnused(ctx context.Context) error {
	a.mu.Lock()
	candidates := slices.AppendSeq(a.Ledger.Held(), maps.Keys(a.held))
	a.mu.Unlock()
	slices.Sort(candidates)
	for _, id := range slices.Compact(candidates) {
		if a.Holds.Count(id) == 0 {
			if err := a.release(ctx, id); err != nil {
				return err
			}
		}
	}
	return nil
}

func (a *Archive) release(ctx context.Context, id string) error {
	unlock, err := a.locks.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	if _, err := a.Store.Describe(ctx, id); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	// VMs and later snapshots outlive it, and may read layers that nothing else keeps in the bucket.
	var alone []string
	a.mu.Lock()
	for _, p := range a.held[id] {
		if p.refs == 1 && canBeStub(p.Path) {
			alone = append(alone, p.Path)
		}
	}
	a.mu.Unlock()
	if slices.ContainsFunc(alone, func(path string) bool { return isStub(a.DataDir, path) }) {
		return nil
	}
	if err := a.table.Delete(id); err != nil {
		return err
	}
	a.mu.Lock()
	for _, p := range a.held[id] {
		p.refs--
		if p.refs > 0 {
			continue
		}
		delete(a.parts, p.Part)
		if a.byPath[p.Path] == p {
			delete(a.byPath, p.Path)
		}
	}
	delete(a.held, id)
	a.mu.Unlock()
	return a.Ledger.Release(ctx, id)
}

// excess returns how many bytes should leave the disk, and the files that could, the least recently used first.
func (a *Archive) excess() (bytes int64, files []*part) {
	var stat syscall.Statfs_t
	if syscall.Statfs(a.DataDir, &stat) == nil {
		bytes = max(a.MinFree, int64(stat.Blocks)*stat.Bsize/10) - int64(stat.Bavail)*stat.Bsize
	}
	if bytes <= 0 && a.MaxLocal == 0 {
		return 0, nil
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	var local int64
	for _, p := range a.parts {
		if p.onDisk {
			local, files = local+p.Size, append(files, p)
		}
	}
	if a.MaxLocal > 0 {
		bytes = max(bytes, local-a.MaxLocal)
	}
	if bytes > 0 {
		// Among files of one age the small ones go first, since a large one is likelier to be a base that later snapshots share.
		slices.SortFunc(files, func(x, y *part) int { return cmp.Or(x.usedAt.Compare(y.usedAt), cmp.Compare(x.Size, y.Size)) })
	}
	return bytes, files
}

// stillOnDisk keeps the files that are here whole, and notes the others.
func (a *Archive) stillOnDisk(files []*part) []*part {
	return slices.DeleteFunc(files, func(p *part) bool {
		info, err := os.Lstat(filepath.Join(a.DataDir, p.Path))
		a.mu.Lock()
		defer a.mu.Unlock()
		p.onDisk = err == nil && info.Size() != bucket.StubSize
		return !p.onDisk
	})
}

func (a *Archive) evict(ctx context.Context) error {
	bytes, files := a.excess()
	if bytes <= 0 {
		return nil
	}
	a.stillOnDisk(files)
	for bytes, files = a.excess(); bytes > 0 && len(files) > 0; {
		layers, tars := map[string]bucket.File{}, map[string]bucket.File{}
		var batch []*part
		for ; bytes > 0 && len(files) > 0; files = files[1:] {
			p := files[0]
			if id, isLayer := strings.CutPrefix(p.Path, layersFolder); isLayer {
				layers[id] = p.File
			} else {
				tars[strings.TrimPrefix(p.Path, imagesFolder)] = p.File
			}
			bytes, batch = bytes-p.Size, append(batch, p)
		}
		if err := errors.Join(a.Store.Evict(ctx, layers), a.Images.Evict(ctx, tars)); err != nil {
			return err
		}
		for _, inUse := range a.stillOnDisk(batch) {
			bytes += inUse.Size
		}
	}
	return nil
}
