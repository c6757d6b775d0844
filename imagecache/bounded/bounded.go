// Package bounded keeps a folder of files that can be made again within a hard limit.
// Space is reserved before it is written, so the limit holds at every instant.
package bounded

import (
	"container/list"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"

	"agentenv/internal/durable"
)

// Limits say how much a folder may take.
type Limits struct {
	// Max bounds the size of the files plus Elsewhere, which is space outside the folder that counts towards the same limit.
	Max, Elsewhere int64
	// MinFree is what is left free on the filesystem.
	MinFree int64
}

type file struct {
	name  string
	size  int64 // as charged
	class Class
	place *list.Element // nil while held
	// firstRead is the offset of the first read, plus one. It is zero if the file has not been read.
	firstRead int64
}

// Folder is a set of files, named by paths of the form kind/name.
type Folder struct {
	dir string
	// Yield, if set, is asked to evict when the filesystem is too full for this folder.
	Yield *Folder

	mu     sync.Mutex
	limits Limits
	files  map[string]*file
	holds  map[string]int
	queues [classes]queue
	// used counts every file, and the reservations of those being written.
	used        int64
	keepIndexes bool
	evictions   int64
}

// charge is what a file takes, with its entry in the directory.
func charge(size int64) int64 { return (size+4095)&^4095 + 256 }

// Open takes over the files in dir. kinds gives the class that those of each subfolder start in.
// No Index is evicted until ReleaseIndexes, since their holds are not known yet.
func Open(dir string, kinds map[string]Class, limits Limits) (*Folder, error) {
	f := &Folder{dir: dir, limits: limits, files: map[string]*file{}, holds: map[string]int{}, keepIndexes: true}
	type aged struct {
		file
		time time.Time
	}
	var found []aged
	for kind, class := range kinds {
		names, err := durable.OpenDir(f.Path(kind))
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			info, err := os.Stat(f.Path(kind + "/" + name))
			if err != nil {
				return nil, err
			}
			found = append(found, aged{file{name: kind + "/" + name, size: charge(info.Size()), class: class}, info.ModTime()})
		}
	}
	slices.SortFunc(found, func(a, b aged) int { return a.time.Compare(b.time) })
	for _, old := range found {
		f.used += old.size
		f.enter(new(old.file))
	}
	_, err := durable.OpenDir(dir) // for the drafts
	return f, err
}

// Peek returns a folder that another process may be using. Only Path may be called on it.
func Peek(dir string) *Folder { return &Folder{dir: dir} }

// Path is where a file is.
func (f *Folder) Path(name string) string { return filepath.Join(f.dir, name) }

// SetLimits evicts what the new limits have no room for, as far as that can be done.
func (f *Folder) SetLimits(limits Limits) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.limits = limits
	f.trimLocked()
}

// Trim evicts until the filesystem has MinFree free again.
func (f *Folder) Trim() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.trimLocked()
}

func (f *Folder) trimLocked() {
	_ = f.makeRoom(0) // the next write reports a lack of room
}

// ReleaseIndexes lets Index files be evicted. Call it once every one that is in use is held.
func (f *Folder) ReleaseIndexes() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.keepIndexes = false
	f.trimLocked()
}

// Hold keeps files from eviction until the matching Release. They need not exist yet.
func (f *Folder) Hold(names ...string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, name := range names {
		f.holds[name]++
		if f.files[name] != nil {
			f.dequeue(f.files[name])
		}
	}
}

// Release undoes a Hold.
func (f *Folder) Release(names ...string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, name := range names {
		f.holds[name]--
		if f.holds[name] > 0 {
			continue
		}
		delete(f.holds, name)
		if f.files[name] != nil {
			f.enqueue(f.files[name], f.files[name].class)
		}
	}
}

// Has reports whether all the files are there.
func (f *Folder) Has(names ...string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return !slices.ContainsFunc(names, func(name string) bool { return f.files[name] == nil })
}

// Remove deletes a file, even one that is held.
func (f *Folder) Remove(name string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if found := f.files[name]; found != nil {
		return f.remove(found)
	}
	return nil
}

// Clear deletes the files that are not held, with or without the Index ones.
func (f *Folder) Clear(indexes bool) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	var errs []error
	for _, found := range f.files {
		if found.place != nil && (found.class != Index || indexes && !f.keepIndexes) {
			errs = append(errs, f.remove(found))
		}
	}
	return errors.Join(errs...)
}

func (f *Folder) enter(added *file) {
	f.files[added.name] = added
	f.enqueue(added, added.class)
}

func (f *Folder) forget(old *file) {
	f.dequeue(old)
	delete(f.files, old.name)
	f.used -= old.size
}

func (f *Folder) remove(old *file) error {
	if err := durable.Remove(removePoint, f.Path(old.name)); err != nil {
		return err
	}
	f.forget(old)
	return nil
}

// fullError is ENOSPC with its cause.
type fullError string

func (e fullError) Error() string { return string(e) }
func (fullError) Unwrap() error   { return syscall.ENOSPC }

// shortage returns a fullError if more bytes would not fit.
func (f *Folder) shortage(more int64) error {
	// The margin is for directories, which do not shrink.
	if f.used+f.limits.Elsewhere+more > f.limits.Max-f.limits.Max/50 {
		return fullError(fmt.Sprintf("the image cache is full of pins and the indexes of images in use: cache.max_size is %s", humanize.IBytes(uint64(f.limits.Max))))
	}
	var stat syscall.Statfs_t
	if err := syscall.Statfs(f.dir, &stat); err != nil {
		return err
	}
	if free := int64(stat.Bavail) * stat.Bsize; free-more < f.limits.MinFree {
		return fullError(fmt.Sprintf("the data folder's filesystem has %s free, and cache.min_free with the reserve for pauses keeps %s from images",
			humanize.IBytes(uint64(free)), humanize.IBytes(uint64(f.limits.MinFree))))
	}
	return nil
}

func (f *Folder) makeRoom(more int64) error {
	err := f.shortage(more)
	if err != nil && f.Yield != nil {
		f.Yield.Trim()
		err = f.shortage(more)
	}
	for ; errors.Is(err, syscall.ENOSPC); err = f.shortage(more) {
		victim := f.victim()
		if victim == nil {
			break
		}
		if err := f.remove(victim); err != nil {
			return err
		}
		f.evictions++
	}
	return err
}

// Usage is what a folder takes.
type Usage struct {
	// Bytes includes files that are being written. Indexes is the part of it in that class.
	Bytes, Indexes int64
	Evictions      int64
}

// Usage returns the present figures.
func (f *Folder) Usage() Usage {
	f.mu.Lock()
	defer f.mu.Unlock()
	u := Usage{Bytes: f.used, Indexes: f.queues[Index].bytes, Evictions: f.evictions}
	for name := range f.holds {
		if held := f.files[name]; held != nil && held.class == Index {
			u.Indexes += held.size
		}
	}
	return u
}
