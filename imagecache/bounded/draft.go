package bounded

import (
	"os"
	"path/filepath"

	"agentenv/internal/durable"
	"agentenv/internal/fault"
)

var (
	kind                    = durable.NewKind("pull")
	writePoint, removePoint = fault.New("pull.write"), fault.New("evict.remove")
)

// Draft is a file that is being written. It counts towards the limit from its first byte.
type Draft struct {
	folder         *Folder
	file           *os.File
	size, reserved int64
}

// Create starts a file. Discard must be called on it, even after Commit.
func (f *Folder) Create() (*Draft, error) {
	d := &Draft{folder: f}
	err := d.reserve(0)
	if err == nil {
		if d.file, err = kind.CreateTemp(f.dir); err != nil {
			d.Discard()
		}
	}
	return d, err
}

func (d *Draft) reserve(size int64) error {
	more := charge(size) - d.reserved
	f := d.folder
	if more <= 0 {
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.makeRoom(more); err != nil {
		return err
	}
	f.used += more
	d.reserved += more
	return nil
}

func (d *Draft) Write(p []byte) (int, error) {
	if err := durable.Step(writePoint, func() error { return d.reserve(d.size + int64(len(p))) }); err != nil {
		return 0, err
	}
	n, err := d.file.Write(p)
	d.size += int64(n)
	return n, err
}

// Commit gives the file its name, in place of any other of that name. Only an Index is made durable.
func (d *Draft) Commit(name string, class Class) error {
	if class == Index {
		if err := kind.Sync(d.file); err != nil {
			return err
		}
	}
	if err := d.rename(name, class); err != nil {
		return err
	}
	if class != Index {
		return nil
	}
	return kind.SyncDir(filepath.Dir(d.folder.Path(name)))
}

func (d *Draft) rename(name string, class Class) error {
	f := d.folder
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := kind.Rename(d.file, f.Path(name)); err != nil {
		return err
	}
	if old := f.files[name]; old != nil {
		class = max(class, old.class)
		f.forget(old)
	}
	f.enter(&file{name: name, size: d.reserved, class: class})
	d.reserved = 0
	return nil
}

// Discard removes the file unless it was committed.
func (d *Draft) Discard() {
	if d.file != nil {
		durable.Discard(d.file)
	}
	d.folder.mu.Lock()
	defer d.folder.mu.Unlock()
	d.folder.used -= d.reserved
	d.reserved = 0
	d.file = nil
}

// Put stores a file that consists of parts.
func (f *Folder) Put(name string, class Class, parts ...[]byte) error {
	d, err := f.Create()
	if err != nil {
		return err
	}
	defer d.Discard()
	for _, part := range parts {
		if _, err := d.Write(part); err != nil {
			return err
		}
	}
	return d.Commit(name, class)
}
