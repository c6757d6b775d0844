// Package diff compares the files of two guests that have the same image.
package diff

import (
	"bytes"
	"context"
	"maps"
	"path"
	"reflect"
	"slices"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"agentenv/internal/guest/overlay"
)

// Tree is one side. guest.Client documents the methods. Nothing that it says is trusted to make sense.
type Tree interface {
	Changes(ctx context.Context, under string) ([]overlay.File, error)
	Describe(context.Context, []overlay.Wanted) ([]overlay.File, error)
	Hash(ctx context.Context, paths [][]byte) ([][]byte, error)
	Read(ctx context.Context, paths [][]byte) ([][]byte, error)
}

// Kind is what has happened to a path.
type Kind string

// The kinds of change. Only a regular file with content can be seen to be renamed.
const (
	Added   Kind = "added"
	Deleted Kind = "deleted"
	Changed Kind = "changed"
	Renamed Kind = "renamed"
)

// Change is one difference. Old is nil for an added file, and New for a deleted one.
type Change struct {
	Kind     Kind
	Old, New *overlay.File
	// What has some of "type", "content", "target", "mode" and "owner".
	What []string
}

// Path is where the file is, or was before it was deleted.
func (c Change) Path() []byte {
	if c.New == nil {
		return c.Old.Path
	}
	return c.New.Path
}

// The two sides, as indexes.
const before, after = 0, 1

type files map[string]*overlay.File

func both[T any](ctx context.Context, fn func(ctx context.Context, side int) (T, error)) (results [2]T, err error) {
	group, ctx := errgroup.WithContext(ctx)
	for side := range results {
		group.Go(func() (err error) { results[side], err = fn(ctx, side); return err })
	}
	err = group.Wait()
	return results, err
}

func byPath(list []overlay.File, err error) (files, error) {
	all := files{}
	for i := range list {
		if name := string(list[i].Path); path.IsAbs(name) && path.Clean(name) == name {
			all[name] = &list[i]
		}
	}
	return all, err
}

func union(sides [2]files) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(slices.Collect(maps.Keys(sides[before])), maps.Keys(sides[after])))))
}

// Compare returns what turns the one tree into the other, at and below a path, in the order of the paths. Times and extended attributes are not compared.
func Compare(ctx context.Context, from, to Tree, under string) ([]Change, error) {
	trees := [2]Tree{from, to}
	upper, err := both(ctx, func(ctx context.Context, side int) (files, error) { return byPath(trees[side].Changes(ctx, under)) })
	if err != nil {
		return nil, err
	}
	wanted := suspects(upper, under)
	seen, err := both(ctx, func(ctx context.Context, side int) (files, error) { return byPath(trees[side].Describe(ctx, wanted)) })
	if err != nil {
		return nil, err
	}
	var changes []Change
	for _, name := range union(seen) {
		changes = append(changes, Change{Old: seen[before][name], New: seen[after][name]})
	}
	sums, err := hashUnclear(ctx, trees, changes)
	if err != nil {
		return nil, err
	}
	for i := range changes {
		changes[i].classify(sums)
	}
	return slices.DeleteFunc(pairRenames(changes, sums), func(c Change) bool { return c.Kind == "" }), nil
}

// lowerOf returns which folder of the image shows through at an entry of the upper folder. A missing entry is like a folder that adds nothing.
func lowerOf(f *overlay.File) (lower string, isFolder bool) {
	if f == nil {
		return "", true
	}
	return string(f.Lower), f.Type() == unix.S_IFDIR
}

// suspects returns the paths that may differ. Where the two sides do not show the same folder of the image, that is all below too.
func suspects(upper [2]files, under string) (wanted []overlay.Wanted) {
	covered := map[string]bool{}
	for _, name := range union(upper) { // a folder sorts before what it has
		if covered[name] = name != "/" && covered[path.Dir(name)]; covered[name] {
			continue
		}
		a, b := upper[before][name], upper[after][name]
		lowerA, folderA := lowerOf(a)
		lowerB, folderB := lowerOf(b)
		deep := !folderA || !folderB || lowerA != lowerB
		if reflect.DeepEqual(a, b) || !deep && !overlay.Within(name, under) {
			continue
		}
		if covered[name] = deep; !overlay.Within(name, under) {
			name = under
		}
		wanted = append(wanted, overlay.Wanted{Path: []byte(name), Deep: deep})
	}
	return wanted
}

