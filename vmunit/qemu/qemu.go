// Package qemu drives QEMU in software emulation, for hosts without usable KVM.
// It is slow, and QEMU does not treat emulation as a security boundary.
package qemu

import (
	"context"
	"fmt"
	"os/exec"
	"regexp"
	"strconv"
	"strings"

	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

// Binary is the system's QEMU. A slot sees the host's /usr, and nothing else of it.
const Binary = "/usr/bin/qemu-system-x86_64"

// Driver runs QEMU. QEMU needs its files as it starts, so an idle slot holds a launcher instead.
type Driver struct{ launcher []string }

// NewDriver returns a driver whose slots run the command launcher, which must call Launch.
func NewDriver(launcher ...string) *Driver { return &Driver{launcher} }

// maxTranslationsMiB bounds the cache of translated code, which takes memory only as it fills.
const maxTranslationsMiB = 448

// versionLine leaves out the patch number, since saved state loads in any patch release of its version.
var versionLine = regexp.MustCompile(`QEMU emulator version (\d+\.\d+)`)

// Probe implements vmunit.Driver.
func (d *Driver) Probe(ctx context.Context) (identity vmunit.Identity, program vmunit.Program, err error) {
	out, err := exec.CommandContext(ctx, Binary, "--version").Output()
	if err != nil {
		return identity, program, fmt.Errorf("cannot run QEMU (%w): install the package qemu-system-x86", err)
	}
	match := versionLine.FindSubmatch(out)
	if match == nil {
		return identity, program, fmt.Errorf("%s printed no version: %.80q", Binary, out)
	}
	return vmunit.Identity{VMM: "qemu", Version: string(match[1]), CPU: "emulated", Emulated: true}, vmunit.Program{
		Path: d.launcher[0], Args: d.launcher[1:],
		Devices: []string{"/dev/net/tun", "/dev/null", "/dev/urandom"}, Libraries: true, JIT: true, OverheadMiB: 192 + maxTranslationsMiB,
	}, nil
}

// FindVersion implements vmunit.Driver. QEMU is the system's, which has one version.
func (*Driver) FindVersion(context.Context, string) (vmunit.Program, bool) {
	return vmunit.Program{}, false
}

// arguments describes the VM's hardware. It is part of the snapshot format: a saved VM loads only into the same devices.
func arguments(size vmunit.Size) []string {
	args := []string{
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny",
		// One thread for all CPUs. With more, QEMU 7.2 can run stale code after a kernel patches itself, which panics the guest.
		// A large guest runs large programs, such as Docker's, whose translations would keep overflowing a small cache.
		"-accel", fmt.Sprintf("tcg,thread=single,tb-size=%d", min(max(size.MemoryMiB/4-64, 64), maxTranslationsMiB)),
		// Five-level paging and the fast string instructions are slower than their alternatives when emulated.
		"-cpu", "max,la57=off,erms=off,fsrm=off",
		"-smp", strconv.Itoa(size.VCPUs), "-m", fmt.Sprintf("%dM", size.MemoryMiB),
		// xen-save-devices-state writes neither the configuration nor the description that a migration would.
		"-machine", "q35,memory-backend=ram,suppress-vmdesc=on,sata=off,smbus=off,smm=off,vmport=off",
		"-global", "migration.send-configuration=off",
		"-object", fmt.Sprintf("memory-backend-file,id=ram,share=off,size=%dM,mem-path=%s", size.MemoryMiB, vmunit.MemoryPath),
		"-chardev", fmt.Sprintf("socket,id=qmp,server=on,wait=off,fd=%d", listenerFD), "-mon", "qmp,mode=control",
		"-chardev", "file,id=console,append=on,path=" + vmunit.ConsolePath, "-serial", "chardev:console",
		"-netdev", "tap,id=net,script=no,downscript=no,ifname=" + network.TapName,
		"-device", "virtio-net-pci,netdev=net,romfile=,mac=" + network.GuestMAC,
	}
	for _, drive := range vmunit.Drives {
		readOnly := "off"
		if drive.ReadOnly {
			readOnly = "on"
		}
		args = append(args,
			"-blockdev", fmt.Sprintf("driver=file,locking=off,node-name=%s,read-only=%s,filename=%s", drive.ID, readOnly, drive.Path),
			"-device", "virtio-blk-pci,num-queues=1,write-cache=off,discard=off,write-zeroes=off,werror=report,drive="+drive.ID)
	}
	return args
}

func bootArguments(size vmunit.Size, kernel vmunit.Kernel) []string {
	image, initramfs := kernel.Paths()
	// An emulated CPU does not speculate, and its timers are too uneven for the kernel's checks.
	// cx16 is off because QEMU 7.2's CMPXCHG16B can corrupt the flags, and the next interrupt then panics the kernel.
	params := "mitigations=off no_timer_check tsc=reliable clearcpuid=cx16 " + strings.Join(kernel.Params, " ")
	return append(arguments(size), "-kernel", image, "-initrd", initramfs, "-append", params)
}
