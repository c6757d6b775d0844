package kernel

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"
)

const (
	workPrefix = "unpack-"
	// workLife is far longer than Prepare takes.
	workLife = time.Hour
)

// Prune removes the prepared kernels that are not needed, and what an interrupted Prepare has left.
// Only a boot reads a kernel's folder: a snapshot has its kernel in its memory.
func Prune(kernelsDir string, needed func(id string) bool) error {
	entries, err := os.ReadDir(kernelsDir)
	for _, entry := range entries {
		info, statErr := entry.Info()
		if statErr != nil || needed(entry.Name()) {
			continue
		}
		inProgress := strings.HasPrefix(entry.Name(), workPrefix) && time.Since(info.ModTime()) <= workLife
		if !inProgress {
			err = errors.Join(err, os.RemoveAll(filepath.Join(kernelsDir, entry.Name())))
		}
	}
	return err
}
