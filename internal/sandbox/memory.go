package sandbox

import (
	"bytes"
	"fmt"
	"os"
	"path"
	"strings"
	"sync"
)

// Memory is what the host has, and what of that can still be used without swapping.
type Memory struct {
	TotalMiB     int `json:"totalMiB"`
	AvailableMiB int `json:"availableMiB"`
}

// number returns the number that follows a label in a file's content, or 0.
func number(content []byte, label string) (n int) {
	_, rest, _ := bytes.Cut(content, []byte(label))
	_, _ = fmt.Sscan(string(rest[:min(len(rest), 40)]), &n)
	return n
}

// cgroups lists this process's cgroup and those above it, which it has in common with the VMs.
var cgroups = sync.OnceValue(func() (dirs []string) {
	own, _ := os.ReadFile("/proc/self/cgroup")
	_, dir, unified := strings.Cut(string(own), "0::/")
	for dir = path.Clean("/" + strings.TrimSpace(dir)); unified; dir = path.Dir(dir) {
		dirs, unified = append(dirs, "/sys/fs/cgroup"+dir), dir != "/"
	}
	return dirs
})

// HostMemory heeds a limit on agentenv.slice or on a container.
func HostMemory() Memory {
	meminfo, _ := os.ReadFile("/proc/meminfo")
	m := Memory{number(meminfo, "MemTotal:") >> 10, number(meminfo, "MemAvailable:") >> 10}
	for _, dir := range cgroups() {
		text, _ := os.ReadFile(dir + "/memory.max")
		if limit := number(text, ""); limit > 0 {
			current, _ := os.ReadFile(dir + "/memory.current")
			stat, _ := os.ReadFile(dir + "/memory.stat")
			used := number(current, "") - number(stat, "\nactive_file ") - number(stat, "\ninactive_file ")
			m = Memory{min(m.TotalMiB, limit>>20), min(m.AvailableMiB, (limit-used)>>20)}
		}
	}
	return m
}
