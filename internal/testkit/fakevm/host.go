// Package fakevm stands in for the VMMs, the store and the image service of a host, in memory and without root.
// Its guests speak the real agent's protocol, and it passes the drivers' conformance suite. It is for tests only.
package fakevm

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"agentenv/imagecache"
	"agentenv/internal/admission"
	"agentenv/internal/guest"
	"agentenv/internal/localrpc"
	"agentenv/internal/testkit/memnet"
	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

// ErrCrashed is what every call of a Process gets after its crash.
var ErrCrashed = fmt.Errorf("%w: the process has crashed", localrpc.ErrUnavailable)

// Host is what outlasts a restart of the API service.
type Host struct {
	dataDir  string
	registry *Registry

	mu        sync.Mutex
	hook      func(step string) error
	identity  vmunit.Identity
	boots     int
	othersMiB int
	freeDisk  int64
	vms       map[string]*vm
	lingering map[string]*vm // those that have ended, and whose disks the store still has
	halts     chan string
	started   int
	snapshots map[string]*snapshot
	images    map[string]imagecache.Image
	leases    map[string]string // images by lease
	pins      map[string]string // images by name
	warmed    []string
}

// TotalMiB is the memory of every Host.
const TotalMiB = 16 << 10

// NewHost returns a host that pulls from a registry. It writes to dataDir only the files that are to be uploaded.
func NewHost(dataDir string, registry *Registry) *Host {
	return &Host{
		dataDir: dataDir, registry: registry, identity: vmunit.Identity{VMM: "fake", Version: "1", CPU: "Fake 1"}, freeDisk: 1 << 40,
		lingering: map[string]*vm{}, halts: make(chan string, 100),
		vms: map[string]*vm{}, snapshots: map[string]*snapshot{}, images: map[string]imagecache.Image{}, leases: map[string]string{}, pins: map[string]string{},
	}
}

func (h *Host) locked(fn func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	fn()
}

// OnStep has hook called before each call to the host, with a name such as "Save", and after one that succeeded, with
// "Save done". It may block, and its error becomes that of the call. Nil removes the hook.
func (h *Host) OnStep(hook func(step string) error) { h.locked(func() { h.hook = hook }) }

// SetIdentity changes the VMM or the CPU.
func (h *Host) SetIdentity(i vmunit.Identity) { h.locked(func() { h.identity = i }) }

// SetOthersMiB sets the memory that other programs use.
func (h *Host) SetOthersMiB(mib int) { h.locked(func() { h.othersMiB = mib }) }

// SetFreeDisk sets the free bytes of the data folder's disk.
func (h *Host) SetFreeDisk(bytes int64) { h.locked(func() { h.freeDisk = bytes }) }

// Memory implements admission.Host.
func (h *Host) Memory() admission.Memory {
	private := h.PrivateBytes()
	h.mu.Lock()
	defer h.mu.Unlock()
	return admission.Memory{TotalMiB: TotalMiB, AvailableMiB: TotalMiB - h.othersMiB - int(private>>20)}
}

// Swap implements admission.Host. There is none.
func (*Host) Swap() admission.Swap { return admission.Swap{} }

// Disk implements admission.Host.
func (h *Host) Disk() (admission.Disk, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return admission.Disk{TotalBytes: 2 << 40, FreeBytes: h.freeDisk}, nil
}

// PrivateBytes is the memory that the guests have allocated.
func (h *Host) PrivateBytes() (bytes int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, vm := range h.vms {
		bytes += vm.state.AllocatedMiB << 20
	}
	return bytes
}

// BootID changes at each PowerCut.
func (h *Host) BootID() (id string) {
	h.locked(func() { id = fmt.Sprint(h.dataDir, " boot ", h.boots) })
	return id
}

// PowerCut ends every VM, and loses the snapshots that were not synced.
func (h *Host) PowerCut() {
	for _, vm := range h.VMs() {
		h.KillVM(vm.Name)
	}
	h.locked(func() {
		h.boots++
		clear(h.lingering)
		maps.DeleteFunc(h.snapshots, func(_ string, s *snapshot) bool { return !s.synced })
	})
}

