package fakevm

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/json"
	"hash/crc32"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
	"agentenv/internal/guest/overlay"
)

// files returns those that are not only in memory, as if all were at the root.
func (vm *vm) files() map[string]string {
	all := map[string]string{}
	vm.host.locked(func() {
		for _, name := range slices.AppendSeq(slices.Collect(maps.Keys(vm.disk)), maps.Keys(vm.memory)) {
			if content, found := vm.read(name); found && !strings.HasPrefix(name, "/dev/shm/") {
				all[path.Join("/", name)] = content
			}
		}
	})
	return all
}

func serveEach[In any](vm *vm, mux *http.ServeMux, call string, fn func(files map[string]string, in In, send func(any))) {
	mux.HandleFunc(call, func(w http.ResponseWriter, r *http.Request) {
		var in In
		_ = json.NewDecoder(r.Body).Decode(&in)
		fn(vm.files(), in, func(value any) { _ = json.NewEncoder(w).Encode(value) })
	})
}

func describe(name, content string) overlay.File {
	return overlay.File{Path: []byte(name), Mode: unix.S_IFREG | 0o644, Size: int64(len(content)), Changed: int64(crc32.ChecksumIEEE([]byte(content)))}
}

func (vm *vm) serveFiles(mux *http.ServeMux) {
	// A fake command ends with its stream, so there is never one to ask about.
	handle(vm, mux, guest.CallProgress, func(guest.ProgressQuery) any { return map[string]guest.Progress{} })
	mux.HandleFunc(guest.CallLayer, func(w http.ResponseWriter, _ *http.Request) {
		out, files := tar.NewWriter(w), vm.files()
		for _, name := range slices.Sorted(maps.Keys(files)) {
			_ = out.WriteHeader(&tar.Header{Name: name[1:], Mode: 0o644, Size: int64(len(files[name]))})
			_, _ = out.Write([]byte(files[name]))
		}
		_ = out.Close()
	})
	serveEach(vm, mux, guest.CallChanges, func(files map[string]string, under []byte, send func(any)) {
		for name, content := range files {
			if overlay.Within(name, string(under)) {
				send(describe(name, content))
			}
		}
	})
	serveEach(vm, mux, guest.CallDescribe, func(files map[string]string, wanted []overlay.Wanted, send func(any)) {
		for _, w := range wanted {
			if content, found := files[string(w.Path)]; found {
				send(describe(string(w.Path), content))
			}
		}
	})
	serveEach(vm, mux, guest.CallHash, func(files map[string]string, paths [][]byte, send func(any)) {
		for _, name := range paths {
			sum := sha256.Sum256([]byte(files[string(name)]))
			send(sum[:])
		}
	})
	serveEach(vm, mux, guest.CallRead, func(files map[string]string, paths [][]byte, send func(any)) {
		for _, name := range paths {
			send([]byte(files[string(name)]))
		}
	})
}

func (vm *vm) sendArchive(w http.ResponseWriter, r *http.Request) {
	name := path.Join("/", r.URL.Query().Get("path"))
	content, found := vm.files()[name]
	if !found {
		http.Error(w, name+" does not exist", http.StatusNotFound)
		return
	}
	out := tar.NewWriter(w)
	_ = out.WriteHeader(&tar.Header{Name: ".", Mode: 0o644, Size: int64(len(content))})
	_, _ = out.Write([]byte(content))
	_ = out.Close()
}
