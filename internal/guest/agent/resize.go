package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
)

// resizer switches CPUs and blocks of memory on and off, in a VM that was booted with the most that its sandbox may have.
type resizer struct {
	// system is /sys/devices/system, and cgroup is the sandbox's.
	system, cgroup *os.Root
	// memoryLimit is that of the cgroup while all memory is on.
	memoryLimit int64

	mu      sync.Mutex
	applied guest.Spare
}

// leave keeps so much of the VM switched off.
func (r *resizer) leave(spare guest.Spare) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if spare == r.applied {
		return nil
	}
	if err := r.keepOff("cpu", spare.CPUs); err != nil {
		return fmt.Errorf("leave %d CPUs unused: %w", spare.CPUs, err)
	}
	if err := r.keepOff("memory", spare.MemoryMiB/guest.MemoryStepMiB); err != nil {
		return fmt.Errorf("leave %d MiB of memory unused: %w", spare.MemoryMiB, err)
	}
	if err := r.cgroup.WriteFile("memory.max", fmt.Append(nil, r.memoryLimit-int64(spare.MemoryMiB)<<20), 0); err != nil {
		return err
	}
	r.applied = spare
	return nil
}

// keepOff switches devices of a kind until so many are off. It switches the highest off first, and the lowest on.
func (r *resizer) keepOff(kind string, count int) error {
	switches, err := fs.Glob(r.system.FS(), kind+"/"+kind+"*/online")
	if err != nil {
		return err
	}
	slices.SortFunc(switches, func(a, b string) int { return strings.Compare(fmt.Sprintf("%40s", a), fmt.Sprintf("%40s", b)) })
	var on, off []string
	for _, name := range switches {
		if state, _ := r.system.ReadFile(name); strings.TrimSpace(string(state)) == "0" {
			off = append(off, name)
		} else {
			on = append(on, name)
		}
	}
	for ; len(off) > count; off = off[1:] {
		if err := r.system.WriteFile(off[0], []byte("1"), 0); err != nil {
			return err
		}
	}
	missing := count - len(off)
	for _, name := range slices.Backward(on) {
		// The kernel refuses a block that has pages which it cannot move. Any other will do.
		if missing > 0 && r.system.WriteFile(name, []byte("0"), 0) == nil {
			missing--
		}
	}
	if missing > 0 {
		return errors.New("the kernel needs more than would be left")
	}
	return nil
}

// ext4IocResize is EXT4_IOC_RESIZE_FS.
const ext4IocResize = 0x40086610

// growDisk makes the filesystem that is mounted at a folder as large as its drive has become.
func growDisk(folder string, sizeMiB int) error {
	top, err := os.Open(folder)
	if err != nil {
		return err
	}
	defer top.Close()
	// Under noinit_itable, ext4 would write zeros over all the new inode tables at once.
	if err := unix.Mount("", folder, "", unix.MS_REMOUNT|unix.MS_NOATIME, "init_itable"); err != nil {
		return err
	}
	blocks := uint64(sizeMiB) << 20 / 4096
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, top.Fd(), ext4IocResize, uintptr(unsafe.Pointer(&blocks))); errno != 0 {
		return fmt.Errorf("grow the disk to %d MiB: %w", sizeMiB, errno)
	}
	return unix.Mount("", folder, "", unix.MS_REMOUNT|unix.MS_NOATIME, "noinit_itable")
}
