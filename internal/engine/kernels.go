package engine

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"agentenv/imagecache"
	"agentenv/internal/collector"
	"agentenv/internal/guest/kernel"
	"agentenv/internal/ids"
	"agentenv/internal/records"
)

// ErrNotSetUp refuses work on a host that has no guest kernel yet.
var ErrNotSetUp = fmt.Errorf("%w: it has not been set up; run agentenv setup on the host", ErrUnavailable)

// Kernel is the guest kernel that new templates and starts from a disk get. Old snapshots keep theirs in their memory.
type Kernel struct {
	ID      string `json:"id"`
	Modules string `json:"modules"` // an image
}

const currentKernel = "current"

// KernelTable is where the installed kernel is recorded.
func KernelTable(db *records.DB) records.Table[Kernel] {
	return records.NewTable[Kernel](db, "kernels")
}

// Importer adds an image from a stream to the image service.
type Importer interface {
	Import(ctx context.Context, stream io.Reader, lease string) (imagecache.Image, error)
}

// Kernels keeps the installed kernel, and any older one that a VM is still booting.
type Kernels struct {
	dir       string
	table     records.Table[Kernel]
	holds     *collector.Holds
	images    Importer
	installed atomic.Bool

	mu      sync.Mutex
	current Kernel
	modules *collector.Hold
	booting map[string]int // by the kernel's ID
}

// OpenKernels loads the record of the kernel. dir has a folder for each kernel that has been prepared.
func OpenKernels(db *records.DB, dir string, holds *collector.Holds, images Importer) (*Kernels, error) {
	k := &Kernels{dir: dir, table: KernelTable(db), holds: holds, images: images, booting: map[string]int{}}
	all, err := k.table.All()
	if err != nil {
		return nil, err
	}
	k.current = all[currentKernel]
	k.modules = holds.Hold(k.current.Modules)
	k.installed.Store(k.current.ID != "")
	return k, nil
}

// Installed reports whether there is a kernel to boot.
func (k *Kernels) Installed() bool { return k.installed.Load() }

// Install makes a prepared kernel the current one. modules is the stream of its modules' image.
func (k *Kernels) Install(ctx context.Context, id string, modules io.Reader) error {
	if _, err := os.Stat(filepath.Join(k.dir, id, kernel.ImageFile)); err != nil || !ids.Valid(id) {
		return fmt.Errorf("%w: the kernel %.64q has not been prepared in %s", fs.ErrInvalid, id, k.dir)
	}
	image, hold, err := k.holds.AddImage(func(lease string) (imagecache.Image, error) { return k.images.Import(ctx, modules, lease) })
	if err != nil {
		return err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	next := Kernel{ID: id, Modules: image.ID}
	if err := k.table.Put(currentKernel, next); err != nil {
		hold.Close()
		return err
	}
	k.modules.Close()
	k.current, k.modules = next, hold
	k.installed.Store(true)
	if err := kernel.Prune(k.dir, func(other string) bool { return other == id || k.booting[other] > 0 }); err != nil {
		slog.Warn("could not remove an old guest kernel", "error", err)
	}
	return nil
}

// use returns the current kernel, whose files stay until done is called.
func (k *Kernels) use() (current Kernel, done func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	current = k.current
	k.booting[current.ID]++
	modules := k.holds.Hold(current.Modules)
	return current, func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.booting[current.ID]--
		modules.Close()
	}
}
