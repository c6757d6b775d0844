// Package volumestore is the volume service, which keeps volumes in a folder and serves their files, and its client.
package volumestore

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/google/uuid"

	"agentenv/internal/durable"
	"agentenv/internal/fault"
	"agentenv/internal/keyed"
	"agentenv/internal/localrpc"
	"agentenv/internal/volumestore/nfsd"
	"agentenv/internal/volumestore/tree"
)

var atCreate, atDelete = fault.New("volume.create"), fault.New("volume.delete")

const (
	// trashPrefix starts the name of a volume that is not whole: one being made, or being deleted.
	trashPrefix = ".trash-"
	// maxIdle is how many volumes stay open while nothing uses them.
	maxIdle = 32
)

// Store is the volumes in one folder.
type Store struct {
	dir     string
	root    *os.Root
	reserve atomic.Int64
	ctx     context.Context
	end     context.CancelFunc
	// busy counts the users of volumes, and the deletions under way.
	busy sync.WaitGroup
	// turns lets one caller at a time make, open, close or delete a volume.
	turns keyed.Locks

	mu   sync.Mutex
	open map[string]*volume
	idle []*volume // the longest idle first
	// used remembers the usage of volumes that are closed.
	used map[string]int64
}

// volume is one that is open.
type volume struct {
	*tree.Volume
	id     string
	export *nfsd.Export
	// ctx ends when the volume is deleted or the store is closed.
	ctx context.Context
	end context.CancelFunc
	// users is guarded by the store's lock. gone counts the same, for a deletion to wait on.
	users int
	gone  sync.WaitGroup
}

// Open opens or makes the folder, and goes on with the deletions that a crash has interrupted.
func Open(dir string) (*Store, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, errors.Join(err, root.Close())
	}
	s := &Store{dir: dir, root: root, open: map[string]*volume{}, used: map[string]int64{}}
	s.ctx, s.end = context.WithCancel(context.Background())
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), trashPrefix) {
			s.busy.Go(func() { s.empty(e.Name()) })
		}
	}
	return s, nil
}

// Close ends all connections, and syncs what they have written.
func (s *Store) Close() {
	s.mu.Lock()
	s.end()
	s.mu.Unlock()
	s.busy.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, v := range s.open {
		v.close()
		delete(s.open, id)
	}
	_ = s.root.Close()
}

func (v *volume) close() {
	v.end()
	if err := v.Close(); err != nil {
		slog.Warn("close a volume", "volume", v.id, "error", err)
	}
}

func checkID(id string) error {
	if parsed, err := uuid.Parse(id); err != nil || parsed.String() != id {
		return localrpc.Invalid("%.60q is not a volume's ID", id)
	}
	return nil
}

// takeTurn waits until nobody else makes, opens, closes or deletes the volume. Close waits for done.
func (s *Store) takeTurn(id string) (done func(), err error) {
	if err := checkID(id); err != nil {
		return nil, err
	}
	s.mu.Lock()
	if err = s.ctx.Err(); err == nil {
		s.busy.Add(1)
	}
	s.mu.Unlock()
	if err != nil {
		return nil, localrpc.Outage("the %s is stopping", peerName)
	}
	unlock, _ := s.turns.Lock(context.Background(), id) // fails only with its context
	return func() { unlock(); s.busy.Done() }, nil
}

func (s *Store) create(c creation) error {
	if c.LimitBytes <= 0 {
		return localrpc.Invalid("a volume's size must be above 0, not %d", c.LimitBytes)
	}
	if err := s.makeFolder(c); err != nil {
		return fmt.Errorf("create volume %s: %w", c.ID, err)
	}
	return s.with(c.ID, func(v *volume) error { return v.SetLimit(c.LimitBytes) })
}

func (s *Store) makeFolder(c creation) error {
	done, err := s.takeTurn(c.ID)
	if err != nil {
		return err
	}
	defer done()
	if _, err := s.root.Stat(c.ID); errors.Is(err, fs.ErrNotExist) {
		draft := trashPrefix + rand.Text()
		defer s.empty(draft)
		if err := s.root.Mkdir(draft, 0o700); err != nil {
			return err
		}
		if err := tree.Create(filepath.Join(s.dir, draft), c.LimitBytes); err != nil {
			return err
		}
		if err := durable.Step(atCreate, func() error { return s.root.Rename(draft, c.ID) }); err != nil {
			return err
		}
	}
	return durable.SyncDir(s.dir)
}

func (s *Store) delete(id string) error {
	done, err := s.takeTurn(id)
	if err != nil {
		return err
	}
	defer done()
	trash := trashPrefix + rand.Text()
	if err := durable.Step(atDelete, func() error { return s.root.Rename(id, trash) }); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("delete volume %s: %w", id, err)
	}
	s.mu.Lock()
	v := s.open[id]
	s.forget(id)
	delete(s.used, id)
	s.mu.Unlock()
	if v != nil {
		v.end()
	}
	// Unless the new name is durable first, a power cut could bring back the volume with files missing.
	err = durable.SyncDir(s.dir)
	s.busy.Go(func() {
		if v != nil {
			v.gone.Wait()
			v.Discard()
		}
		if err == nil {
			s.empty(trash)
		}
	})
	return err
}

func (s *Store) empty(trash string) {
	if err := s.root.RemoveAll(trash); err != nil {
		slog.Warn("remove a deleted volume", "error", err)
	}
}

// forget needs the lock.
func (s *Store) forget(id string) {
	delete(s.open, id)
	s.idle = slices.DeleteFunc(s.idle, func(v *volume) bool { return v.id == id })
}

// with keeps a volume open while use runs.
func (s *Store) with(id string, use func(*volume) error) error {
	v, err := s.acquire(id)
	if err != nil {
		return err
	}
	defer s.release(v)
	return use(v)
}

func (s *Store) acquire(id string) (*volume, error) {
	done, err := s.takeTurn(id)
	if err != nil {
		return nil, err
	}
	defer done()
	s.mu.Lock()
	v := s.open[id]
	s.mu.Unlock()
	if v == nil {
		if _, err := s.root.Stat(id); errors.Is(err, fs.ErrNotExist) {
			return nil, localrpc.NotFound("volume %s does not exist", id)
		}
		files, err := tree.Open(filepath.Join(s.dir, id), &s.reserve)
		if err != nil {
			return nil, fmt.Errorf("open volume %s: %w", id, err)
		}
		v = &volume{Volume: files, id: id, export: nfsd.NewExport(uuid.MustParse(id), files)}
		v.ctx, v.end = context.WithCancel(s.ctx)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forget(id)
	s.open[id] = v
	v.users++
	v.gone.Add(1)
	s.busy.Add(1)
	return v, nil
}

func (s *Store) release(v *volume) {
	defer s.busy.Done()
	s.mu.Lock()
	if v.users--; v.users == 0 && s.open[v.id] == v {
		s.idle = append(s.idle, v)
	}
	var oldest *volume
	if len(s.idle) > maxIdle {
		oldest, s.idle = s.idle[0], s.idle[1:]
	}
	s.mu.Unlock()
	v.gone.Done()
	if oldest != nil {
		s.retire(oldest)
	}
}

// retire closes a volume unless it has been used or deleted meanwhile.
func (s *Store) retire(v *volume) {
	done, err := s.takeTurn(v.id)
	if err != nil {
		return
	}
	defer done()
	s.mu.Lock()
	unused := v.users == 0 && s.open[v.id] == v
	if unused {
		s.forget(v.id)
		s.used[v.id] = v.Usage().Used
	}
	s.mu.Unlock()
	if unused {
		v.close()
	}
}
