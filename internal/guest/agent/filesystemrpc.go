package agent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"syscall"

	"connectrpc.com/connect"

	"agentenv/internal/guest/envd"
)

// maxListing keeps one answer within a small guest's memory.
const maxListing = 100_000

// onPath serves a call on one path, which it resolves for the caller's user. The call itself runs as root, as envd's do.
func onPath[Out any](a *agent, mux *http.ServeMux, procedure string, fn func(context.Context, account, *envd.PathRequest) (Out, error)) {
	unary(mux, procedure, func(ctx context.Context, h http.Header, req *envd.PathRequest) (out Out, err error) {
		acct, err := a.account(rpcUser(h))
		if err != nil {
			return out, err
		}
		req.Path = acct.resolve(req.Path)
		return fn(ctx, acct, req)
	})
}

func (a *agent) serveFilesystem(mux *http.ServeMux) {
	onPath(a, mux, envd.FilesystemStat, func(_ context.Context, _ account, req *envd.PathRequest) (envd.EntryResponse, error) {
		return stat(req.Path)
	})
	onPath(a, mux, envd.FilesystemMakeDir, makeDir)
	onPath(a, mux, envd.FilesystemListDir, listDir)
	onPath(a, mux, envd.FilesystemRemove, func(_ context.Context, _ account, req *envd.PathRequest) (envd.Empty, error) {
		return envd.Empty{}, os.RemoveAll(req.Path)
	})
	unary(mux, envd.FilesystemMove, a.move)
	a.serveWatches(mux)
}

func notFound(path string) error {
	return connect.NewError(connect.CodeNotFound, fmt.Errorf("path '%s' does not exist", path))
}

func absent(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) }

func stat(path string) (envd.EntryResponse, error) {
	entry, err := newDescriber().describe(path)
	if absent(err) {
		err = notFound(path)
	}
	return envd.EntryResponse{Entry: entry}, err
}

func requireDir(path string) error {
	info, err := os.Stat(path)
	switch {
	case absent(err):
		return notFound(path)
	case err == nil && !info.IsDir():
		return invalid("path '%s' is not a directory", path)
	}
	return err
}

func makeDir(_ context.Context, acct account, req *envd.PathRequest) (envd.EntryResponse, error) {
	if requireDir(req.Path) == nil {
		return envd.EntryResponse{}, connect.NewError(connect.CodeAlreadyExists, fmt.Errorf("directory '%s' already exists", req.Path))
	}
	if err := acct.mkdirAll(req.Path); err != nil {
		return envd.EntryResponse{}, err
	}
	return stat(req.Path)
}

func (a *agent) move(_ context.Context, h http.Header, req *envd.MoveRequest) (out envd.EntryResponse, err error) {
	acct, err := a.account(rpcUser(h))
	if err != nil {
		return out, err
	}
	source := acct.resolve(req.Source)
	destination := acct.resolve(req.Destination)
	if _, err := stat(source); err != nil { // before any directory is made for it
		return out, err
	}
	if err := acct.mkdirAll(filepath.Dir(destination)); err != nil {
		return out, err
	}
	if err := moveFile(source, destination); err != nil {
		return out, err
	}
	return stat(destination)
}

func listDir(ctx context.Context, _ account, req *envd.PathRequest) (envd.ListDirResponse, error) {
	out := envd.ListDirResponse{Entries: []envd.Entry{}}
	files := newDescriber()
	var walk func(dir string, depth uint32) error
	walk = func(dir string, depth uint32) error {
		members, err := os.ReadDir(dir)
		for _, member := range members {
			entry, err := files.describe(filepath.Join(dir, member.Name()))
			if err == nil {
				out.Entries = append(out.Entries, entry)
				if member.IsDir() && depth > 1 {
					err = walk(entry.Path, depth-1)
				}
			}
			if len(out.Entries) > maxListing {
				return exhausted("the listing has more than %d entries; ask for less depth", maxListing)
			}
			err = errors.Join(err, ctx.Err())
			if err != nil && !absent(err) { // a file may go while we look
				return err
			}
		}
		return err
	}
	if err := requireDir(req.Path); err != nil {
		return out, err
	}
	err := walk(req.Path, req.Depth)
	return out, err
}
