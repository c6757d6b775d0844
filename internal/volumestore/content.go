package volumestore

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"

	"agentenv/internal/localrpc"
	"agentenv/internal/volumestore/tree"
)

// These are E2B's. The modes let every user of a sandbox change what the API has made.
const (
	defaultOwner                 = 9090
	defaultFileMode, defaultMode = 0o666, 0o777
	maxDepth                     = 10
)

func (s *Store) serveContent(mux *http.ServeMux) {
	for call, do := range map[string]func(tree.Paths, Request) (tree.Inode, error){
		callStat:   func(p tree.Paths, r Request) (tree.Inode, error) { return p.Stat(r.Path, false) },
		callChange: func(p tree.Paths, r Request) (tree.Inode, error) { return p.Set(r.Path, r.settings()) },
		callMkdir: func(p tree.Paths, r Request) (tree.Inode, error) {
			return p.Mkdir(r.Path, r.settingsOr(defaultMode), r.parents())
		},
		callRemove: func(p tree.Paths, r Request) (tree.Inode, error) {
			if r.Path == "/" {
				return tree.Inode{}, localrpc.Invalid("a volume's top folder cannot be removed")
			}
			return tree.Inode{}, p.RemoveAll(r.Path)
		},
	} {
		localrpc.Query(mux, call, func(r Request) (e Entry, err error) {
			err = s.withPath(r, func(v *volume, r Request) error {
				i, err := do(v.Paths(), r)
				e = describe(r.Path, i)
				return err
			})
			return e, err
		})
	}
	for call, do := range map[string]func(transfer) error{callRead: transfer.read, callWrite: transfer.write, callReadDir: transfer.readDir} {
		mux.HandleFunc("POST "+call, func(w http.ResponseWriter, hr *http.Request) {
			var r Request
			err := json.Unmarshal([]byte(hr.URL.Query().Get("request")), &r)
			if err == nil {
				err = s.withPath(r, func(v *volume, r Request) error {
					defer cutWith(v.ctx, w)()
					return do(transfer{v, r, w, hr.Body})
				})
			}
			if err != nil {
				localrpc.Reply(w, nil, err)
			}
		})
	}
}

// cutWith fails a request's reads and writes when ctx ends, unless stop is called first.
func cutWith(ctx context.Context, w http.ResponseWriter) (stop func()) {
	cut := make(chan struct{})
	cancel := context.AfterFunc(ctx, func() {
		defer close(cut)
		conn := http.NewResponseController(w)
		_, _ = conn.SetReadDeadline(time.Now()), conn.SetWriteDeadline(time.Now())
	})
	return func() {
		if !cancel() {
			<-cut
		}
	}
}

// withPath checks a request, and gives use its volume and the request with a clean path.
func (s *Store) withPath(r Request, use func(*volume, Request) error) error {
	switch {
	case len(r.Path) > tree.MaxPath || strings.Contains(r.Path, "\x00"):
		return localrpc.Invalid("a path must have at most %d bytes, and no zero byte", tree.MaxPath)
	case r.Mode != nil && *r.Mode > 0o7777:
		return localrpc.Invalid("mode must be at most 4095, which is 7777 in octal, not %d", *r.Mode)
	case r.Depth > maxDepth:
		return localrpc.Invalid("depth must be at most %d, not %d", maxDepth, r.Depth)
	}
	r.Path = path.Clean("/" + r.Path)
	return s.with(r.Volume, func(v *volume) error { return explain(r.Path, use(v, r)) })
}

// explain puts the failure of a call in the words and kinds of the content API.
func explain(path string, err error) error {
	switch errno, _ := errors.AsType[syscall.Errno](err); errno {
	case syscall.ENOENT, syscall.ESTALE:
		return localrpc.NotFound("the path %.200q, or a folder on the way to it, does not exist", path)
	case syscall.EEXIST:
		return localrpc.Exists("the path %.200q exists already", path)
	case syscall.EINVAL:
		return localrpc.Invalid("the path %.200q is not that of a regular file", path)
	case syscall.ENOTDIR, syscall.EISDIR, syscall.ELOOP, syscall.ENAMETOOLONG:
		return localrpc.Invalid("the path %.200q cannot be used: %v", path, errno)
	}
	return err
}

