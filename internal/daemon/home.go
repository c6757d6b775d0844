package daemon

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
)

// scratchFolders are where credential helpers keep their caches and logs.
var scratchFolders = []string{".cache", ".ecr"}

// mirrorHome makes a home folder that can be written, with links to what is in one that cannot.
func mirrorHome(from, to string) error {
	if err := errors.Join(os.RemoveAll(to), os.Mkdir(to, 0o700)); err != nil {
		return err
	}
	entries, _ := os.ReadDir(from) // there may be none
	for _, entry := range entries {
		if name := entry.Name(); !slices.Contains(scratchFolders, name) {
			if err := os.Symlink(filepath.Join(from, name), filepath.Join(to, name)); err != nil {
				return err
			}
		}
	}
	return nil
}
