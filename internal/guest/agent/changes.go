package agent

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net/http"
	"os"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
	"agentenv/internal/guest/overlay"
)

// withTree calls fn with the root's overlay.
func (a *agent) withTree(fn func(overlay.Tree) error) (err error) {
	disk := a.disk.Load()
	if disk == nil {
		return errors.New("no image is mounted")
	}
	// A copy of the root's mount has none of those on top, so /proc, /run and volumes stay out of it.
	alone, err := unix.OpenTree(unix.AT_FDCWD, "/", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return fmt.Errorf("copy the root's mount: %w", err)
	}
	defer unix.Close(alone)
	var tree overlay.Tree
	descriptors := *a.procMount.Load() + "/self/fd"
	if tree.Merged, err = os.OpenRoot(fmt.Sprintf("%s/%d", descriptors, alone)); err != nil {
		return err
	}
	defer tree.Merged.Close()
	if tree.Upper, err = os.OpenRoot(fmt.Sprintf("%s/%d/upper", descriptors, disk.top.Fd())); err != nil {
		return err
	}
	defer tree.Upper.Close()
	return fn(tree)
}

// serveTree serves a call whose answer is all that fn sends.
func serveTree[In, Out any](a *agent, mux *http.ServeMux, path string, fn func(t overlay.Tree, in In, send func(Out) error) error) {
	mux.HandleFunc("POST "+path, plainErrors(func(w http.ResponseWriter, r *http.Request) error {
		var in In
		if err := json.NewDecoder(r.Body).Decode(&in); err != nil {
			return err
		}
		out, sent := bufio.NewWriterSize(w, 64<<10), false
		values := json.NewEncoder(out)
		err := a.withTree(func(t overlay.Tree) error {
			return fn(t, in, func(value Out) error { sent = true; return errors.Join(values.Encode(value), r.Context().Err()) })
		})
		if err != nil && sent {
			log.Printf("%s: %v", path, err)
			panic(http.ErrAbortHandler) // a clean end would pass for the whole list
		} else if err != nil {
			return err
		}
		return out.Flush()
	}))
}

func forEachFile(read func(overlay.Tree, []byte) ([]byte, error)) func(overlay.Tree, [][]byte, func([]byte) error) error {
	return func(t overlay.Tree, paths [][]byte, send func([]byte) error) error {
		for _, path := range paths {
			answer, err := read(t, path)
			if err == nil {
				err = send(answer)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
}

// serveHistory has the calls by which the host learns what a sandbox has run and changed.
func (a *agent) serveHistory(mux *http.ServeMux) {
	query(mux, guest.CallProgress, a.processes.progress)
	serveTree(a, mux, guest.CallChanges, func(t overlay.Tree, under []byte, send func(overlay.File) error) error {
		return t.Changes(string(under), send)
	})
	serveTree(a, mux, guest.CallDescribe, overlay.Tree.Describe)
	serveTree(a, mux, guest.CallHash, forEachFile(overlay.Tree.Hash))
	serveTree(a, mux, guest.CallRead, forEachFile(func(t overlay.Tree, path []byte) ([]byte, error) { return t.Read(path, guest.MaxRead) }))
}
