package vmunit

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Process follows a process through a pidfd, so it need not be our child and its PID cannot be confused with a later one's.
type Process struct {
	PID    int
	pidfd  *os.File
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
	go func() {
		err := raw.Read(func(fd uintptr) bool {
			for {
				n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
				if err == nil && n == 0 {
					return false
				} else if err == nil {
					_ = unix.Waitid(unix.P_PIDFD, int(fd), nil, unix.WEXITED|unix.WNOHANG, nil) // reaps it if it is ours
					return true
				}
			}
		})
		if err == nil {
			close(p.exited)
			p.Forget()
		}
	}()
	return p, nil
}

// Exited is closed when the process has ended.
func (p *Process) Exited() <-chan struct{} { return p.exited }

// Signal does nothing to a process that has ended.
func (p *Process) Signal(sig unix.Signal) {
	if raw, err := p.pidfd.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.PidfdSendSignal(int(fd), sig, nil, 0) })
	}
}

// Forget stops following the process and leaves it running.
func (p *Process) Forget() { _ = p.pidfd.Close() }

// privateBytes is the process's anonymous memory, or 0 if it has ended.
func (p *Process) privateBytes() int64 {
	statm, _ := os.ReadFile(fmt.Sprintf("/proc/%d/statm", p.PID))
	var size, resident, shared int64
	_, _ = fmt.Sscan(string(statm), &size, &resident, &shared)
	return (resident - shared) * int64(os.Getpagesize())
}
