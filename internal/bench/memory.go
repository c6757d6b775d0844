package bench

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

const sliceMemory = "/sys/fs/cgroup/agentenv.slice/memory.current"

// used returns the memory of the whole slice, its page cache included. Without systemd it is only what the VMMs do not share.
func (t *steps) used() (bytes float64, what string) {
	t.do(t.runner.settle)
	if text, err := os.ReadFile(sliceMemory); err == nil && t.report.Supervisor == "systemd" {
		bytes, _ = strconv.ParseFloat(strings.TrimSpace(string(text)), 64)
		return bytes, "the slice's memory.current"
	}
	t.do(func() error { status, err := t.runner.status(); bytes = float64(status.Slots.PrivateBytes); return err })
	return bytes, "the VMM's private memory"
}

func measureMemory(t *steps) error {
	r := t.runner
	count := min(20, r.Many)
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
	t.report.add(fmt.Sprintf("each of %d idle forks: %s", count, what), "MiB", (after-before)/float64(count)/mib)
	for _, s := range children {
		t.first(s)
		t.act(s, "pause")
	}
	// Drop the working sets that the pauses have left cached, or the resumes would not be charged for them.
	t.dropCache(r.Store.ViewsDir())
	before, _ = t.used()
	for _, s := range children {
		t.act(s, "connect")
	}
	after, _ = t.used()
	t.report.add(fmt.Sprintf("each of %d resumed sandboxes: %s", count, what), "MiB", (after-before)/float64(count)/mib)
	return t.err
}
