package templates

import (
	"cmp"
	"fmt"

	"agentenv/internal/engine"
	"agentenv/internal/guest"
)

const maxVCPUs, minMemory, maxMemory, minDisk = 32, 256, 256 << 10, 256

// MaxDiskMiB is the largest disk that a sandbox can have.
const MaxDiskMiB = 1 << 20

// Size is the size of a template's sandboxes.
type Size struct {
	VCPUs     int `json:"vcpus"`
	MemoryMiB int `json:"memoryMiB"`
	DiskMiB   int `json:"diskMiB"`
}

// Check refuses a size that a VM cannot have.
func (s Size) Check() error {
	switch {
	case s.VCPUs < 1 || s.VCPUs > maxVCPUs:
		return fmt.Errorf("%w number of CPUs %d: use 1 to %d", ErrInvalid, s.VCPUs, maxVCPUs)
	case s.MemoryMiB < minMemory || s.MemoryMiB > maxMemory || s.MemoryMiB%2 != 0:
		return fmt.Errorf("%w memory size %d MiB: use an even number from %d to %d", ErrInvalid, s.MemoryMiB, minMemory, maxMemory)
	case s.DiskMiB < minDisk || s.DiskMiB > MaxDiskMiB:
		return fmt.Errorf("%w disk size %d MiB: use %d to %d", ErrInvalid, s.DiskMiB, minDisk, MaxDiskMiB)
	}
	return nil
}

// Or fills in the zeros from another size.
func (s Size) Or(other Size) Size {
	return Size{cmp.Or(s.VCPUs, other.VCPUs), cmp.Or(s.MemoryMiB, other.MemoryMiB), cmp.Or(s.DiskMiB, other.DiskMiB)}
}

// SizeOf returns the size of a shape.
func SizeOf(shape engine.Shape) Size { return Size{shape.VCPUs, shape.MemoryMiB, shape.DiskMiB} }

// Shape returns the shape with this size and the defaults of an image.
func (s Size) Shape(root guest.Root) engine.Shape {
	return engine.Shape{VCPUs: s.VCPUs, MemoryMiB: s.MemoryMiB, DiskMiB: s.DiskMiB, Root: root}
}
