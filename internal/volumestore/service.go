package volumestore

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"

	"agentenv/internal/localrpc"
	"agentenv/internal/volumestore/tree"
)

// Handler serves the calls of Client.
func (s *Store) Handler() http.Handler {
	mux := http.NewServeMux()
	localrpc.Command(mux, callCreate, s.create)
	localrpc.Command(mux, callDelete, s.delete)
	localrpc.Query(mux, callList, s.list)
	localrpc.Command(mux, callReserve, func(bytes int64) error { s.reserve.Store(max(0, bytes)); return nil })
	localrpc.Stream(mux, callNFS, s.serveNFS)
	s.serveContent(mux)
	return mux
}

func (s *Store) list(localrpc.None) (map[string]int64, error) {
	entries, err := os.ReadDir(s.dir)
	all := map[string]int64{}
	for _, e := range entries {
		if id := e.Name(); checkID(id) == nil {
			if used, exists := s.usage(id); exists {
				all[id] = used
			}
		}
	}
	return all, err
}

// usage opens a volume only the first time. One that is damaged exists all the same, so that it can be deleted.
func (s *Store) usage(id string) (used int64, exists bool) {
	s.mu.Lock()
	used, known := s.used[id]
	known = known && s.open[id] == nil
	s.mu.Unlock()
	if known {
		return used, true
	}
	err := s.with(id, func(v *volume) error { used = v.Usage().Used; return nil })
	if errors.Is(err, fs.ErrNotExist) {
		return 0, false
	} else if err != nil && s.ctx.Err() == nil {
		slog.Warn("a volume cannot be used", "error", err)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.used[id] = 0
	}
	return used, true
}

func (s *Store) serveNFS(id string, accept func() net.Conn) error {
	return s.with(id, func(v *volume) error {
		v.export.Serve(v.ctx, accept())
		return nil
	})
}

// ErrBusy means that Check has found a volume changing all the time, and no damage.
var ErrBusy = tree.ErrBusy

// Check reports the first damage in one volume of the folder dir. It changes nothing, and the service may be running.
func Check(ctx context.Context, dir, id string) error {
	if err := checkID(id); err != nil {
		return err
	}
	if _, err := os.Stat(filepath.Join(dir, id)); err != nil {
		return err
	}
	if err := tree.Check(ctx, filepath.Join(dir, id)); err != nil {
		return fmt.Errorf("volume %s: %w", id, err)
	}
	return nil
}
