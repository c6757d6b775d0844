package templates

import (
	"fmt"

	"agentenv/internal/engine"
	"agentenv/internal/guest"
)

// SizeError refuses a size that a sandbox cannot change to.
type SizeError struct {
	// Code is E2B's name for the reason.
	Code    string
	message string
}

func (e *SizeError) Error() string { return e.message }
func (*SizeError) Unwrap() error   { return ErrInvalid }

func sizeError(code, format string, args ...any) error {
	return &SizeError{"sandbox_" + code, "invalid size: " + fmt.Sprintf(format, args...)}
}

const fromDiskHint = "a resume with memory set to false takes any size"

// Resize returns the shape of a sandbox that goes on with its memory in this size. Zeros mean no change.
func (s Size) Resize(shape engine.Shape) (engine.Shape, error) {
	s = s.Or(SizeOf(shape))
	var err error
	switch cpus, memory := s.VCPUs != shape.VCPUs, s.MemoryMiB != shape.MemoryMiB; {
	case cpus && shape.MaxVCPUs == 0:
		err = sizeError("cpu_count_not_resizable", "its template has no maxCpuCount, so it keeps its %d CPUs; %s", shape.VCPUs, fromDiskHint)
	case cpus && (s.VCPUs < 1 || s.VCPUs > shape.MaxVCPUs):
		err = sizeError("cpu_count_out_of_range", "it can have 1 to %d CPUs, not %d", shape.MaxVCPUs, s.VCPUs)
	case memory && shape.MaxMemoryMiB == 0:
		err = sizeError("memory_not_resizable", "its template has no maxMemoryMB, so it keeps its %d MiB of memory; %s", shape.MemoryMiB, fromDiskHint)
	case s.MemoryMiB < shape.MemoryMiB:
		err = sizeError("memory_shrink_unsupported", "its %d MiB of memory cannot shrink; %s", shape.MemoryMiB, fromDiskHint)
	case memory && (s.MemoryMiB > shape.MaxMemoryMiB || (s.MemoryMiB-shape.MemoryMiB)%guest.MemoryStepMiB != 0):
		err = sizeError("memory_out_of_range", "it can have %d to %d MiB of memory in steps of %d, not %d", shape.MemoryMiB, shape.MaxMemoryMiB, guest.MemoryStepMiB, s.MemoryMiB)
	case s.DiskMiB != shape.DiskMiB:
		err = sizeError("disk_not_resizable", "its disk of %d MiB can grow only in a resume with memory set to false", shape.DiskMiB)
	}
	shape.VCPUs, shape.MemoryMiB = s.VCPUs, s.MemoryMiB
	return shape, err
}

// ResizeFromDisk is like Resize, for a sandbox that starts afresh from its disk. It keeps each maximum that suits the new size.
func (s Size) ResizeFromDisk(shape engine.Shape) (engine.Shape, error) {
	s = s.Or(SizeOf(shape))
	if s == SizeOf(shape) {
		return shape, nil
	}
	if s.DiskMiB < shape.DiskMiB {
		return shape, sizeError("disk_shrink_unsupported", "its disk of %d MiB cannot shrink", shape.DiskMiB)
	}
	if s.checkMaxVCPUs() != nil {
		s.MaxVCPUs = 0
	}
	if s.checkMaxMemory() != nil {
		s.MaxMemoryMiB = 0
	}
	resized := s.Shape(shape.Root)
	resized.EnvdVersion = shape.EnvdVersion
	return resized, s.Check()
}
