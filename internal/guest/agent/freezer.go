package agent

import (
	"bytes"
	"context"
	"os"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
)

// freezeTimeout bounds the wait for processes that are stuck in the kernel. They stop when they leave it.
const freezeTimeout = time.Second

// freezer stops and restarts all processes but the agent around a capture.
type freezer struct {
	cgroup *os.Root
	// Each spawn holds one unit of gate, and a freeze holds all of it. A child that is born frozen
	// would never reach exec, and would block the agent's thread that waits for it.
	gate *semaphore.Weighted

	mu     sync.Mutex
	frozen bool
	// lastThawed is the token of the last thaw. A freeze with that token has arrived late, and is ignored.
	lastThawed string
}

const wholeGate = 1 << 30

func newFreezer(cgroup *os.Root) *freezer {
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
	if err := f.cgroup.WriteFile("cgroup.freeze", []byte("1"), 0); err != nil {
		return err
	}
	return f.awaitFrozen()
}

func (f *freezer) awaitFrozen() error {
	events, err := f.cgroup.Open("cgroup.events")
	if err != nil {
		return err
	}
	defer events.Close()
	fd := int(events.Fd())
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
	return f.cgroup.WriteFile("cgroup.freeze", []byte("0"), 0)
}
