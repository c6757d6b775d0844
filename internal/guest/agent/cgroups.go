package agent

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	cgroupRoot    = "/sys/fs/cgroup"
	sandboxCgroup = cgroupRoot + "/sandbox"
	// commandsCgroup is inside the sandbox's cgroup, and has one more for each command.
	commandsCgroup = "commands"

	// memoryReserve is what the sandbox cannot take from the agent and the kernel.
	memoryReserve = 24 << 20
)

// setUpCgroups makes the sandbox's cgroup, and makes it look like the root to every later process.
// Whatever cgroups systemd or a container engine then makes are inside it, so one freeze stops them all.
func setUpCgroups() (cgroup *os.Root, memoryLimit int64, err error) {
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return nil, 0, err
	}
	text, err := os.ReadFile("/proc/sys/kernel/threads-max")
	if err != nil {
		return nil, 0, err
	}
	threads, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return nil, 0, err
	}
	memoryLimit = int64(info.Freeram)*int64(info.Unit) - memoryReserve
	err = errors.Join(
		os.Mkdir(sandboxCgroup, 0o755),
		enterCgroupNamespace(),
		enableControllers(cgroupRoot),
		enableControllers(sandboxCgroup),
		writeControl(sandboxCgroup+"/memory.max", fmt.Sprint(memoryLimit)),
		// With half of the kernel's threads, a fork bomb leaves some for the agent, and stops before the memory is full.
		writeControl(sandboxCgroup+"/pids.max", fmt.Sprint(threads/2)),
	)
	if err != nil {
		return nil, 0, err
	}
	cgroup, err = os.OpenRoot(sandboxCgroup)
	return cgroup, memoryLimit, err
}

// enterCgroupNamespace gives the agent a cgroup namespace whose root is the sandbox's cgroup, for its children to inherit.
// A new namespace begins at its maker's cgroup, so the agent visits that one and leaves again.
func enterCgroupNamespace() error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	err := errors.Join(
		writeControl(sandboxCgroup+"/cgroup.procs", "0"),
		unix.Unshare(unix.CLONE_NEWCGROUP),
		writeControl(cgroupRoot+"/cgroup.procs", "0"),
	)
	if err != nil {
		return err
	}
	namespace, err := os.Open("/proc/thread-self/ns/cgroup")
	if err != nil {
		return err
	}
	defer namespace.Close()
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_SETNS, namespace.Fd(), unix.CLONE_NEWCGROUP, 0); errno != 0 {
		return errno
	}
	return nil
}

func enableControllers(cgroup string) error {
	available, err := os.ReadFile(cgroup + "/cgroup.controllers")
	if err != nil {
		return err
	}
	return writeControl(cgroup+"/cgroup.subtree_control", "+"+strings.Join(strings.Fields(string(available)), " +"))
}

// oomKills counts the processes in a cgroup and below it that the kernel has ended for lack of memory.
func oomKills(cgroup *os.Root) int { return counter(cgroup, "memory.events", "oom_kill") }

// counter returns a named number in one of a cgroup's files, or 0.
func counter(cgroup *os.Root, file, name string) int {
	content, _ := cgroup.ReadFile(file)
	_, rest, _ := strings.Cut(string(content), name+" ")
	count, _, _ := strings.Cut(rest, "\n")
	n, _ := strconv.Atoi(count)
	return n
}
