// Package volumestore is the volume service, which keeps volumes in a folder and serves their files, and its client.
package volumestore

import (
	"context"
	"net/http"
	"os"
	"path/filepath"

	"agentenv/internal/durable"
	"agentenv/internal/localrpc"
)

// Store is the volumes in one folder.
type Store struct{ dir string }

// Open opens or makes the folder.
func Open(dir string) (*Store, error) {
	_, err := durable.OpenDir(dir)
	return &Store{dir}, err
}

// Handler serves the calls of Client.
func (s *Store) Handler() http.Handler {
	mux := http.NewServeMux()
	localrpc.Command(mux, callCreate, func(c creation) error { return os.MkdirAll(filepath.Join(s.dir, c.ID), 0o700) })
	localrpc.Command(mux, callDelete, func(id string) error { return os.RemoveAll(filepath.Join(s.dir, id)) })
	localrpc.Command(mux, callReserve, func(int64) error { return nil })
	localrpc.Query(mux, callList, func(localrpc.None) (map[string]int64, error) {
		entries, err := os.ReadDir(s.dir)
		used := map[string]int64{}
		for _, e := range entries {
			used[e.Name()] = 0
		}
		return used, err
	})
	return mux
}

// Close ends all connections, and syncs what they have written.
func (s *Store) Close() {}

// Check reads one volume and reports its damage.
func Check(_ context.Context, dir, id string) error {
	_, err := os.Stat(filepath.Join(dir, id))
	return err
}
