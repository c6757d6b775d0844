package agent

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
)

type mountPoint struct {
	source, target, fstype string
	flags                  uintptr
	options                string
}

const restricted = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

var procMount = mountPoint{"proc", "/proc", "proc", restricted, ""}

var kernelMounts = []mountPoint{
	{"devtmpfs", "/dev", "devtmpfs", unix.MS_NOSUID, "mode=755"},
	procMount,
	{"sysfs", "/sys", "sysfs", restricted, ""},
	// favordynmods spares each new process an RCU grace period.
	{"cgroup2", cgroupRoot, "cgroup2", restricted, "favordynmods"},
}

// optionalMounts are those of a booted Debian that a kernel may have been built without.
var optionalMounts = []mountPoint{
	{"mqueue", "/dev/mqueue", "mqueue", restricted, ""},
	{"hugetlbfs", "/dev/hugepages", "hugetlbfs", unix.MS_NOSUID | unix.MS_NODEV, ""},
	{"bpf", "/sys/fs/bpf", "bpf", restricted, "mode=700"},
	{"securityfs", "/sys/kernel/security", "securityfs", restricted, ""},
	{"debugfs", "/sys/kernel/debug", "debugfs", restricted, ""},
	{"tracefs", "/sys/kernel/tracing", "tracefs", restricted, ""},
}

func (m mountPoint) mount() error {
	if err := os.MkdirAll(m.target, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(m.source, m.target, m.fstype, m.flags, m.options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", m.source, m.target, err)
	}
	return nil
}

func mountAll(mounts []mountPoint) error {
	for _, m := range mounts {
		if err := m.mount(); err != nil {
			return err
		}
	}
	return nil
}

// drive is the writable drive, below the overlay.
type drive struct {
	// top is its own root folder, which no path reaches any more.
	top *os.File
	// used says that an earlier VM has mounted it.
	used bool
}

func (d drive) path(name string) string { return fmt.Sprintf("/proc/self/fd/%d/%s", d.top.Fd(), name) }

// switchRoot lays the writable drive over the image and makes that the root of the guest. growMiB is guest.Mount.GrowDiskMiB.
func switchRoot(growMiB int) (d drive, err error) {
	if err := mountAll([]mountPoint{
		{guest.ImageDevice, "/mnt/image", "erofs", unix.MS_RDONLY, ""},
		// A new drive reads as zeros, so its inode tables need no clearing.
		{guest.DiskDevice, "/mnt/disk", "ext4", unix.MS_NOATIME, "noinit_itable"},
	}); err != nil {
		return d, err
	}
	if growMiB != 0 {
		if err := growDisk("/mnt/disk", growMiB); err != nil {
			return d, err
		}
	}
	_, err = os.Stat("/mnt/disk/upper")
	d.used = err == nil
	d.top, err = os.Open("/mnt/disk")
	if err := errors.Join(err, os.MkdirAll("/mnt/disk/upper", 0o755), os.MkdirAll("/mnt/disk/work", 0o755)); err != nil {
		return d, err
	}
	const layers = "lowerdir=/mnt/image,upperdir=/mnt/disk/upper,workdir=/mnt/disk/work,redirect_dir=on,index=on"
	if err := (mountPoint{"overlay", "/mnt/root", "overlay", unix.MS_NOATIME, layers}).mount(); err != nil {
		return d, err
	}
	// An initramfs cannot be pivoted away from. The kernel does not count a process as chrooted if its root is the top mount on /.
	if err := errors.Join(os.Chdir("/mnt/root"), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."), os.Chdir("/")); err != nil {
		return d, fmt.Errorf("switch root: %w", err)
	}
	err = mountAll(slices.Concat(kernelMounts, []mountPoint{
		{"devpts", "/dev/pts", "devpts", unix.MS_NOSUID | unix.MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"},
		{"tmpfs", "/dev/shm", "tmpfs", unix.MS_NOSUID | unix.MS_NODEV, "mode=1777"},
		{guest.ModulesDevice, modulesDir(), "erofs", unix.MS_RDONLY, ""},
	}))
	for _, m := range optionalMounts {
		_ = m.mount()
	}
	return d, err
}

// shareMounts lets mounts spread to containers' namespaces and back, as they do under systemd.
func shareMounts() error { return unix.Mount("", "/", "", unix.MS_SHARED|unix.MS_REC, "") }
