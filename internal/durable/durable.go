// Package durable writes files so that a crash leaves the old content or the new, never a mix.
package durable

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

const tempPrefix = ".tmp-"

// WriteFile replaces path with data: write, fsync, rename, fsync the folder.
func WriteFile(path string, data []byte, perm fs.FileMode) error {
	f, err := CreateTemp(filepath.Dir(path))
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
	return Commit(f, path)
}

// CreateTemp starts a file that Commit can later give a name in the same filesystem.
func CreateTemp(dir string) (*os.File, error) {
	return os.CreateTemp(dir, tempPrefix)
}

// Commit makes f durable under path.
func Commit(f *os.File, path string) error {
	if err := f.Sync(); err != nil {
		return err
	}
	if err := os.Rename(f.Name(), path); err != nil {
		return err
	}
	return SyncDir(filepath.Dir(path))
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
