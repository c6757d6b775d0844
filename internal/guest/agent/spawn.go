package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"syscall"

	"agentenv/internal/guest/envd"
)

// launch is a command to start.
type launch struct {
	*envd.StartRequest
	account account
	env     map[string]string
	// hidden keeps one of the agent's own commands out of the list and the log.
	hidden bool
	// recordID is what the host's history calls it.
	recordID string
}

// start runs a command and returns it with a listener that has missed none of its output.
// The deadline of ctx becomes the command's; its cancellation does not affect a command that has started.
func (t *processTable) start(ctx context.Context, l launch) (*process, *listener, error) {
	attr, err := l.attributes()
	if err != nil {
		return nil, nil, err
	}
	program, err := findProgram(l.Process.Cmd, l.env["PATH"])
	if err != nil {
		return nil, nil, invalid("%v", err)
	}

	if err := t.freezer.gate.Acquire(ctx, 1); err != nil {
		return nil, nil, err
	}
	defer t.freezer.gate.Release(1)
	p := t.newProcess(envd.ProcessInfo{Config: l.Process, Tag: l.Tag})
	p.alone, p.hidden, p.recordID = l.Alone, l.hidden, l.recordID
	first := p.listen()
	// Closing the child's ends also ends the pumps if the start fails.
	childEnds, err := p.openStreams(l.StartRequest, l.account)
	defer closeAll(childEnds...)
	if err == nil {
		for _, f := range childEnds {
			attr.Files = append(attr.Files, f.Fd())
		}
		p.cgroup = t.nextCgroup()
		if err = t.fork(p, program, attr); err != nil {
			t.retireCgroup(p.cgroup)
		}
	}
	if err != nil {
		p.leave(first)
		closeAll(p.stdin, p.terminalHold)
		return nil, nil, err
	}
	deadline, _ := ctx.Deadline()
	go t.supervise(p, deadline)
	return p, first, nil
}

func (l launch) attributes() (*syscall.ProcAttr, error) {
	attr := &syscall.ProcAttr{Dir: l.account.resolve(l.Process.Cwd), Sys: &syscall.SysProcAttr{
		Credential: &syscall.Credential{Uid: uint32(l.account.uid), Gid: uint32(l.account.gid), Groups: l.account.groups()},
		Setsid:     true, Setctty: l.PTY != nil,
	}}
	if info, err := os.Stat(attr.Dir); err != nil || !info.IsDir() {
		if l.Process.Cwd != "" {
			return nil, invalid("cwd '%s' does not exist", attr.Dir)
		}
		attr.Dir = "/" // system accounts have homes such as /nonexistent
	}
	if l.PTY != nil {
		l.env["TERM"] = cmp.Or(l.env["TERM"], "xterm")
	}
	for _, name := range slices.Sorted(maps.Keys(l.env)) {
		attr.Env = append(attr.Env, name+"="+l.env[name])
	}
	return attr, nil
}

// fork starts a process in its cgroup, which it makes, and adds it to the table.
func (t *processTable) fork(p *process, program string, attr *syscall.ProcAttr) error {
	if err := t.cgroup.MkdirAll(p.cgroup, 0o755); err != nil {
		return err
	}
	cgroup, err := t.cgroup.Open(p.cgroup)
	if err != nil {
		return err
	}
	defer cgroup.Close()
	attr.Sys.UseCgroupFD, attr.Sys.CgroupFD = true, int(cgroup.Fd())

	t.spawning.RLock()
	defer t.spawning.RUnlock()
	command := p.info.Config
	if program == "/bin/sh" { // it may stand in for bash, and BusyBox refuses to run under that name
		command.Cmd = program
	}
	p.pid, p.info.PID, err = t.namespace.Load().fork(func() (int, error) {
		return t.forkExec(program, append([]string{command.Cmd}, command.Args...), attr)
	})
	switch {
	case errors.Is(err, syscall.EAGAIN):
		return fmt.Errorf("start %s: the sandbox has as many processes as it may: %w", program, err)
	case errors.Is(err, syscall.ENOMEM):
		return fmt.Errorf("start %s: %w", program, err)
	case err != nil:
		return invalid("start %s: %v", program, err)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.children[p.pid] = p
	if !p.hidden {
		t.byPID[p.info.PID] = p
	}
	return nil
}
