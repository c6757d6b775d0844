package templates

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"agentenv/guest"
	"agentenv/imagecache"
	"agentenv/sandbox"
)

// Size is the size of a template's sandboxes.
type Size struct {
	VCPUs     int `json:"vcpus"`
	MemoryMiB int `json:"memoryMiB"`
	DiskMiB   int `json:"diskMiB"`
}

// Check refuses a size that a VM cannot have.
func (s Size) Check() error {
	const maxVCPUs, minMemory, maxMemory, minDisk, maxDisk = 32, 256, 256 << 10, 256, 1 << 20
	switch {
	case s.VCPUs < 1 || s.VCPUs > maxVCPUs:
		return fmt.Errorf("%w number of CPUs %d: use 1 to %d", ErrInvalid, s.VCPUs, maxVCPUs)
	case s.MemoryMiB < minMemory || s.MemoryMiB > maxMemory || s.MemoryMiB%2 != 0:
		return fmt.Errorf("%w memory size %d MiB: use an even number from %d to %d", ErrInvalid, s.MemoryMiB, minMemory, maxMemory)
	case s.DiskMiB < minDisk || s.DiskMiB > maxDisk:
		return fmt.Errorf("%w disk size %d MiB: use %d to %d", ErrInvalid, s.DiskMiB, minDisk, maxDisk)
	}
	return nil
}

// Source is an image in a registry, or else the stream of a local one.
type Source struct {
	Remote *imagecache.Remote
	Stream io.Reader
}

// Pull makes a template of an image. Zeros in size mean the host's defaults. A failure leaves any old build in place.
func (c *Catalog) Pull(ctx context.Context, reference string, source Source, size Size) (t Template, err error) {
	name, err := ParseName(reference)
	if err != nil {
		return t, err
	}
	defaults := c.defaults
	size = Size{cmp.Or(size.VCPUs, defaults.VCPUs), cmp.Or(size.MemoryMiB, defaults.MemoryMiB), cmp.Or(size.DiskMiB, defaults.DiskMiB)}
	if err := size.Check(); err != nil {
		return t, err
	}
	if !c.launcher.Installed() {
		return t, sandbox.ErrNotSetUp
	}
	defer c.collector.Importing()()
	var image imagecache.Image
	if source.Remote != nil {
		image, err = c.launcher.Images.Pull(ctx, *source.Remote)
	} else {
		image, err = c.launcher.Images.Import(ctx, source.Stream)
	}
	if err != nil {
		return t, err
	}
	build := Build{Image: image.ID, Shape: sandbox.Shape{
		VCPUs: size.VCPUs, MemoryMiB: size.MemoryMiB, DiskMiB: size.DiskMiB,
		Root: guest.Root{Env: image.Env, User: image.User, WorkingDir: image.WorkingDir},
	}}
	err = c.fromImage(ctx, build, func(build Build) (err error) {
		t, err = c.add(name, build)
		return err
	})
	return t, err
}
