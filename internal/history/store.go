// Package history keeps on the host what each sandbox was asked to do and what came of it, and why a sandbox has ended.
// Nothing here is synced, so that no request waits for the disk. A power cut can therefore shorten a history.
package history

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/guest"
	"agentenv/internal/ids"
)

// A file's name is the format's version, a sandbox's ID, a dot, and then an epoch or endSuffix.
const filePrefix, endSuffix = "1-", "end"

// MaxLineage is how many ancestors a sandbox inherits its history from.
const MaxLineage = 256

// Part is a sandbox's history up to a point: its files of earlier epochs, and Bytes of that of Epoch.
type Part struct {
	Sandbox string `json:"id"`
	Epoch   int64  `json:"epoch,omitempty"`
	Bytes   int64  `json:"bytes,omitempty"`
}

// Ending is what is kept of a sandbox that is gone.
type Ending struct {
	ID         string `json:"id"`
	Team       string `json:"team"`
	TemplateID string `json:"templateID"`
	Alias      string `json:"alias,omitempty"`
	ParentID   string `json:"parentID,omitempty"`
	// Start is the snapshot that it was created or forked from.
	Start     string            `json:"start,omitempty"`
	Metadata  map[string]string `json:"metadata,omitempty"`
	StartedAt time.Time         `json:"startedAt"`
	EndedAt   time.Time         `json:"endedAt"`
	// Reason goes on from "it was".
	Reason  string          `json:"reason"`
	Epoch   int64           `json:"epoch,omitempty"`
	Lineage []Part          `json:"lineage,omitempty"`
	Log     []guest.LogLine `json:"log,omitempty"`
}

// Config is the settings of a Store.
type Config struct {
	Dir string
	// Keep is how long a history outlasts its sandbox, and all that inherit it.
	Keep     time.Duration
	MaxBytes int64
}

// Store has the histories on this node.
type Store struct {
	Config
	// used estimates the size of the files. short says that they are over the limit and all needed, and full that the disk has no room.
	used        atomic.Int64
	short, full atomic.Bool
	recent      recent

	mu   sync.Mutex
	logs map[string]*Log
}

// New returns a store, whose folder is made when it is first needed.
func New(config Config) *Store { return &Store{Config: config, logs: map[string]*Log{}} }

// SetDiskFull stops all writes, or lets them go on.
func (s *Store) SetDiskFull(full bool) { s.full.Store(full) }

// name spreads the files over folders, since a week of a busy host has millions.
func (s *Store) name(id, suffix string) string {
	return filepath.Join(s.Dir, id[:min(len(id), 2)], filePrefix+id+"."+suffix)
}

func (s *Store) path(p Part) string { return s.name(p.Sandbox, strconv.FormatInt(p.Epoch, 10)) }

func (s *Store) write(path string, data []byte, flag int) error {
	if s.full.Load() {
		return errors.New("the disk has only its reserve left")
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|flag, 0o600)
	if errors.Is(err, fs.ErrNotExist) && os.MkdirAll(filepath.Dir(path), 0o700) == nil {
		f, err = os.OpenFile(path, os.O_WRONLY|os.O_CREATE|flag, 0o600)
	}
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	s.used.Add(int64(len(data)))
	return errors.Join(err, f.Close())
}

// Log returns the writer for a sandbox that is on this node.
func (s *Store) Log(id string, epoch int64) *Log {
	s.mu.Lock()
	defer s.mu.Unlock()
	if l := s.logs[id]; l == nil || l.file.Epoch != epoch {
		s.logs[id] = &Log{store: s, file: Part{Sandbox: id, Epoch: epoch}, size: -1, open: map[string]*Recording{}}
	}
	return s.logs[id]
}

// Start begins the history of a new sandbox, without touching the disk. from is zero unless it is the child of a fork on this node.
func (s *Store) Start(id string, from Branch) {
	l := s.Log(id, 0)
	l.Adopt(from.open)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.loaded, l.size = true, max(l.size, 0)
}

// Release frees the memory of a sandbox that has ended or has left this node.
func (s *Store) Release(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.logs, id)
}

// End keeps why a sandbox has ended.
func (s *Store) End(e Ending) {
	s.Release(e.ID)
	if s.Keep == 0 {
		return
	}
	data, _ := json.Marshal(e)
	s.used.Add(blockSize)
	if err := s.write(s.name(e.ID, endSuffix), data, os.O_TRUNC); err != nil {
		slog.Debug("cannot note the end of a sandbox", "sandbox_id", e.ID, "error", err)
	}
	s.recent.add(e)
}

// Ending returns nil for a sandbox that has not ended on this node within Keep.
func (s *Store) Ending(id string) *Ending {
	if !ids.Valid(id) {
		return nil
	}
	if e := readEnding(s.name(id, endSuffix)); e != nil && time.Since(e.EndedAt) < s.Keep {
		return e
	}
	return nil
}

func readEnding(path string) (e *Ending) {
	data, err := os.ReadFile(path)
	if err != nil || json.Unmarshal(data, &e) != nil {
		return nil
	}
	return e
}

// Read returns those of a part's files that this node has, by epoch. Without a length, the last is read whole.
func (s *Store) Read(p Part, whole bool) (map[int64][]byte, error) {
	if !ids.Valid(p.Sandbox) {
		return nil, fmt.Errorf("%w: %.64q is not the ID of a sandbox", fs.ErrInvalid, p.Sandbox)
	}
	files := map[int64][]byte{}
	for epoch := range p.Epoch + 1 {
		content, err := os.ReadFile(s.path(Part{Sandbox: p.Sandbox, Epoch: epoch}))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		if epoch == p.Epoch && !whole {
			content = content[:min(int64(len(content)), p.Bytes)]
		}
		files[epoch] = content
	}
	return files, nil
}

// sandboxOf returns whose a file is, or nothing for a file that is not of this format.
func sandboxOf(name string) string {
	name, ours := strings.CutPrefix(name, filePrefix)
	if id, _, _ := strings.Cut(name, "."); ours {
		return id
	}
	return ""
}