// KillVM ends the VMM of a slot from outside.
func (h *Host) KillVM(name string) {
	var vm *vm
	h.locked(func() { vm = h.vms[name] })
	if vm != nil {
		vm.kill(fmt.Errorf("%w: it was killed from outside", vmunit.ErrStopped))
	}
}

// VMInfo describes a VM that is alive.
type VMInfo struct {
	Name string
	// Stuck is set while the VMM is paused or the guest's processes are frozen.
	Stuck  bool
	Egress network.Egress
	// CA is the one that its guest has been given, and Volumes are those that it has mounted.
	CA      string
	Volumes []guest.VolumeMount
	Gateway map[int]*memnet.Listener
}

// VMs lists those that are alive, by name.
func (h *Host) VMs() map[string]VMInfo {
	h.mu.Lock()
	defer h.mu.Unlock()
	all := map[string]VMInfo{}
	for name, vm := range h.vms {
		all[name] = VMInfo{Name: name, Stuck: vm.paused || vm.state.Frozen, Egress: vm.egress, CA: vm.state.CA, Volumes: vm.state.Volumes, Gateway: maps.Clone(vm.gateway)}
	}
	return all
}

// Lingering lists the slots whose VMs have ended, and which nobody has killed.
func (h *Host) Lingering() (names []string) {
	h.locked(func() { names = slices.Collect(maps.Keys(h.lingering)) })
	return names
}

// Started counts the VMs that have ever been claimed.
func (h *Host) Started() (n int) {
	h.locked(func() { n = h.started })
	return n
}

// Snapshots says of each snapshot in the store whether it has been synced.
func (h *Host) Snapshots() map[string]bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	all := map[string]bool{}
	for id, s := range h.snapshots {
		all[id] = s.synced
	}
	return all
}

// Images lists the IDs of those in the cache.
func (h *Host) Images() (list []string) {
	h.locked(func() { list = slices.Sorted(maps.Keys(h.images)) })
	return list
}

// Warmed lists the snapshots that have been readied for a resume.
func (h *Host) Warmed() (list []string) {
	h.locked(func() { list = slices.Clone(h.warmed) })
	return list
}

// Process is one API service's access to a Host.
type Process struct {
	host  *Host
	life  context.Context
	crash context.CancelCauseFunc
}

// Connect kills the VMs that keep does not name, as a new pool of slots does.
func (h *Host) Connect(keep []string) *Process {
	for name := range h.VMs() {
		if !slices.Contains(keep, name) {
			h.KillVM(name)
		}
	}
	h.locked(func() {
		maps.DeleteFunc(h.lingering, func(name string, _ *vm) bool { return !slices.Contains(keep, name) })
	})
	p := &Process{host: h}
	p.life, p.crash = context.WithCancelCause(context.Background())
	return p
}

// Crash makes everything that the process does from now on fail without effect. Its VMs run on.
// It first calls last, at a moment when the process can neither change the host nor know of its crash.
func (p *Process) Crash(last func()) {
	p.host.mu.Lock()
	defer p.host.mu.Unlock()
	last()
	p.crash(ErrCrashed)
	for _, vm := range p.host.vms {
		vm.disconnect()
	}
}

func (p *Process) reach(step string) (err error) {
	var hook func(string) error
	p.host.locked(func() { hook = p.host.hook })
	if hook != nil && p.life.Err() == nil {
		err = hook(step)
	}
	return cmp.Or(context.Cause(p.life), err)
}

// do runs fn with the host locked, between the two calls of the hook.
func (p *Process) do(step string, fn func(*Host) error) error {
	err := p.reach(step)
	if err != nil {
		return err
	}
	p.host.locked(func() {
		if err = context.Cause(p.life); err == nil {
			err = fn(p.host)
		}
	})
	if err != nil {
		return err
	}
	return p.reach(step + " done")
}
