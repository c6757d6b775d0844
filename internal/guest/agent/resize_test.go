package agent

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"agentenv/internal/guest"
)

// folderWith returns a folder that stands for one of the kernel's.
func folderWith(t *testing.T, files map[string]string) *os.Root {
	root, err := os.OpenRoot(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = root.Close() })
	for name, content := range files {
		_ = root.MkdirAll(filepath.Dir(name), 0o700) // the write reports a failure
		if err := root.WriteFile(name, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return root
}

func TestTheHighestDevicesAreSwitchedOffAndAnyThatRefusesIsPassedOver(t *testing.T) {
	files := map[string]string{"cpu/cpu1/online": "1\n", "memory/memory10/online/refuses": "", "cpu/cpufreq/other": ""}
	for _, n := range []int{0, 1, 2, 9} {
		files[fmt.Sprintf("memory/memory%d/online", n)] = "1\n"
	}
	r := &resizer{system: folderWith(t, files), cgroup: folderWith(t, map[string]string{"memory.max": ""}), memoryLimit: 600 << 20}
	for _, c := range []struct {
		spare guest.Spare
		want  string
	}{{guest.Spare{CPUs: 1, MemoryMiB: 384}, "0 1000"}, {guest.Spare{MemoryMiB: 128}, "1 1110"}} {
		err := r.leave(c.spare)
		var got strings.Builder
		for _, device := range []string{"cpu/cpu1", "memory/memory0", "memory/memory1", "memory/memory2", "memory/memory9"} {
			state, _ := r.system.ReadFile(device + "/online")
			got.Write(state[:1])
		}
		limit, _ := r.cgroup.ReadFile("memory.max")
		if err != nil || got.String() != strings.ReplaceAll(c.want, " ", "") || string(limit) != fmt.Sprint((600-c.spare.MemoryMiB)<<20) {
			t.Errorf("with %+v to spare the switches are %s, and the limit is %s; %v", c.spare, &got, limit, err)
		}
	}
	if r.leave(guest.Spare{MemoryMiB: 640}) == nil {
		t.Error("more was left unused than can be switched off")
	}
}

func TestOnlyAnIdleGuestsOwnCacheIsFreed(t *testing.T) {
	const grown = 400 << 20
	for name, c := range map[string]struct {
		inherited uint64
		percent   float64
		freed     bool
	}{"idle": {20 << 20, 0, true}, "busy": {20 << 20, 10, false}, "mostly its template's": {300 << 20, 0, false}} {
		cache := &idleCache{cgroup: folderWith(t, map[string]string{"memory.stat": fmt.Sprint("anon 1\ninactive_file ", grown, "\n"), "memory.reclaim": ""})}
		cache.after(guest.Sample{MemCache: c.inherited, CPUs: 1, CPUUsedPct: 100})
		cache.restored()
		for elapsed := sampleInterval; elapsed <= cacheIdleTime; elapsed += sampleInterval {
			cache.after(guest.Sample{MemCache: grown, CPUs: 1, CPUUsedPct: c.percent})
			if asked, _ := cache.cgroup.ReadFile("memory.reclaim"); (len(asked) > 0) != (c.freed && elapsed == cacheIdleTime) {
				t.Errorf("%s: after %s it asks for %q", name, elapsed, asked)
			}
		}
	}
}
