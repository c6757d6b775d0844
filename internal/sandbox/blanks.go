package sandbox

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"agentenv/imagecache"
	"agentenv/internal/guest/kernel"
	"agentenv/internal/ids"
	"agentenv/internal/records"
	"agentenv/snapshots"
	"agentenv/vmunit"
)

// ErrNotSetUp refuses work on a host that has no guest kernel yet.
var ErrNotSetUp = fmt.Errorf("%w: it has not been set up; run agentenv setup on the host", ErrUnavailable)

// LauncherConfig is what a Launcher works with.
type LauncherConfig struct {
	*Engine
	Images     *imagecache.Client
	Collector  *Collector
	KernelsDir string
	// Agent is the path of agentenv-guest.
	Agent string
}

// InstalledKernel is the kernel that new templates and starts from a disk get. Old ones keep theirs inside their snapshots.
type InstalledKernel struct {
	ID      string `json:"id"`
	Modules string `json:"modules"` // an image
}

// Blank is a booted kernel and agent with nothing mounted.
type Blank struct {
	Snapshot  string `json:"snapshot"`
	VCPUs     int    `json:"vcpus"`
	MemoryMiB int    `json:"memoryMiB"`
	// UsedAt is stored only once, when it is made.
	UsedAt time.Time `json:"usedAt"`
}

const currentKernel = "current"

// Launcher starts VMs from memory, from a disk alone or from an image. For the last two it keeps
// one blank for each size of VM.
type Launcher struct {
	LauncherConfig
	kernels    records.Table[InstalledKernel]
	blankTable records.Table[Blank]
	installed  atomic.Bool

	boots singleflight.Group

	mu      sync.Mutex
	kernel  InstalledKernel
	blanks  map[string]Blank // by all that went into them
	booting map[string]int   // by the kernel's ID
}

// KernelTable is where the installed kernel is recorded.
func KernelTable(db *records.DB) records.Table[InstalledKernel] {
	return records.NewTable[InstalledKernel](db, "kernels")
}

// BlankTable is where blanks are recorded.
func BlankTable(db *records.DB) records.Table[Blank] { return records.NewTable[Blank](db, "blanks") }

// OpenLauncher loads the kernel's record and the blanks.
func OpenLauncher(db *records.DB, config LauncherConfig) (*Launcher, error) {
	b := &Launcher{
		LauncherConfig: config, kernels: KernelTable(db), blankTable: BlankTable(db), booting: map[string]int{},
	}
	kernels, err := b.kernels.All()
	if err != nil {
		return nil, err
	}
	b.kernel = kernels[currentKernel]
	b.installed.Store(b.kernel.ID != "")
	b.Collector.Hold(b.kernel.Modules)
	if b.blanks, err = b.blankTable.All(); err != nil {
		return nil, err
	}
	for _, blank := range b.blanks {
		b.Collector.Hold(blank.Snapshot)
	}
	return b, nil
}

// Installed reports whether there is a kernel to build with.
func (b *Launcher) Installed() bool { return b.installed.Load() }

// InstallKernel makes a prepared kernel the one that new templates and starts from a disk get. modules is the stream of its modules' image.
func (b *Launcher) InstallKernel(ctx context.Context, id string, modules io.Reader) error {
	if _, err := os.Stat(filepath.Join(b.KernelsDir, id, kernel.ImageFile)); err != nil || !ids.Valid(id) {
		return fmt.Errorf("%w: the kernel %.64q has not been prepared in %s", fs.ErrInvalid, id, b.KernelsDir)
	}
	image, err := b.Collector.AddImage(func(lease string) (imagecache.Image, error) { return b.Images.Import(ctx, modules, lease) })
	if err != nil {
		return err
	}
	defer b.Collector.Release(image.ID)
	b.mu.Lock()
	defer b.mu.Unlock()
	next := InstalledKernel{ID: id, Modules: image.ID}
	if err := b.kernels.Put(currentKernel, next); err != nil {
		return err
	}
	b.Collector.Hold(next.Modules)
	b.Collector.Release(b.kernel.Modules)
	b.kernel = next
	b.installed.Store(true)
	if err := kernel.Prune(b.KernelsDir, func(other string) bool { return other == id || b.booting[other] > 0 }); err != nil {
		slog.Warn("could not remove an old guest kernel", "error", err)
	}
	return nil
}

