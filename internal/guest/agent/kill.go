package agent

import (
	"context"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// signal sends a client's signal. The SDKs run every command through a shell, so a signal that is meant to end
// the command has to reach more than that shell.
func (p *process) signal(ctx context.Context, sig syscall.Signal) error {
	if sig == syscall.SIGKILL {
		p.killSession()
		// Callers expect a killed process to be gone from the list when the answer comes.
		select {
		case <-p.ended:
		case <-ctx.Done():
		case <-time.After(5 * time.Second):
		}
		return nil
	}
	if closed(p.reaped) { // its PID may have been reused
		return nil
	}
	switch sig {
	case syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM:
		return syscall.Kill(-p.pid, sig) // its process group
	default:
		return syscall.Kill(p.pid, sig)
	}
}

// killSession kills the command with its pipelines and jobs. A daemon that has left the session stays.
func (p *process) killSession() {
	p.killed.Store(true)
	if !closed(p.reaped) {
		_ = syscall.Kill(-p.pid, syscall.SIGKILL) // it may have exited just now
	}
	// A shell with job control gives each job a process group of its own. They may fork while this looks.
	killed := map[int]bool{}
	for again := true; again; {
		again = false
		members, _ := p.sandbox.ReadFile(p.cgroup + "/cgroup.procs")
		for field := range strings.FieldsSeq(string(members)) {
			pid, _ := strconv.Atoi(field)
			if session, err := unix.Getsid(pid); err == nil && session == p.pid && !killed[pid] {
				_ = syscall.Kill(pid, syscall.SIGKILL)
				killed[pid], again = true, true
			}
		}
	}
}

// killTree kills all that the command has started.
func (p *process) killTree() {
	p.killed.Store(true)
	p.killCgroup()
}

func (p *process) killCgroup() {
	_ = p.sandbox.WriteFile(p.cgroup+"/cgroup.kill", []byte("1"), 0o200) // fails only if the cgroup is gone, and so empty
}
