package build

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"agentenv/internal/durable"
)

var uploadFile = durable.NewKind("upload")

// ErrTooLarge refuses an upload.
var ErrTooLarge = errors.New("too large")

// Uploads keeps the archives of COPY steps and the contexts of Dockerfiles as they were sent. The host never reads what is in them.
type Uploads struct {
	dir   string
	limit int64

	mu    sync.Mutex
	files map[string]upload
	// arriving is the room that is promised to uploads under way.
	arriving int64
}

type upload struct {
	size   int64
	usedAt time.Time
}

// uploadName starts with the format's version. Since a hash cannot be verified, it counts only for its own template.
func uploadName(templateID, hash string) string { return "1-" + templateID + "-" + hash }

// OpenUploads takes a folder, and the most bytes to keep in it.
func OpenUploads(dir string, limit int64) (*Uploads, error) {
	u := &Uploads{dir: dir, limit: limit, files: map[string]upload{}}
	names, err := durable.OpenDir(dir)
	for _, name := range names {
		if info, err := os.Stat(filepath.Join(dir, name)); err == nil {
			u.files[name] = upload{info.Size(), info.ModTime()}
		}
	}
	return u, err
}

func (u *Uploads) has(name string) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	f, ok := u.files[name]
	if ok {
		u.files[name] = upload{f.size, time.Now()}
	}
	return ok
}

func (u *Uploads) open(name string) (*os.File, error) {
	f, err := os.Open(filepath.Join(u.dir, name))
	if err != nil {
		return nil, fmt.Errorf("its files are gone; build again: %w", err)
	}
	return f, nil
}

// makeRoom removes the least recently used files that are not needed.
func (u *Uploads) makeRoom(size int64, needed map[string]bool) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	used := u.arriving + size
	for _, f := range u.files {
		used += max(f.size, 4096)
	}
	for _, name := range slices.SortedFunc(maps.Keys(u.files), func(a, b string) int { return u.files[a].usedAt.Compare(u.files[b].usedAt) }) {
		if used > u.limit && !needed[name] {
			used -= max(u.files[name].size, 4096)
			u.removeLocked(name)
		}
	}
	if used > u.limit {
		return fmt.Errorf("%w: the files of unfinished builds fill builds.max_uploads_size", syscall.ENOSPC)
	}
	u.arriving += size
	return nil
}

func (u *Uploads) removeLocked(name string) {
	_ = os.Remove(filepath.Join(u.dir, name)) // one that stays is counted again at the next start
	delete(u.files, name)
}

func (u *Uploads) removeOf(templateID string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for name := range u.files {
		if strings.HasPrefix(name, uploadName(templateID, "")) {
			u.removeLocked(name)
		}
	}
}

func (u *Uploads) put(name string, content io.Reader, size int64, needed map[string]bool) error {
	if err := u.makeRoom(size, needed); err != nil {
		return err
	}
	var named bool
	defer func() {
		u.mu.Lock()
		defer u.mu.Unlock()
		u.arriving -= size
		if named {
			u.files[name] = upload{size, time.Now()}
		}
	}()
	f, err := uploadFile.CreateTemp(u.dir)
	if err != nil {
		return err
	}
	defer durable.Discard(f)
	if _, err := io.CopyN(f, content, size); err != nil {
		return fmt.Errorf("receive the archive: %w", err)
	}
	if err := uploadFile.Sync(f); err != nil {
		return err
	}
	if err := uploadFile.Rename(f, filepath.Join(u.dir, name)); err != nil {
		return err
	}
	named = true
	return uploadFile.SyncDir(u.dir)
}

func (u *Uploads) bytesOf(templateIDs map[string]bool) (bytes int64) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for name, f := range u.files {
		if parts := strings.Split(name, "-"); len(parts) > 1 && templateIDs[parts[1]] {
			bytes += f.size
		}
	}
	return bytes
}
