package vmunit

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Process follows a process through a pidfd, so it need not be our child and its PID cannot be confused with a later one's.
type Process struct {
	PID   int
	pidfd *os.File
	// status stays open, since that of every VMM is read each second. It is nil if the process had ended already.
	status *os.File
	exited chan struct{}
}

func watch(pid int) (*Process, error) {
	fd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("watch process %d: %w", pid, err)
	}
	p := &Process{PID: pid, pidfd: os.NewFile(uintptr(fd), "pidfd"), exited: make(chan struct{})}
	raw, err := p.pidfd.SyscallConn()
	if err != nil {
		return nil, err
	}
	p.status, _ = os.Open(fmt.Sprintf("/proc/%d/status", pid))
	go func() {
		if raw.Read(hasExited) == nil { // it fails after Forget
			close(p.exited)
			p.Forget()
		}
	}()
	return p, nil
}

// hasExited reports whether the process of a pidfd has ended, and reaps it if it is our child.
func hasExited(pidfd uintptr) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 0)
		if err != nil { // interrupted by a signal
			continue
		}
		if n == 0 {
			return false
		}
		_ = unix.Waitid(unix.P_PIDFD, int(pidfd), nil, unix.WEXITED|unix.WNOHANG, nil) // fails for another's child
		return true
	}
}

// Exited is closed when the process has ended.
func (p *Process) Exited() <-chan struct{} { return p.exited }

// Signal does nothing to a process that has ended.
func (p *Process) Signal(sig unix.Signal) { _ = p.signal(sig) }

func (p *Process) alive() bool { return p.signal(0) == nil }

func (p *Process) signal(sig unix.Signal) error {
	raw, err := p.pidfd.SyscallConn()
	if err != nil {
		return err
	}
	closedErr := raw.Control(func(fd uintptr) { err = unix.PidfdSendSignal(int(fd), sig, nil, 0) })
	return errors.Join(closedErr, err)
}

// Forget stops following the process and leaves it running.
func (p *Process) Forget() {
	_ = p.pidfd.Close()
	_ = p.status.Close()
}