func (r Request) settings() tree.Settings { return tree.Settings{UID: r.UID, GID: r.GID, Mode: r.Mode} }

func (r Request) settingsOr(mode uint32) tree.Settings {
	owner := new(uint32(defaultOwner))
	return tree.Settings{UID: cmp.Or(r.UID, owner), GID: cmp.Or(r.GID, owner), Mode: cmp.Or(r.Mode, &mode)}
}

// parents describes the folders that Force makes. They get the owner, but not a mode that may be meant for a file.
func (r Request) parents() *tree.Settings {
	if !r.Force {
		return nil
	}
	r.Mode = nil
	return new(r.settingsOr(defaultMode))
}

var entryTypes = map[uint32]string{syscall.S_IFREG: "file", syscall.S_IFDIR: "directory", syscall.S_IFLNK: "symlink"}

func describe(at string, i tree.Inode) Entry {
	return Entry{
		Name: path.Base(at), Path: at, Type: cmp.Or(entryTypes[i.Mode&syscall.S_IFMT], "unknown"), Target: i.Target,
		Size: i.Size, Mode: i.Mode & 0o7777, UID: i.UID, GID: i.GID,
		Atime: time.Unix(0, i.Atime).UTC(), Mtime: time.Unix(0, i.Mtime).UTC(), Ctime: time.Unix(0, i.Ctime).UTC(),
	}
}

// transfer is a call whose body or answer is a stream. Once it has begun to answer, it can fail only by breaking the connection.
type transfer struct {
	volume *volume
	Request
	w    http.ResponseWriter
	body io.Reader
}

func (t transfer) write() error {
	i, err := t.volume.Paths().Put(tree.Upload{Path: t.Path, Given: t.settings(), Defaults: t.settingsOr(defaultFileMode), Parents: t.parents()}, t.body)
	if err == nil {
		localrpc.Reply(t.w, describe(t.Path, i), nil)
	}
	return err
}

// read answers with the size in eight bytes, and then the content.
func (t transfer) read() error {
	content, size, err := t.volume.Paths().Open(t.Path)
	if err != nil {
		return err
	}
	defer content.Close()
	t.w.Header().Set("Content-Length", fmt.Sprint(8+size))
	if binary.Write(t.w, binary.BigEndian, size) == nil {
		_, _ = io.CopyN(t.w, content, size) // net/http breaks the connection of an answer that is short
	}
	return nil
}

func (t transfer) readDir() error {
	dir, err := t.volume.Paths().Stat(t.Path, true)
	if err != nil {
		return err
	}
	if !dir.Is(syscall.S_IFDIR) {
		return syscall.ENOTDIR
	}
	out := bufio.NewWriter(t.w)
	_ = out.WriteByte('[') // an error stays, and comes again from Flush
	comma := ""
	err = t.walk(dir.Number, t.Path, max(1, t.Depth), func(e Entry) error {
		_, _ = out.WriteString(comma)
		comma = ","
		return json.NewEncoder(out).Encode(e)
	})
	if err != nil || out.WriteByte(']') != nil || out.Flush() != nil {
		panic(http.ErrAbortHandler)
	}
	return nil
}

// walk visits a folder's entries, each followed by those below it. It does not follow links.
func (t transfer) walk(dir uint64, at string, depth int, visit func(Entry) error) error {
	const page = 256
	for cookie := uint64(0); ; {
		_, entries, err := t.volume.List(dir, cookie, page)
		if errors.Is(err, syscall.ESTALE) { // it has been removed meanwhile
			return nil
		} else if err != nil || len(entries) == 0 {
			return err
		}
		cookie = entries[len(entries)-1].Cookie
		for _, e := range slices.DeleteFunc(entries, func(e tree.Entry) bool { return e.Name == "." || e.Name == ".." }) {
			below := path.Join(at, e.Name)
			if err = visit(describe(below, e.Inode)); err == nil && depth > 1 && e.Is(syscall.S_IFDIR) {
				err = t.walk(e.Number, below, depth-1, visit)
			}
			if err != nil {
				return err
			}
		}
	}
}
