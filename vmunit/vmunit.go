// Package vmunit runs one microVM as one unit. A slot is an idle, confined VMM with a network
// of its own, started ahead of need and used once.
package vmunit

import (
	"context"
	"debug/elf"
	"path"
	"slices"
)

// What every VMM sees, whichever slot it is in. Firecracker's snapshots record these paths.
const (
	vmDir      = "/vm"
	imagesDir  = "/images"
	kernelsDir = "/kernels"
	socketDir  = "/slot"
	programDir = "/vmm"

	ConsolePath   = vmDir + "/console"
	MemoryPath    = vmDir + "/memory"
	StatePath     = vmDir + "/state"
	MemoryOutPath = vmDir + "/memory.out"
	StateOutPath  = vmDir + "/state.out"
	SocketPath    = socketDir + "/api.sock"
)

// Drive is a block device of every VM.
type Drive struct {
	ID, Path string
	ReadOnly bool
}

// Drives are in the order in which the guest expects them.
var Drives = []Drive{
	{"image", imagesDir + "/root", true},
	{"disk", vmDir + "/disk", false},
	{"modules", imagesDir + "/modules", true},
}

// Size is a VM's share of the host.
type Size struct {
	VCPUs, MemoryMiB int
}

// Kernel says how to boot. Its paths are relative to the folder of kernels.
type Kernel struct {
	Image, Initramfs string
	Params           []string
}

// Paths returns where the VMM finds the kernel and the initramfs.
func (k Kernel) Paths() (image, initramfs string) {
	return path.Join(kernelsDir, k.Image), path.Join(kernelsDir, k.Initramfs)
}

// Program is what a slot runs. It must listen at SocketPath.
type Program struct {
	Path    string // on the host
	Args    []string
	Devices []string
	// Libraries gives it the host's /usr, read-only.
	Libraries bool
	// JIT lets it map memory that is writable and executable.
	JIT bool
	// OverheadMiB is the memory that the VMM may use beyond the guest's.
	OverheadMiB int
}

// IsDynamic reports whether the executable at path needs shared libraries.
func IsDynamic(path string) (bool, error) {
	f, err := elf.Open(path)
	if err != nil {
		return false, err
	}
	defer f.Close()
	return slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }), nil
}

// Endpoint is how the host reaches a slot's VMM.
type Endpoint struct {
	Socket string
	PID    int
	VMDir  string // the host's path to what the VMM sees as /vm
}

// HostPath returns the host's path to a file in the VMM's /vm.
func (e Endpoint) HostPath(inside string) string { return path.Join(e.VMDir, path.Base(inside)) }

// Driver is one kind of VMM.
type Driver interface {
	// Probe finds the VMM. It fails, saying what to do, while that is not installed.
	Probe(ctx context.Context) (Identity, Program, error)
	// FindVersion finds an installed version of the VMM other than the one that Probe finds, for a snapshot that was taken with it.
	FindVersion(ctx context.Context, version string) (program Program, found bool)
	// VMM returns the controls of a slot's VMM, which may be running a VM already.
	VMM(Endpoint) VMM
}

// VMM controls one VMM. Its methods are not called concurrently.
type VMM interface {
	// Boot starts a kernel in zeroed memory.
	Boot(context.Context, Size, Kernel) error
	// Load continues the VM in MemoryPath and StatePath, mapping the memory privately.
	Load(context.Context, Size) error
	// Pause and Resume stop and start the CPUs and devices. Both may be repeated.
	Pause(context.Context) error
	Resume(context.Context) error
	// Save writes a paused VM's devices to StateOutPath, and to MemoryOutPath at least the pages
	// changed since the last Save. With full set it does not rely on the last Save having been kept.
	Save(ctx context.Context, full bool) error
	// Close drops the connection and leaves the VM as it is.
	Close()
}
