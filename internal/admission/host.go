package admission

import (
	"bytes"
	"fmt"
	"os"
	"path"
	"strings"
	"sync"
	"syscall"
)

// Memory is what the host has, and how much of that can still be used without swapping.
type Memory struct {
	TotalMiB     int `json:"totalMiB"`
	AvailableMiB int `json:"availableMiB"`
}

// Swap is the host's swap space.
type Swap struct{ TotalMiB, FreeMiB int }

// Disk is the filesystem of the data folder.
type Disk struct{ TotalBytes, FreeBytes int64 }

// Host reads the state of a machine.
type Host interface {
	Memory() Memory
	Swap() Swap
	Disk() (Disk, error)
}

// LocalHost is the machine that this process runs on.
type LocalHost struct{ DataDir string }

// Disk implements Host.
func (h LocalHost) Disk() (Disk, error) {
	var fs syscall.Statfs_t
	err := syscall.Statfs(h.DataDir, &fs)
	return Disk{int64(fs.Blocks) * fs.Bsize, int64(fs.Bavail) * fs.Bsize}, err
}

// Memory implements Host. It heeds a limit on agentenv.slice or on a container.
func (LocalHost) Memory() Memory {
	meminfo, _ := os.ReadFile("/proc/meminfo")
	m := Memory{numberAfter(meminfo, "MemTotal:") >> 10, numberAfter(meminfo, "MemAvailable:") >> 10}
	for _, dir := range cgroups() {
		text, _ := os.ReadFile(dir + "/memory.max")
		if limit := numberAfter(text, ""); limit > 0 {
			current, _ := os.ReadFile(dir + "/memory.current")
			stat, _ := os.ReadFile(dir + "/memory.stat")
			used := numberAfter(current, "") - numberAfter(stat, "\nactive_file ") - numberAfter(stat, "\ninactive_file ")
			m = Memory{min(m.TotalMiB, limit>>20), min(m.AvailableMiB, (limit-used)>>20)}
		}
	}
	return m
}

// Swap implements Host.
func (LocalHost) Swap() Swap {
	meminfo, _ := os.ReadFile("/proc/meminfo")
	return Swap{numberAfter(meminfo, "SwapTotal:") >> 10, numberAfter(meminfo, "SwapFree:") >> 10}
}

// numberAfter returns the number that follows a label in a file's content, or 0.
func numberAfter(content []byte, label string) (n int) {
	_, rest, _ := bytes.Cut(content, []byte(label))
	_, _ = fmt.Sscan(string(rest[:min(len(rest), 40)]), &n)
	return n
}

// cgroups lists this process's cgroup and those above it, which it has in common with the VMs.
var cgroups = sync.OnceValue(func() (dirs []string) {
	own, _ := os.ReadFile("/proc/self/cgroup")
	_, dir, unified := strings.Cut(string(own), "0::/")
	if !unified {
		return nil
	}
	for dir = path.Clean("/" + strings.TrimSpace(dir)); dir != "/"; dir = path.Dir(dir) {
		dirs = append(dirs, "/sys/fs/cgroup"+dir)
	}
	return append(dirs, "/sys/fs/cgroup")
})
