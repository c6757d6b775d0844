package sandbox

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"

	"agentenv/guest/kernel"
	"agentenv/imagecache"
	"agentenv/internal/ids"
	"agentenv/records"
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

// installedKernel is the kernel that new templates and starts from a disk get. Old ones keep theirs inside their snapshots.
type installedKernel struct {
	ID      string `json:"id"`
	Modules string `json:"modules"` // an image
}

const currentKernel = "current"

// Launcher starts VMs from memory, from a disk alone or from an image. For the last two it keeps
// one blank snapshot for each size of VM: a booted kernel and agent with nothing mounted.
type Launcher struct {
	LauncherConfig
	kernels    records.Table[installedKernel]
	blankTable records.Table[string]
	installed  atomic.Bool

	// mu is held through a boot, so that concurrent builds wait for one blank.
	mu     sync.Mutex
	kernel installedKernel
	blanks map[string]string // snapshots by all that went into them
}

// OpenLauncher loads the kernel's record and the blanks.
func OpenLauncher(db *records.DB, config LauncherConfig) (*Launcher, error) {
	b := &Launcher{
		LauncherConfig: config, kernels: records.NewTable[installedKernel](db, "kernels"), blankTable: records.NewTable[string](db, "blanks"),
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
	for _, snapshot := range b.blanks {
		b.Collector.Hold(snapshot)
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
	defer b.Collector.Importing()()
	image, err := b.Images.Import(ctx, modules)
	if err != nil {
		return err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	next := installedKernel{ID: id, Modules: image.ID}
	if err := b.kernels.Put(currentKernel, next); err != nil {
		return err
	}
	b.Collector.Hold(next.Modules)
	b.Collector.Release(b.kernel.Modules)
	b.kernel = next
	b.installed.Store(true)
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
	b.mu.Lock()
	defer b.mu.Unlock()
	generation := strings.Join([]string{identity.String(), b.kernel.ID, b.kernel.Modules, agent, ""}, "/")
	key := fmt.Sprintf("%s%dx%d", generation, vcpus, memoryMiB)
	if b.blanks[key] == "" {
		if err := b.dropBlanksLocked(generation); err != nil {
			return "", err
		}
		if err := b.bootBlankLocked(ctx, key, vcpus, memoryMiB); err != nil {
			return "", fmt.Errorf("boot the guest kernel: %w", err)
		}
	}
	b.Collector.Hold(b.blanks[key])
	return b.blanks[key], nil
}

// dropBlanksLocked forgets the blanks of other kernels, agents and VMMs.
func (b *Launcher) dropBlanksLocked(generation string) error {
	for key, snapshot := range b.blanks {
		if !strings.HasPrefix(key, generation) {
			if err := b.blankTable.Delete(key); err != nil {
				return err
			}
			delete(b.blanks, key)
			b.Collector.Release(snapshot)
		}
	}
	return nil
}

func (b *Launcher) bootBlankLocked(ctx context.Context, key string, vcpus, memoryMiB int) error {
	id := b.kernel.ID
	if err := kernel.WriteInitramfs(filepath.Join(b.KernelsDir, id), b.Agent); err != nil {
		return err
	}
	vm, err := b.Boot(ctx, "agentenv blank boot",
		snapshots.Machine{VCPUs: vcpus, MemoryMiB: memoryMiB, Kernel: id, Modules: b.kernel.Modules},
		vmunit.Kernel{Image: filepath.Join(id, kernel.ImageFile), Initramfs: filepath.Join(id, kernel.InitramfsFile)})
	if err != nil {
		return err
	}
	defer vm.Kill()
	return b.Keep(ctx, vm, Capture{}, func(snapshot string) error {
		if err := b.blankTable.Put(key, snapshot); err != nil {
			return err
		}
		b.blanks[key] = snapshot
		b.Collector.Hold(snapshot)
		return nil
	})
}
