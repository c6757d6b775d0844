package agent

import (
	"bytes"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// pidNamespace is the one in which the image's init is process 1. A nil one stands for the agent's own.
type pidNamespace struct {
	proc *os.Root // the agent's /proc
	init int      // the agent's number for that process
	// inner and outer are descriptors of a process in this namespace, and of one in the agent's.
	inner, outer int
}

func openPIDNamespace(proc *os.Root, init int) (*pidNamespace, error) {
	inner, err := unix.PidfdOpen(init, 0)
	if err != nil {
		return nil, err
	}
	outer, err := unix.PidfdOpen(os.Getpid(), 0)
	return &pidNamespace{proc: proc, init: init, inner: inner, outer: outer}, err
}

// fork calls start so that its child is born in the namespace. It returns the child's numbers outside and inside.
func (n *pidNamespace) fork(start func() (int, error)) (outside, inside int, err error) {
	if n == nil {
		outside, err = start()
		return outside, outside, err
	}
	runtime.LockOSThread()
	if err = unix.Setns(n.inner, unix.CLONE_NEWPID); err == nil {
		outside, err = start()
	}
	// A thread that stays in there cannot make others, so it must not return to the runtime's pool.
	if unix.Setns(n.outer, unix.CLONE_NEWPID) == nil {
		runtime.UnlockOSThread()
	}
	if err != nil {
		return 0, 0, err
	}
	status, _ := n.proc.ReadFile(fmt.Sprint(outside, "/status"))
	_, numbers, _ := strings.Cut(string(status), "\nNSpid:")
	if fields := strings.Fields(numbers); len(fields) > 1 {
		inside, err = strconv.Atoi(fields[1])
		return outside, inside, err
	}
	return 0, 0, fmt.Errorf("the kernel does not show process %d", outside)
}

// shuttingDown reports whether init has begun to kill all processes, or has ended.
func (n *pidNamespace) shuttingDown() bool {
	if n == nil {
		return false
	}
	command, _ := n.proc.ReadFile(fmt.Sprint(n.init, "/cmdline"))
	return len(command) == 0 || bytes.Contains(command, []byte("systemd-shutdown"))
}