// holdBlank returns the blank snapshot of a size, booting one if there is none. The caller must release it.
func (b *Launcher) holdBlank(ctx context.Context, vcpus, memoryMiB int) (string, error) {
	identity, err := b.Identity(ctx)
	if err != nil {
		return "", err
	}
	agent, err := kernel.AgentID(b.Agent)
	if err != nil {
		return "", fmt.Errorf("read the guest agent: %w", err)
	}
	for {
		b.mu.Lock()
		installed := b.kernel
		generation := strings.Join([]string{identity.String(), installed.ID, installed.Modules, agent, ""}, "/")
		key := fmt.Sprintf("%s%dx%d", generation, vcpus, memoryMiB)
		blank, found := b.blanks[key]
		if found {
			blank.UsedAt = time.Now().UTC()
			b.blanks[key] = blank
			b.Collector.Hold(blank.Snapshot)
		}
		b.mu.Unlock()
		if found {
			return blank.Snapshot, nil
		}
		// Those of other kernels, agents and VMMs.
		if err := b.dropBlanks(func(key string, _ Blank) bool { return !strings.HasPrefix(key, generation) }); err != nil {
			return "", err
		}
		// Others who want this size wait for the same boot, and then look again.
		var held string
		if _, err, _ = b.boots.Do(key, func() (_ any, err error) {
			held, err = b.bootBlank(context.WithoutCancel(ctx), key, installed, Blank{VCPUs: vcpus, MemoryMiB: memoryMiB})
			return nil, err
		}); err != nil {
			return "", fmt.Errorf("boot the guest kernel: %w", err)
		} else if held != "" {
			return held, nil
		}
	}
}

// Blanks lists them in no order.
func (b *Launcher) Blanks() []Blank {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Collect(maps.Values(b.blanks))
}

// DropBlank forgets one. The next VM of its size costs a boot.
func (b *Launcher) DropBlank(snapshot string) error {
	return b.dropBlanks(func(_ string, blank Blank) bool { return blank.Snapshot == snapshot })
}

func (b *Launcher) dropBlanks(match func(key string, blank Blank) bool) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	for key, blank := range b.blanks {
		if match(key, blank) {
			if err := b.blankTable.Delete(key); err != nil {
				return err
			}
			delete(b.blanks, key)
			b.Collector.Release(blank.Snapshot)
		}
	}
	return nil
}

func (b *Launcher) beginBoot(k InstalledKernel) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.kernel != k {
		return false
	}
	b.booting[k.ID]++
	b.Collector.Hold(k.Modules)
	return true
}

func (b *Launcher) endBoot(k InstalledKernel) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.booting[k.ID]--
	b.Collector.Release(k.Modules)
}

// bootBlank makes and records a blank, and returns its snapshot held for the caller too.
// It returns none if another kernel has been installed meanwhile.
func (b *Launcher) bootBlank(ctx context.Context, key string, installed InstalledKernel, blank Blank) (string, error) {
	if !b.beginBoot(installed) {
		return "", nil
	}
	defer b.endBoot(installed)
	id := installed.ID
	if err := kernel.WriteInitramfs(filepath.Join(b.KernelsDir, id), b.Agent); err != nil {
		return "", err
	}
	vm, err := b.Boot(ctx, "agentenv blank boot",
		snapshots.Platform{VCPUs: blank.VCPUs, MemoryMiB: blank.MemoryMiB, Kernel: id, Modules: installed.Modules},
		vmunit.Kernel{Image: filepath.Join(id, kernel.ImageFile), Initramfs: filepath.Join(id, kernel.InitramfsFile)})
	if err != nil {
		return "", err
	}
	defer vm.Kill()
	err = b.Keep(ctx, vm, Capture{}, func(snapshot string) error {
		b.mu.Lock()
		defer b.mu.Unlock()
		blank.Snapshot, blank.UsedAt = snapshot, time.Now().UTC()
		if err := b.blankTable.Put(key, blank); err != nil {
			return err
		}
		b.Collector.Hold(snapshot)
		b.Collector.Hold(snapshot)
		b.Collector.Release(b.blanks[key].Snapshot)
		b.blanks[key] = blank
		return nil
	})
	return blank.Snapshot, err
}
