package history

import (
	"cmp"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	// MaxRecent is how many of each team's latest endings are kept in memory, and maxLoaded how many files are read to find them after a start.
	MaxRecent, maxLoaded = 5000, 50000
	// Of an ending in memory, so many labels are kept whose keys and values are no longer than this.
	maxLabels, maxLabel = 16, 80
)

// recent has the latest endings by team, oldest first. It is filled only once somebody asks.
type recent struct {
	load   sync.Once
	mu     sync.Mutex
	byTeam map[string][]Ending
}

// ShortLabels returns the part of some metadata that is fit for a list of thousands.
func ShortLabels(metadata map[string]string) map[string]string {
	var short map[string]string
	for _, key := range slices.Sorted(maps.Keys(metadata)) {
		if len(short) < maxLabels && max(len(key), len(metadata[key])) <= maxLabel {
			if short == nil {
				short = map[string]string{}
			}
			short[key] = metadata[key]
		}
	}
	return short
}

func (r *recent) add(e Ending) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.byTeam == nil {
		return
	}
	e.Metadata, e.Log, e.Lineage = ShortLabels(e.Metadata), nil, nil
	list := r.byTeam[e.Team]
	at, _ := slices.BinarySearchFunc(list, e, func(a, b Ending) int { return cmp.Or(a.EndedAt.Compare(b.EndedAt), cmp.Compare(a.ID, b.ID)) })
	if at == len(list) || list[at].ID != e.ID {
		list = slices.Insert(list, at, e)
	}
	r.byTeam[e.Team] = list[max(0, len(list)-MaxRecent):]
}

func (s *Store) loadRecent() {
	s.recent.mu.Lock()
	s.recent.byTeam = map[string][]Ending{}
	s.recent.mu.Unlock()
	written := map[string]time.Time{}
	_ = filepath.WalkDir(s.Dir, func(path string, entry fs.DirEntry, err error) error { // what cannot be read is left out
		if err == nil && strings.HasSuffix(path, endSuffix) {
			if info, err := entry.Info(); err == nil {
				written[path] = info.ModTime()
			}
		}
		return nil
	})
	paths := slices.SortedFunc(maps.Keys(written), func(a, b string) int { return written[a].Compare(written[b]) })
	for _, path := range paths[max(0, len(paths)-maxLoaded):] {
		if e := readEnding(path); e != nil {
			s.recent.add(*e)
		}
	}
}

// Recent returns a team's latest endings on this node, with their ShortLabels and without their logs and lineages.
func (s *Store) Recent(team string) []Ending {
	s.recent.load.Do(s.loadRecent)
	s.recent.mu.Lock()
	defer s.recent.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(s.recent.byTeam[team]), func(e Ending) bool { return time.Since(e.EndedAt) >= s.Keep })
}
