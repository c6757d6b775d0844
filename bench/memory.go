package bench

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

const sliceMemory = "/sys/fs/cgroup/agentenv.slice/memory.current"

// used returns the memory of the whole slice, its page cache included. Without systemd it is only what the VMMs do not share.
func (t *steps) used() (bytes float64, what string) {
	t.do(t.settle)
	if text, err := os.ReadFile(sliceMemory); err == nil && t.Report.Supervisor == "systemd" {
		bytes, _ = strconv.ParseFloat(strings.TrimSpace(string(text)), 64)
		return bytes, "the slice's memory.current"
	}
	t.do(func() error { status, err := t.status(); bytes = float64(status.Slots.PrivateBytes); return err })
	return bytes, "the VMM's private memory"
}

func (r *runner) memory() error {
	t, count := r.steps(), min(20, r.Many)
	source, _ := t.create(nil)
	t.first(source)
	// A first fork brings the idle slots up to this size of burst, so that they are in both readings.
	children, _ := t.fork(source, count)
	for _, s := range children {
		t.kill(s)
	}
	before, what := t.used()
	children, _ = t.fork(source, count)
	after, _ := t.used()
	r.add(fmt.Sprintf("each of %d idle forks: %s", count, what), "MiB", (after-before)/float64(count)/mib)
	for _, s := range children {
		t.first(s)
		t.act(s, "pause")
	}
	// Or their working sets, which a pause leaves cached, would not be counted.
	t.dropCache(r.Store.ViewsDir())
	before, _ = t.used()
	for _, s := range children {
		t.act(s, "connect")
	}
	after, _ = t.used()
	r.add(fmt.Sprintf("each of %d resumed sandboxes: %s", count, what), "MiB", (after-before)/float64(count)/mib)
	return t.err
}

// usage returns a process's resident memory, its own and that of files, and its CPU time.
func usage(pid int) (own, files int64, cpu time.Duration) {
	statm, _ := os.ReadFile(fmt.Sprintf("/proc/%d/statm", pid))
	var resident int64
	_, _ = fmt.Sscan(string(statm), new(int64), &resident, &files)
	threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	for _, thread := range threads {
		var ran time.Duration
		schedstat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/schedstat", pid, thread.Name()))
		_, _ = fmt.Sscan(string(schedstat), &ran)
		cpu += ran
	}
	return (resident - files) * int64(os.Getpagesize()), files * int64(os.Getpagesize()), cpu
}

func (r *runner) services() error {
	const count, watch = 50, 20 * time.Second
	t := r.steps()
	for range count {
		s, _ := t.create(nil)
		t.first(s)
	}
	status, err := r.status()
	total := func() (resident int64, cpu time.Duration) {
		var program int64 // they are one, whose pages they share
		for _, pid := range append([]int{status.PID}, r.Helpers...) {
			own, files, ran := usage(pid)
			resident, program, cpu = resident+own, max(program, files), cpu+ran
		}
		return resident + program, cpu
	}
	t.do(func() error { time.Sleep(watch / 2); return err })
	_, before := total()
	t.do(func() error { time.Sleep(watch); return nil })
	resident, after := total()
	r.add("the three services with 50 idle sandboxes: resident", "MiB", float64(resident)/mib)
	r.add("the three services with 50 idle sandboxes: CPU", "% of a core", 100*float64(after-before)/float64(watch))
	return t.err
}
