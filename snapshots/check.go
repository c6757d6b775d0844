package snapshots

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// Checker reads a store's folder, which may be in use, and changes nothing in it.
type Checker struct {
	dir string
	// Layers has the outcome for each layer that has been read.
	Layers map[string]error
}

// NewChecker returns a checker of the store in dir.
func NewChecker(dir string) *Checker { return &Checker{dir, map[string]error{}} }

// Snapshot reads all of a snapshot, and returns an error for each part that is damaged.
func (c *Checker) Snapshot(ctx context.Context, id string) (platform Platform, damage []error) {
	var before []string
	for ctx.Err() == nil {
		m, err := readManifest(filepath.Join(c.dir, "manifests", id))
		if err != nil {
			return platform, []error{err}
		}
		// A layer that is gone may have been merged meanwhile, and then the manifest has changed.
		layers := slices.Concat(m.Memory, m.Disk)
		if damage != nil && slices.Equal(layers, before) {
			break
		}
		platform = m.Platform
		before = layers
		damage = nil
		for _, id := range layers {
			if err := c.layer(id); err != nil {
				damage = append(damage, err)
			}
		}
		if damage == nil {
			break
		}
	}
	return platform, damage
}

func (c *Checker) layer(id string) error {
	err, seen := c.Layers[id]
	if seen {
		return err
	}
	l := &layer{id: id}
	l.file, err = os.Open(filepath.Join(c.dir, "layers", id))
	if errors.Is(err, fs.ErrNotExist) {
		err = l.damaged("its file is missing")
	} else if err == nil {
		err = l.load(true)
		l.unloadLocked()
	}
	c.Layers[id] = err
	return err
}
