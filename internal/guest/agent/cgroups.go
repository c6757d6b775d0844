package agent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
)

const (
	cgroupRoot = "/sys/fs/cgroup"
	// userCgroup holds every command, each in a cgroup of its own.
	userCgroup = cgroupRoot + "/commands"
	// agentReserve is the memory that commands cannot take from the agent and the kernel.
	agentReserve = 24 << 20
	// freezeTimeout bounds the wait for processes that are stuck in the kernel. They stop when they leave it.
	freezeTimeout = time.Second
)

func writeControl(path, value string) error { return os.WriteFile(path, []byte(value), 0) }

func setUpCgroups() error {
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return err
	}
	return errors.Join(
		writeControl(cgroupRoot+"/cgroup.subtree_control", "+memory"),
		os.Mkdir(userCgroup, 0o755),
		writeControl(userCgroup+"/memory.max", fmt.Sprint(info.Freeram*uint64(info.Unit)-agentReserve)),
	)
}

// oomKills counts the processes in a cgroup and below it that the kernel has ended for lack of memory.
func oomKills(cgroup string) int {
	events, _ := os.ReadFile(cgroup + "/memory.events")
	_, rest, _ := strings.Cut(string(events), "oom_kill ")
	count, _, _ := strings.Cut(rest, "\n")
	n, _ := strconv.Atoi(count)
	return n
}

// freezer stops and restarts all commands around a capture.
type freezer struct {
	cgroup string
	// Each spawn holds one unit of gate, and a freeze holds all of it. A child that is born frozen
	// would never reach exec, and would block the agent's thread that waits for it.
	gate *semaphore.Weighted

	mu     sync.Mutex
	frozen bool
	// lastThawed is the token of the last thaw. A freeze with that token has arrived late, and is ignored.
	lastThawed string
}

const wholeGate = 1 << 30

func newFreezer(cgroup string) *freezer {
	return &freezer{cgroup: cgroup, gate: semaphore.NewWeighted(wholeGate)}
}

func (f *freezer) freeze(ctx context.Context, token string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.frozen || token == f.lastThawed {
		return nil
	}
	if err := f.gate.Acquire(ctx, wholeGate); err != nil {
		return err
	}
	f.frozen = true
	if err := writeControl(f.cgroup+"/cgroup.freeze", "1"); err != nil {
		return err
	}
	return f.awaitFrozen()
}

func (f *freezer) awaitFrozen() error {
	fd, err := unix.Open(f.cgroup+"/cgroup.events", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	buf := make([]byte, 128)
	for deadline := time.Now().Add(freezeTimeout); time.Now().Before(deadline); {
		n, err := unix.Pread(fd, buf, 0)
		if err != nil || bytes.Contains(buf[:n], []byte("frozen 1")) {
			return err
		}
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLPRI}}, int(time.Until(deadline).Milliseconds())+1)
	}
	return nil
}

func (f *freezer) thaw(token string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if token != "" {
		f.lastThawed = token
	}
	if !f.frozen {
		return nil
	}
	f.frozen = false
	defer f.gate.Release(wholeGate)
	return writeControl(f.cgroup+"/cgroup.freeze", "0")
}
