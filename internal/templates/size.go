package templates

import (
	"cmp"
	"fmt"

	"agentenv/internal/engine"
	"agentenv/internal/guest"
)

const maxVCPUs, minMemory, maxMemory, minDisk = 32, 256, 256 << 10, 256

// A guest's kernel keeps a 64th of its maximum of memory for itself from the start, which bounds the growth.
// From 64 GiB on, it switches memory in larger steps.
const maxGrowth, maxResizable = 4, 60 << 10

// MaxDiskMiB is the largest disk that a sandbox can have.
const MaxDiskMiB = 1 << 20

// Size is the size of a template's sandboxes.
type Size struct {
	VCPUs     int `json:"vcpus"`
	MemoryMiB int `json:"memoryMiB"`
	DiskMiB   int `json:"diskMiB"`
	// These two are those of engine.Shape.
	MaxVCPUs     int `json:"maxVCPUs,omitempty"`
	MaxMemoryMiB int `json:"maxMemoryMiB,omitempty"`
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
	return cmp.Or(s.checkMaxVCPUs(), s.checkMaxMemory())
}

func (s Size) checkMaxVCPUs() error {
	if s.MaxVCPUs != 0 && (s.MaxVCPUs < s.VCPUs || s.MaxVCPUs > maxVCPUs) {
		return fmt.Errorf("%w maxCpuCount %d: use %d to %d", ErrInvalid, s.MaxVCPUs, s.VCPUs, maxVCPUs)
	}
	return nil
}

func (s Size) checkMaxMemory() error {
	most := min(maxGrowth*s.MemoryMiB, maxResizable)
	if s.MaxMemoryMiB != 0 && (s.MaxMemoryMiB < s.MemoryMiB || s.MaxMemoryMiB > most || (s.MaxMemoryMiB-s.MemoryMiB)%guest.MemoryStepMiB != 0) {
		return fmt.Errorf("%w maxMemoryMB %d: use the %d of memoryMB and steps of %d, up to %d", ErrInvalid, s.MaxMemoryMiB, s.MemoryMiB, guest.MemoryStepMiB, most)
	}
	return nil
}

// Fixed returns the size without its maximums.
func (s Size) Fixed() Size { return Size{VCPUs: s.VCPUs, MemoryMiB: s.MemoryMiB, DiskMiB: s.DiskMiB} }

// Or fills in the zeros from another size.
func (s Size) Or(other Size) Size {
	return Size{
		cmp.Or(s.VCPUs, other.VCPUs), cmp.Or(s.MemoryMiB, other.MemoryMiB), cmp.Or(s.DiskMiB, other.DiskMiB),
		cmp.Or(s.MaxVCPUs, other.MaxVCPUs), cmp.Or(s.MaxMemoryMiB, other.MaxMemoryMiB),
	}
}

// SizeOf returns the size of a shape.
func SizeOf(shape engine.Shape) Size {
	return Size{shape.VCPUs, shape.MemoryMiB, shape.DiskMiB, shape.MaxVCPUs, shape.MaxMemoryMiB}
}

// Shape returns the shape with this size and the defaults of an image.
func (s Size) Shape(root guest.Root) engine.Shape {
	return engine.Shape{VCPUs: s.VCPUs, MemoryMiB: s.MemoryMiB, DiskMiB: s.DiskMiB, MaxVCPUs: s.MaxVCPUs, MaxMemoryMiB: s.MaxMemoryMiB, Root: root}
}
