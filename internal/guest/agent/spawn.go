package agent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
)

// environment builds a command's variables. Later sources win.
func (a *agent) environment(acct account, requested map[string]string) map[string]string {
	root, sandbox := a.defaults()
	env := map[string]string{"PATH": guest.DefaultPath, "HOME": acct.home, "USER": acct.name, "LOGNAME": acct.name}
	for _, pair := range root.Env {
		if name, value, ok := strings.Cut(pair, "="); ok {
			env[name] = value
		}
	}
	maps.Copy(env, sandbox)
	maps.Copy(env, requested)
	if env["PATH"] != guest.DefaultPath {
		env[pathVariable] = env["PATH"]
	}
	return env
}

// findProgram locates a command as a shell would.
func findProgram(name, path string) (string, error) {
	if name == "/bin/bash" {
		// The SDKs ask for bash whatever the image has.
		if _, err := os.Stat(name); err != nil {
			if found, err := findProgram("bash", path); err == nil {
				return found, nil
			}
			return "/bin/sh", nil
		}
	}
	if strings.Contains(name, "/") {
		return name, nil
	}
	for _, dir := range filepath.SplitList(path) {
		if info, err := os.Stat(filepath.Join(dir, name)); err == nil && !info.IsDir() && info.Mode()&0o111 != 0 {
			return filepath.Join(dir, name), nil
		}
	}
	return "", fmt.Errorf("%q was not found in PATH", name)
}

// start runs a command and returns it with a listener that has missed none of its output.
// The deadline of ctx becomes the command's; its cancellation does not affect a command that has started.
func (t *processTable) start(ctx context.Context, req *envd.StartRequest, acct account, env map[string]string) (*process, *listener, error) {
	attr := &syscall.ProcAttr{Dir: acct.resolve(req.Process.Cwd), Sys: &syscall.SysProcAttr{
		Credential: &syscall.Credential{Uid: uint32(acct.uid), Gid: uint32(acct.gid), Groups: acct.groups()},
		Setsid:     true, Setctty: req.PTY != nil,
	}}
	if info, err := os.Stat(attr.Dir); err != nil || !info.IsDir() {
		if req.Process.Cwd != "" {
			return nil, nil, invalid("cwd '%s' does not exist", attr.Dir)
		}
		attr.Dir = "/" // system accounts have homes such as /nonexistent
	}
	for _, name := range slices.Sorted(maps.Keys(env)) {
		attr.Env = append(attr.Env, name+"="+env[name])
	}
	program, err := findProgram(req.Process.Cmd, env["PATH"])
	if err != nil {
		return nil, nil, invalid("%v", err)
	}

	if err := t.freezer.gate.Acquire(ctx, 1); err != nil {
		return nil, nil, err
	}
	defer t.freezer.gate.Release(1)
	p := &process{
		info: envd.ProcessInfo{Config: req.Process, Tag: req.Tag}, oomKills: oomKills(t.cgroup), alone: req.Alone,
		reaped: make(chan struct{}), ended: make(chan struct{}), listeners: map[*listener]struct{}{},
	}
	first := p.listen()
	// Closing the child's ends also ends the pumps if the start fails.
	childEnds, err := p.openStreams(req, acct)
	defer closeAll(childEnds...)
	if err == nil {
		for _, f := range childEnds {
			attr.Files = append(attr.Files, f.Fd())
		}
		err = t.fork(p, program, attr)
	}
	if err != nil {
		p.leave(first)
		closeAll(p.stdin)
		return nil, nil, err
	}
	deadline, _ := ctx.Deadline()
	go t.supervise(p, deadline)
	return p, first, nil
}

func (t *processTable) fork(p *process, program string, attr *syscall.ProcAttr) (err error) {
	if p.cgroup, err = t.newCgroup(); err != nil {
		return err
	}
	defer func() {
		if err != nil {
			t.retireCgroup(p.cgroup)
		}
	}()
	attr.Sys.UseCgroupFD = true
	if attr.Sys.CgroupFD, err = unix.Open(p.cgroup, unix.O_PATH|unix.O_CLOEXEC, 0); err != nil {
		return err
	}
	defer unix.Close(attr.Sys.CgroupFD)

	t.spawning.RLock()
	defer t.spawning.RUnlock()
	command := p.info.Config
	if program == "/bin/sh" { // it may stand in for bash, and BusyBox refuses to run under that name
		command.Cmd = program
	}
	p.info.PID, err = t.forkExec(program, append([]string{command.Cmd}, command.Args...), attr)
	if errors.Is(err, syscall.EAGAIN) || errors.Is(err, syscall.ENOMEM) {
		return fmt.Errorf("start %s: %w", program, err)
	}
	if err != nil {
		return invalid("start %s: %v", program, err)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byPID[p.info.PID] = p
	return nil
}

// openStreams starts the pumps and returns the child's stdin, stdout and stderr, which the caller must close even after an error.
// They belong to the command's user, who could otherwise not reopen them through /dev/stdout.
func (p *process) openStreams(req *envd.StartRequest, acct account) (childEnds []*os.File, err error) {
	if req.PTY != nil {
		return p.openTerminal(req.PTY, acct)
	}
	var in *os.File
	if req.Stdin != nil && !*req.Stdin {
		in, err = os.Open(os.DevNull)
	} else {
		in, p.stdin, err = os.Pipe()
		if err == nil {
			err = in.Chown(acct.uid, acct.gid)
		}
	}
	childEnds = append(childEnds, in)
	if err != nil {
		return childEnds, err
	}
	for _, wrap := range []func([]byte) envd.Output{
		func(b []byte) envd.Output { return envd.Output{Stdout: b} },
		func(b []byte) envd.Output { return envd.Output{Stderr: b} },
	} {
		r, w, err := os.Pipe()
		if err != nil {
			return childEnds, err
		}
		p.pump(r, wrap)
		childEnds = append(childEnds, w)
		if err := w.Chown(acct.uid, acct.gid); err != nil {
			return childEnds, err
		}
	}
	return childEnds, nil
}

func (p *process) openTerminal(want *envd.Terminal, acct account) ([]*os.File, error) {
	blocking, child, err := pty.Open()
	if err != nil {
		return nil, err
	}
	defer blocking.Close()
	childEnds := []*os.File{child, child, child}
	// A non-blocking copy waits in the poller rather than in a thread, and honours deadlines.
	fd, err := unix.FcntlInt(blocking.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return childEnds, err
	}
	err = unix.SetNonblock(fd, true)
	p.terminal = os.NewFile(uintptr(fd), "ptmx")
	p.pump(p.terminal, func(b []byte) envd.Output { return envd.Output{PTY: b} })
	return childEnds, errors.Join(err, child.Chown(acct.uid, -1), p.resize(want))
}

func (p *process) resize(want *envd.Terminal) error {
	if p.terminal == nil {
		return errNoTerminal
	}
	conn, err := p.terminal.SyscallConn()
	if err != nil {
		return err
	}
	size := &unix.Winsize{Col: want.Size.Cols, Row: want.Size.Rows}
	closedErr := conn.Control(func(fd uintptr) { err = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, size) })
	return errors.Join(closedErr, err)
}

func closeAll(files ...*os.File) {
	for _, f := range files {
		_ = f.Close() // nil and repeated files are refused harmlessly
	}
}
