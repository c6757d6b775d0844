package bench

import (
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// CPUTime is what a process has used, in all the threads that it has had.
func CPUTime(pid int) time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(int32(^pid<<3|2), &used) // the clock that clock_getcpuclockid gives
	return time.Duration(used.Nano())
}

// serviceUsage returns the resident memory and the CPU time of the three services.
func (t *steps) serviceUsage() (bytes int64, cpu time.Duration) {
	t.do(func() error {
		status, err := t.runner.status()
		var program int64 // the three run the same program, whose pages count once
		for _, pid := range append([]int{status.PID}, t.runner.Helpers...) {
			statm, _ := os.ReadFile(fmt.Sprintf("/proc/%d/statm", pid))
			var resident, files int64
			_, _ = fmt.Sscan(string(statm), new(int64), &resident, &files)
			bytes = bytes + resident - files
			program = max(program, files)
			cpu += CPUTime(pid)
		}
		bytes = (bytes + program) * int64(os.Getpagesize())
		return err
	})
	return bytes, cpu
}

// watchServices records what the services use while count sandboxes are idle.
func (t *steps) watchServices(count int) {
	const watch = 20 * time.Second
	t.do(t.runner.settle)
	t.do(func() error { time.Sleep(watch / 2); return nil })
	_, before := t.serviceUsage()
	t.do(func() error { time.Sleep(watch); return nil })
	resident, after := t.serviceUsage()
	name := fmt.Sprintf("the three services with %d idle sandboxes: ", count)
	t.report.add(name+"resident", "MiB", float64(resident)/mib)
	t.report.add(name+"CPU", "% of a core", 100*float64(after-before)/float64(watch))
}

func measureServices(t *steps) error {
	const count = 50
	for range count {
		s, _ := t.create(nil)
		t.first(s)
	}
	t.watchServices(count)
	return t.err
}
