package agent

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net/http"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
	"agentenv/internal/guest/overlay"
)

// rootFiles tells the host what a sandbox has changed.
type rootFiles struct {
	// disk is nil until an image is mounted.
	disk      *atomic.Pointer[drive]
	procMount *atomic.Pointer[string]
}

// withTree calls fn with the root's overlay.
func (f rootFiles) withTree(fn func(overlay.Tree) error) (err error) {
	disk := f.disk.Load()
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
	descriptors := *f.procMount.Load() + "/self/fd"
	if tree.Merged, err = os.OpenRoot(fmt.Sprintf("%s/%d", descriptors, alone)); err != nil {
		return err
	}
	defer tree.Merged.Close()
	if tree.Upper, err = os.OpenRoot(fmt.Sprintf("%s/%d/upper", descriptors, disk.top.Fd())); err != nil {
		return err
	}
	defer tree.Upper.Close()
	tree.Index = fmt.Sprintf("%s/%d/work/index", descriptors, disk.top.Fd())
	return fn(tree)
}

// serveTree serves a call whose answer is all that fn sends.
func serveTree[In, Out any](f rootFiles, mux *http.ServeMux, path string, fn func(t overlay.Tree, in In, send func(Out) error) error) {
	mux.HandleFunc("POST "+path, plainErrors(func(w http.ResponseWriter, r *http.Request) error {
		var in In
		if err := json.NewDecoder(r.Body).Decode(&in); err != nil {
			return err
		}
		out, sent := bufio.NewWriterSize(w, 64<<10), false
		values := json.NewEncoder(out)
		err := f.withTree(func(t overlay.Tree) error {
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

// sendLayer checks first, since a failure in the middle could not say why.
func (f rootFiles) sendLayer(w http.ResponseWriter, _ *http.Request) error {
	return f.withTree(func(t overlay.Tree) error {
		layer, err := t.PlanLayer()
		if err != nil {
			return err
		}
		out := bufio.NewWriterSize(w, 256<<10)
		if err := errors.Join(layer.Write(out), out.Flush()); err != nil {
			log.Printf("%s: %v", guest.CallLayer, err)
			panic(http.ErrAbortHandler) // a clean end would pass for the whole
		}
		return nil
	})
}

func (f rootFiles) serve(mux *http.ServeMux) {
	mux.HandleFunc("POST "+guest.CallLayer, plainErrors(f.sendLayer))
	serveTree(f, mux, guest.CallChanges, func(t overlay.Tree, under []byte, send func(overlay.File) error) error {
		return t.Changes(string(under), send)
	})
	serveTree(f, mux, guest.CallDescribe, overlay.Tree.Describe)
	serveTree(f, mux, guest.CallHash, forEachFile(overlay.Tree.Hash))
	serveTree(f, mux, guest.CallRead, forEachFile(func(t overlay.Tree, path []byte) ([]byte, error) { return t.Read(path, guest.MaxRead) }))
}
