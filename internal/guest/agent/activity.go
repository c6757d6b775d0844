package agent

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
)

const sampleInterval = 5 * time.Second

// activity is the sandbox's recent metrics and log. The guest keeps them, so that
// they last through pauses and restarts of the server, and the host polls nothing.
type activity struct {
	mu sync.Mutex
	guest.Activity
	ticks cpuTicks // at the last sample
}

func keepLast[T any](list []T, item T, limit int) []T {
	return append(list[max(0, len(list)+1-limit):], item)
}

// reset drops the activity that was inherited from a parent sandbox or a template.
func (a *activity) reset() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.Activity = guest.Activity{}
}

func (a *activity) log(format string, args ...any) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.Log = keepLast(a.Log, guest.LogLine{Time: time.Now().UTC(), Message: fmt.Sprintf(format, args...)}, guest.MaxLogLines)
}

func (a *activity) report(q guest.ActivityQuery) guest.Activity {
	a.mu.Lock()
	defer a.mu.Unlock()
	if q.Log {
		return guest.Activity{Log: slices.Clone(a.Log)}
	}
	return guest.Activity{Samples: slices.DeleteFunc(slices.Clone(a.Samples), func(s guest.Sample) bool { return s.Unix < q.From || s.Unix > q.To })}
}

func (a *activity) sampleForever(sampled func(guest.Sample)) {
	a.ticks = readCPUTicks()
	for range time.Tick(sampleInterval) {
		sampled(a.sample())
	}
}

// sample records the present use of resources, and the use of the CPU since the last call.
func (a *activity) sample() guest.Sample {
	ticks := readCPUTicks()
	memory := memoryInfo()
	var disk unix.Statfs_t
	_ = unix.Statfs("/", &disk) // on failure the sample has zeros
	sample := guest.Sample{
		Unix: time.Now().Unix(), CPUs: ticks.cpus, CPUUsedPct: float64(10000*(ticks.busy-a.ticks.busy)/max(1, ticks.total-a.ticks.total)) / 100,
		MemTotal: memory["MemTotal:"], MemUsed: memory["MemTotal:"] - memory["MemAvailable:"], MemCache: memory["Cached:"],
		DiskTotal: disk.Blocks * uint64(disk.Bsize), DiskUsed: (disk.Blocks - disk.Bavail) * uint64(disk.Bsize),
	}
	a.ticks = ticks
	a.mu.Lock()
	defer a.mu.Unlock()
	a.Samples = keepLast(a.Samples, sample, guest.MaxSamples)
	return sample
}

// cpuTicks is the time that all CPUs have spent working, waiting for a drive, and in all.
type cpuTicks struct {
	busy, waiting, total uint64
	// cpus counts those that are switched on.
	cpus int
}

func readCPUTicks() cpuTicks {
	stat, _ := os.ReadFile("/proc/stat")
	var user, nice, system, idle, waiting, irq, softirq uint64
	_, _ = fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &waiting, &irq, &softirq)
	busy := user + nice + system + irq + softirq
	return cpuTicks{busy, waiting, busy + idle + waiting, strings.Count(string(stat), "\ncpu")}
}

// memoryInfo returns the first lines of /proc/meminfo, in bytes.
func memoryInfo() map[string]uint64 {
	content, _ := os.ReadFile("/proc/meminfo")
	info := map[string]uint64{}
	for fields := strings.Fields(string(content[:min(len(content), 256)])); len(fields) >= 3; fields = fields[3:] {
		kib, _ := strconv.ParseUint(fields[1], 10, 64)
		info[fields[0]] = kib << 10
	}
	return info
}
