package history

import (
	"cmp"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// SweepInterval is how often Sweep must run.
const SweepInterval = time.Hour

// blockSize is the least that a file takes of the disk.
const blockSize = 4 << 10

// OverLimit reports whether a sweep is needed before its time.
func (s *Store) OverLimit() bool { return s.used.Load() > s.MaxBytes }

// kept is the files of one sandbox.
type kept struct {
	paths []string
	size  int64
	// usedAt is the last time at which they were written, or were seen to be needed.
	usedAt time.Time
}

// Sweep deletes the histories that are past their time, and then the oldest until the rest is a tenth below the limit.
// needed has the sandboxes that exist, on any node, and their ancestors. unwanted, if set, names endings to delete at once.
func (s *Store) Sweep(needed map[string]bool, unwanted func(*Ending) bool) error {
	now, idle, total := time.Now(), map[string]*kept{}, int64(0)
	err := filepath.WalkDir(s.Dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || sandboxOf(entry.Name()) == "" {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		id, size := sandboxOf(entry.Name()), (info.Size()+blockSize-1)/blockSize*blockSize
		if total += size; needed[id] {
			return os.Chtimes(path, now, now)
		}
		k := cmp.Or(idle[id], new(kept))
		idle[id], k.paths, k.size = k, append(k.paths, path), k.size+size
		if info.ModTime().After(k.usedAt) {
			k.usedAt = info.ModTime()
		}
		return nil
	})
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	target := s.MaxBytes
	if total > target {
		target -= target / 10
	}
	for _, k := range slices.SortedFunc(maps.Values(idle), func(a, b *kept) int { return a.usedAt.Compare(b.usedAt) }) {
		// A file may have been needed for up to an interval after it was last seen to be. A new one may be of a sandbox that needed lacks.
		age := now.Sub(k.usedAt)
		if age > s.Keep+SweepInterval || total > target && age > time.Minute || k.isOf(unwanted) {
			for _, path := range k.paths {
				err = errors.Join(err, os.Remove(path))
			}
			total -= k.size
		}
	}
	s.used.Store(total)
	s.short.Store(total > s.MaxBytes)
	return err
}

func (k *kept) isOf(unwanted func(*Ending) bool) bool {
	return unwanted != nil && slices.ContainsFunc(k.paths, func(path string) bool {
		if !strings.HasSuffix(path, endSuffix) {
			return false
		}
		e := readEnding(path)
		return e != nil && unwanted(e)
	})
}
