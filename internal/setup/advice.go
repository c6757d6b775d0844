package setup

import (
	"io/fs"
	"slices"
	"strings"

	"golang.org/x/mod/semver"

	"agentenv/vmunit"
)

// Advice names what slows or limits sandboxes on a host that can run them, each with its remedy. root is the host's /.
func Advice(root fs.FS, vmm vmunit.Identity) (notes []string) {
	h := hostFiles{root}
	if h.neighboursOverflowed() {
		notes = append(notes, "the kernel's neighbour table has been full, which drops the host's own packets; "+
			"set net.ipv4.neigh.default.gc_thresh3 = 16384 and gc_thresh2 = 8192 in /etc/sysctl.d and run sysctl --system")
	}
	notes = append(notes, h.swapAdvice()...)
	if vmm.VMM != "firecracker" {
		return notes
	}
	if semver.Compare("v"+vmm.Version, Firecracker.Version) < 0 {
		notes = append(notes, "Firecracker "+vmm.Version+" is older than "+Firecracker.Version+" and lacks its fixes; "+
			"remove the setting firecracker.binary, if it is set, and run agentenv setup --if-needed")
	}
	if h.read("proc/sys/kernel/yama/ptrace_scope") == "3" {
		notes = append(notes, "ptrace is forbidden, so resumed sandboxes share less memory and freed memory does not come back; set kernel.yama.ptrace_scope = 2 in /etc/sysctl.d and reboot")
	}
	return append(notes, h.cgroupAdvice()...)
}

type hostFiles struct{ root fs.FS }

// read gives nothing for a file that this kernel does not have.
func (h hostFiles) read(path string) string {
	content, _ := fs.ReadFile(h.root, path)
	return strings.TrimSpace(string(content))
}

// swapAdvice says whether guests can sleep, and whether their memory then reaches a disk in the clear.
func (h hostFiles) swapAdvice() (notes []string) {
	_, areas, _ := strings.Cut(h.read("proc/swaps"), "\n")
	if areas == "" {
		return []string{"this host has no swap, so idle sandboxes cannot sleep; add encrypted swap if they should"}
	}
	for line := range strings.Lines(areas) {
		area, _, _ := strings.Cut(line, " ")
		device := strings.TrimPrefix(area, "/dev/")
		if !strings.HasPrefix(device, "zram") && !strings.HasPrefix(h.read("sys/block/"+device+"/dm/uuid"), "CRYPT-") {
			notes = append(notes, "the swap at "+area+" is not seen to be encrypted, so what guests had in memory can outlast them there; "+
				"use a device that /etc/crypttab gives a random key at each boot")
		}
	}
	return notes
}

// cgroupAdvice warns of cgroup settings that slow each start. KVM moves a thread for huge pages into each new VM's cgroup,
// which waits for an RCU grace period, unless the cgroups have favordynmods or that thread is turned off.
func (h hostFiles) cgroupAdvice() []string {
	var options []string
	for line := range strings.Lines(h.read("proc/self/mounts")) {
		if f := strings.Fields(line); len(f) > 3 && f[1] == "/sys/fs/cgroup" && f[2] == "cgroup2" {
			options = strings.Split(f[3], ",")
		}
	}
	if options == nil {
		return []string{"/sys/fs/cgroup is not cgroup v2, so a restore is far slower; boot with systemd.unified_cgroup_hierarchy=1"}
	}
	if slices.Contains(options, "favordynmods") || h.read("sys/module/kvm/parameters/nx_huge_pages") == "never" {
		return nil
	}
	// A remount turns off the options that it does not name.
	note := "the cgroups lack favordynmods, so each start can wait tens of milliseconds in the kernel; run mount -o remount," +
		strings.Join(options, ",") + ",favordynmods /sys/fs/cgroup, and boot with cgroup_favordynmods=true"
	if h.read("sys/devices/system/cpu/vulnerabilities/itlb_multihit") == "Not affected" {
		note += ", or with kvm.nx_huge_pages=never, which is safe on this CPU"
	}
	return []string{note}
}

// neighboursOverflowed reads a table with a line of hexadecimal counters for each CPU.
func (h hostFiles) neighboursOverflowed() bool {
	header, rows, _ := strings.Cut(h.read("proc/net/stat/arp_cache"), "\n")
	column := slices.Index(strings.Fields(header), "table_fulls")
	for row := range strings.Lines(rows) {
		if f := strings.Fields(row); column >= 0 && column < len(f) && strings.Trim(f[column], "0") != "" {
			return true
		}
	}
	return false
}
