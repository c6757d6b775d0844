package agent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/fsnotify/fsnotify"
	"golang.org/x/sys/unix"

	"agentenv/internal/guest/envd"
)

// networkFilesystems are those on which inotify misses the changes that other hosts make.
var networkFilesystems = []int64{unix.NFS_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.FUSE_SUPER_MAGIC}

var eventTypes = []struct {
	op   fsnotify.Op
	name string
}{
	{fsnotify.Create, "EVENT_TYPE_CREATE"}, {fsnotify.Rename, "EVENT_TYPE_RENAME"}, {fsnotify.Chmod, "EVENT_TYPE_CHMOD"},
	{fsnotify.Write, "EVENT_TYPE_WRITE"}, {fsnotify.Remove, "EVENT_TYPE_REMOVE"},
}

// watch follows the changes below one directory.
type watch struct {
	request envd.PathRequest
	notify  *fsnotify.Watcher
	// events has no buffer: while the reader is slow the kernel queues, and says so if it must drop any.
	events chan envd.FileEvent
	err    error // why events was closed
	// marker is a file without a name, which is watched too. markerPath is what its events are called.
	marker     *os.File
	markerPath string
}

// enableMarks lets mark be called. proc is where the agent's /proc is.
func (w *watch) enableMarks(proc string) error {
	fd, err := unix.MemfdCreate("marker", unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	w.marker, w.markerPath = os.NewFile(uintptr(fd), "marker"), fmt.Sprintf("%s/self/fd/%d", proc, fd)
	return w.notify.Add(w.markerPath)
}

// mark puts an empty event in the kernel's queue, behind those of all changes so far.
func (w *watch) mark() error { return w.marker.Truncate(0) }

func (w *watch) close() error {
	defer closeAll(w.marker)
	return w.notify.Close()
}

// startWatch returns a watch that is in force already, and lasts until ctx ends.
func (a *agent) startWatch(ctx context.Context, req envd.PathRequest) (*watch, error) {
	if err := requireDir(req.Path); err != nil {
		return nil, err
	}
	var stat unix.Statfs_t
	if unix.Statfs(req.Path, &stat) == nil && slices.Contains(networkFilesystems, stat.Type) && !req.AllowNetworkMounts {
		return nil, invalid("path '%s' is on a network filesystem, where changes may go unseen; allow network mounts to watch it anyway", req.Path)
	}
	notify, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, err
	}
	w := &watch{request: req, notify: notify, events: make(chan envd.FileEvent)}
	if err := errors.Join(w.enableMarks(*a.procMount.Load()), w.add(req.Path, func(string) error { return nil })); err != nil {
		return nil, errors.Join(err, w.close())
	}
	go func() {
		w.err = errors.Join(w.run(ctx), w.close())
		close(w.events)
	}()
	return w, nil
}

// add watches dir. For a recursive watch it also watches all directories below, and calls found with every path below.
func (w *watch) add(dir string, found func(path string) error) error {
	err := w.notify.Add(dir)
	if errors.Is(err, syscall.ENOSPC) {
		return exhausted("too many directories are being watched")
	}
	var members []fs.DirEntry
	if err == nil && w.request.Recursive {
		members, err = os.ReadDir(dir)
	}
	for _, member := range members {
		path := filepath.Join(dir, member.Name())
		err = found(path)
		if err == nil && member.IsDir() {
			err = w.add(path, found)
		}
		if err != nil {
			break
		}
	}
	if absent(err) { // it has gone again
		return nil
	}
	return err
}

func (w *watch) run(ctx context.Context) error {
	for {
		select {
		case event := <-w.notify.Events:
			if err := w.handle(ctx, event); err != nil {
				return err
			}
		case err := <-w.notify.Errors:
			if errors.Is(err, fsnotify.ErrEventOverflow) {
				return exhausted("changes came faster than they were read, and some were lost")
			}
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (w *watch) handle(ctx context.Context, event fsnotify.Event) error {
	if event.Name == w.markerPath {
		return w.send(ctx, envd.FileEvent{})
	}
	// What a new directory gains before it is watched would go unseen, so it is reported as created.
	var inside []string
	if w.request.Recursive && event.Has(fsnotify.Create) {
		if info, err := os.Lstat(event.Name); err == nil && info.IsDir() {
			if err := w.add(event.Name, func(path string) error { inside = append(inside, path); return ctx.Err() }); err != nil {
				return err
			}
		}
	}
	if err := w.emit(ctx, event); err != nil {
		return err
	}
	for _, path := range inside {
		if err := w.emit(ctx, fsnotify.Event{Name: path, Op: fsnotify.Create}); err != nil {
			return err
		}
	}
	return nil
}

func (w *watch) emit(ctx context.Context, event fsnotify.Event) error {
	name, err := filepath.Rel(w.request.Path, event.Name)
	if err != nil {
		return err
	}
	for _, kind := range eventTypes {
		if !event.Has(kind.op) {
			continue
		}
		out := envd.FileEvent{Name: name, Type: kind.name}
		if w.request.IncludeEntry && kind.op != fsnotify.Remove && kind.op != fsnotify.Rename {
			if entry, err := newDescriber().describe(event.Name); err == nil {
				out.Entry = &entry
			}
		}
		if err := w.send(ctx, out); err != nil {
			return err
		}
	}
	return nil
}

func (w *watch) send(ctx context.Context, event envd.FileEvent) error {
	select {
	case w.events <- event:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
