package engine

import (
	"agentenv/internal/admission"
	"agentenv/internal/guest"
	"agentenv/vmunit"
)

// Shape is the size and the defaults of a VM. A sandbox has it from its template, and passes it on to its snapshots.
type Shape struct {
	VCPUs     int `json:"vcpus"`
	MemoryMiB int `json:"memoryMiB"`
	DiskMiB   int `json:"diskMiB"`
	// These two, where they are set, are the most that the CPUs and the memory can be changed to without a new start.
	MaxVCPUs     int `json:"maxVCPUs,omitempty"`
	MaxMemoryMiB int `json:"maxMemoryMiB,omitempty"`
	// Root has the defaults of the image.
	Root guest.Root `json:"root"`
	// EnvdVersion is that of the agent inside the snapshot, which may be older than this release's.
	EnvdVersion string `json:"envdVersion"`
}

// Load is what a VM of this shape counts as while it runs.
func (s Shape) Load() admission.Load {
	return admission.Load{Sandboxes: 1, VCPUs: s.VCPUs, MemoryMiB: s.MemoryMiB}
}

// Resizable reports whether the shape has a maximum.
func (s Shape) Resizable() bool { return s.MaxVCPUs != 0 || s.MaxMemoryMiB != 0 }

// Machine is the size that the VM is booted with. Its guest switches off what the shape does not have yet.
func (s Shape) Machine() vmunit.Size {
	return vmunit.Size{VCPUs: max(s.VCPUs, s.MaxVCPUs), MemoryMiB: max(s.MemoryMiB, s.MaxMemoryMiB)}
}

func (s Shape) size() vmunit.Size { return vmunit.Size{VCPUs: s.VCPUs, MemoryMiB: s.MemoryMiB} }
