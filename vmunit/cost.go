package vmunit

import (
	"bytes"
	"context"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// DefaultCPUWeight is the weight with which every unit starts.
const DefaultCPUWeight = 100

// Cost is what a VMM takes of the host.
type Cost struct {
	// PrivateBytes is the RAM that it does not share, most of which is what its guest has written.
	PrivateBytes int64
	// SwappedBytes is more such memory, which is in swap.
	SwappedBytes int64
	// CPU is the time that it and its guest have run.
	CPU time.Duration
	// Waited is the time for which it had to wait for a CPU. It is known only under systemd.
	Waited time.Duration

	cgroup string
	readAt time.Time
}

// UnitBytes reads the RAM that the VMM's unit is charged for now, which includes page tables and cached files. It is 0 without systemd.
func (c Cost) UnitBytes() int64 {
	if c.cgroup == "" {
		return 0
	}
	current, _ := os.ReadFile(c.cgroup + "/memory.current") // the host may have no memory controller
	return numberAfter(current, "")
}

// Cost returns what the VMM takes of the host, or zeros if it has ended.
// It is called each second for every VM, so the figures of one that has hardly run are reused for a while.
func (s *Slot) Cost() Cost {
	const hardly, maxAge = time.Millisecond, 5 * time.Second
	cpu := s.process.cpuTime()
	if last := s.lastCost.Load(); last != nil && cpu >= last.CPU && cpu-last.CPU < hardly && time.Since(last.readAt) < maxAge {
		return *last
	}
	c := s.process.cost()
	if c.cgroup = s.pool.Supervisor.vmCgroup(s.Name); c.cgroup != "" {
		pressure, _ := os.ReadFile(c.cgroup + "/cpu.pressure") // the kernel may not keep it
		c.Waited = time.Duration(numberAfter(pressure, "total=")) * time.Microsecond
	}
	s.lastCost.Store(&c)
	return c
}

// SetCPUWeight sets the VM's share of the CPUs while they are all busy, from 1 to DefaultCPUWeight. It needs systemd to have an effect.
func (s *Slot) SetCPUWeight(ctx context.Context, weight int) error {
	return s.pool.Supervisor.weighVM(ctx, s.Name, weight)
}

func (p *Process) cost() (c Cost) {
	if p == nil {
		return c
	}
	raw, err := p.status.SyscallConn()
	if err != nil {
		return c
	}
	_ = raw.Control(func(fd uintptr) { // fails once the process has ended
		var text [2048]byte
		n, _ := unix.Pread(int(fd), text[:], 0)
		c.PrivateBytes = numberAfter(text[:max(n, 0)], "\nRssAnon:") << 10
		c.SwappedBytes = numberAfter(text[:max(n, 0)], "\nVmSwap:") << 10
	})
	c.CPU, c.readAt = p.cpuTime(), time.Now()
	return c
}

// cpuTime is zero once the process has ended.
func (p *Process) cpuTime() time.Duration {
	// This is the clock that clock_getcpuclockid would name.
	var used unix.Timespec
	if p == nil || unix.ClockGettime(^int32(p.PID)<<3|2, &used) != nil {
		return 0
	}
	return time.Duration(used.Nano())
}

// numberAfter returns the number that follows a label in one of the kernel's files, or 0.
func numberAfter(content []byte, label string) int64 {
	_, rest, _ := bytes.Cut(content, []byte(label))
	for word := range bytes.FieldsSeq(rest) {
		n, _ := strconv.ParseInt(string(word), 10, 64)
		return n
	}
	return 0
}
