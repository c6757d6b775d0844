// Package durable writes files so that a crash leaves the old content or the new, never a mix.
package durable

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"agentenv/internal/fault"
)

const tempPrefix = ".tmp-"

// Kind is a kind of file, with a fault point before each step of writing one. The zero Kind has none, and is for what setup installs.
type Kind struct{ create, sync, rename, syncDir fault.Point }

// NewKind declares the points name.create, name.sync, name.rename and name.syncdir.
func NewKind(name string) Kind {
	return Kind{fault.New(name + ".create"), fault.New(name + ".sync"), fault.New(name + ".rename"), fault.New(name + ".syncdir")}
}

// WriteFile is Kind.WriteFile without fault points.
func WriteFile(path string, data []byte, perm fs.FileMode) error {
	return Kind{}.WriteFile(path, data, perm)
}

// WriteFile replaces path with data: write, fsync, rename, fsync the folder.
func (k Kind) WriteFile(path string, data []byte, perm fs.FileMode) error {
	f, err := k.CreateTemp(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer Discard(f)
	if _, err := f.Write(data); err != nil {
		return err
	}
	if err := f.Chmod(perm); err != nil {
		return err
	}
	if err := k.Sync(f); err != nil {
		return err
	}
	if err := k.Rename(f, path); err != nil {
		return err
	}
	return k.SyncDir(filepath.Dir(path))
}

// Step calls do, unless a fault is injected at the point before it.
func Step(at fault.Point, do func() error) error {
	if err := at.Reach(); err != nil {
		return err
	}
	return do()
}

// CreateTemp starts a file that Rename can later give a name in the same filesystem.
func (k Kind) CreateTemp(dir string) (*os.File, error) {
	if err := k.create.Reach(); err != nil {
		return nil, err
	}
	return os.CreateTemp(dir, tempPrefix)
}

// Sync makes a file's content durable.
func (k Kind) Sync(f *os.File) error { return Sync(k.sync, f) }

// Sync is Kind.Sync for a file that is written in place.
func Sync(at fault.Point, f *os.File) error { return Step(at, f.Sync) }

// Rename gives a temporary file its name.
func (k Kind) Rename(f *os.File, path string) error {
	return Step(k.rename, func() error { return os.Rename(f.Name(), path) })
}

// SyncDir makes the names in dir durable.
func (k Kind) SyncDir(dir string) error { return Step(k.syncDir, func() error { return SyncDir(dir) }) }

// Remove deletes a file that may be gone already.
func Remove(at fault.Point, path string) error {
	if err := Step(at, func() error { return os.Remove(path) }); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Discard closes f and removes it unless it was committed.
func Discard(f *os.File) {
	_ = f.Close()
	_ = os.Remove(f.Name())
}

// SyncDir makes the names in dir durable.
func SyncDir(dir string) error {
	d, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}

// OpenDir creates dir if needed, removes what a crash left half written, and returns the other names.
func OpenDir(dir string) ([]string, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, e := range entries {
		if !strings.HasPrefix(e.Name(), tempPrefix) {
			names = append(names, e.Name())
		} else if err := os.Remove(filepath.Join(dir, e.Name())); err != nil {
			return nil, err
		}
	}
	return names, SyncDir(filepath.Dir(dir))
}

// ErrNewerFormat marks data that a later release wrote.
var ErrNewerFormat = errors.New("written by a newer agentenv")

// CheckVersion refuses a stored format that this release does not know.
func CheckVersion(what string, found, supported int) error {
	switch {
	case found > supported:
		return fmt.Errorf("%s was %w (format %d; this release reads up to %d)", what, ErrNewerFormat, found, supported)
	case found < 1:
		return fmt.Errorf("%s is damaged: it has no format version", what)
	}
	return nil
}