func isRegular(f *overlay.File) bool { return f != nil && f.Type() == unix.S_IFREG }

// hashUnclear hashes only the files whose sizes leave open whether they have changed or have been renamed.
func hashUnclear(ctx context.Context, trees [2]Tree, changes []Change) (map[*overlay.File]string, error) {
	var unclear [2][]*overlay.File
	deleted, added := map[int64][]*overlay.File{}, map[int64][]*overlay.File{}
	for _, c := range changes {
		switch {
		case isRegular(c.Old) && isRegular(c.New) && c.Old.Size == c.New.Size && c.Old.Size > 0:
			unclear[before], unclear[after] = append(unclear[before], c.Old), append(unclear[after], c.New)
		case isRegular(c.Old) && c.New == nil:
			deleted[c.Old.Size] = append(deleted[c.Old.Size], c.Old)
		case isRegular(c.New) && c.Old == nil:
			added[c.New.Size] = append(added[c.New.Size], c.New)
		}
	}
	for size := range deleted {
		if size > 0 && added[size] != nil {
			unclear[before], unclear[after] = append(unclear[before], deleted[size]...), append(unclear[after], added[size]...)
		}
	}
	sums := map[*overlay.File]string{}
	if unclear[before] == nil {
		return sums, nil
	}
	hashed, err := both(ctx, func(ctx context.Context, side int) ([][]byte, error) {
		return trees[side].Hash(ctx, pathsOf(unclear[side]))
	})
	if err != nil {
		return nil, err
	}
	for side := range unclear {
		for i, f := range unclear[side] {
			sums[f] = string(hashed[side][i])
		}
	}
	return sums, nil
}

func pathsOf(list []*overlay.File) (paths [][]byte) {
	for _, f := range list {
		paths = append(paths, f.Path)
	}
	return paths
}

// classify leaves Kind empty if nothing has changed.
func (c *Change) classify(sums map[*overlay.File]string) {
	a, b := c.Old, c.New
	switch {
	case a == nil:
		c.Kind = Added
		return
	case b == nil:
		c.Kind = Deleted
		return
	case a.Type() != b.Type():
		c.Kind, c.What = Changed, []string{"type"}
		return
	}
	for _, part := range []struct {
		name    string
		differs bool
	}{
		{"content", a.Size != b.Size || sums[a] != sums[b] || a.Device != b.Device}, {"target", !bytes.Equal(a.Target, b.Target)},
		{"mode", a.Mode != b.Mode}, {"owner", a.UID != b.UID || a.GID != b.GID},
	} {
		if part.differs {
			c.Kind, c.What = Changed, append(c.What, part.name)
		}
	}
}

// pairRenames joins a deleted and an added file of the same content. Of several, those with the same last name come first.
func pairRenames(changes []Change, sums map[*overlay.File]string) []Change {
	for _, key := range []func(*overlay.File) string{
		func(f *overlay.File) string { return sums[f] + path.Base(string(f.Path)) },
		func(f *overlay.File) string { return sums[f] },
	} {
		deleted := map[string][]*Change{}
		for i, c := range changes {
			if c.Kind == Deleted && sums[c.Old] != "" {
				deleted[key(c.Old)] = append(deleted[key(c.Old)], &changes[i])
			}
		}
		for i := range changes {
			c := &changes[i]
			if c.Kind != Added || sums[c.New] == "" || len(deleted[key(c.New)]) == 0 {
				continue
			}
			source := deleted[key(c.New)][0]
			deleted[key(c.New)] = deleted[key(c.New)][1:]
			c.Old, source.Kind = source.Old, ""
			c.classify(sums)
			c.Kind = Renamed
		}
	}
	return changes
}
