package vmunit

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
)

// firstUID starts the range that systemd keeps for dynamic users, so no account has these.
const firstUID = 61184

// plain supervises with ordinary child processes, for hosts and containers without systemd.
// It confines them as the units are confined, except that it sets no limits.
type plain struct{ jail []string }

// NewPlain returns a supervisor that starts each VMM through the command jail, which must call Jail.
func NewPlain(jail ...string) Supervisor { return plain{jail} }

func (plain) Name() string { return "plain" }
func (plain) Close()       {}

func (plain) updateVM(context.Context, string, string, *limits) error { return nil }
func (plain) weighVM(context.Context, string, int) error              { return nil }
func (plain) vmCgroup(string) string                                  { return "" }
func (plain) vmEndCause(context.Context, string) string               { return "" }
func (plain) releaseVM(context.Context, string) error                 { return nil }

// launch starts cmd in a session of its own, out of reach of the terminal's signals.
func launch(cmd *exec.Cmd, namespaces uintptr) (*Process, error) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Cloneflags: namespaces}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p, err := watch(cmd.Process.Pid)
	if err != nil {
		return nil, errors.Join(err, cmd.Process.Kill(), cmd.Wait())
	}
	return p, cmd.Process.Release()
}

func (plain) startService(_ context.Context, svc Service) (*Process, error) {
	cmd := exec.Command(svc.Argv[0], svc.Argv[1:]...) //nolint:noctx // it outlives its caller
	cmd.Stdout = os.Stderr
	cmd.Stderr = os.Stderr
	return launch(cmd, 0)
}

func (s plain) startVM(_ context.Context, spec unitSpec) (p *Process, uid, gid int, err error) {
	output, err := os.OpenFile(spec.Output, os.O_WRONLY, 0)
	if err != nil {
		return nil, 0, 0, err
	}
	defer output.Close()
	r, w, err := os.Pipe()
	if err != nil {
		return nil, 0, 0, err
	}
	defer r.Close()
	defer w.Close()
	cmd := exec.Command(s.jail[0], s.jail[1:]...) //nolint:noctx // it outlives its caller
	cmd.Stdin = r
	cmd.Stdout = output
	cmd.Stderr = output
	cmd.Env = []string{}
	if p, err = launch(cmd, syscall.CLONE_NEWNS|syscall.CLONE_NEWNET|syscall.CLONE_NEWPID|syscall.CLONE_NEWIPC); err != nil {
		return nil, 0, 0, err
	}
	// The child waits for its spec, which is sent only after its PID is on disk. If we crash before that, it exits and leaves no orphan.
	identity, err := processIdentity(p.PID)
	if err == nil {
		err = os.WriteFile(filepath.Join(spec.Dir, "pid"), []byte(identity), 0o600)
	}
	if err == nil {
		err = json.NewEncoder(w).Encode(spec)
	}
	if err != nil {
		p.Signal(syscall.SIGKILL)
		return nil, 0, 0, err
	}
	return p, firstUID + spec.Link, firstUID + spec.Link, nil
}

func (plain) findVM(_ context.Context, _, dir string) (*Process, error) {
	recorded, _ := os.ReadFile(filepath.Join(dir, "pid"))
	var pid int
	if n, _ := fmt.Sscan(string(recorded), &pid); n != 1 {
		return nil, nil
	}
	p, err := watch(pid)
	if errors.Is(err, syscall.ESRCH) || errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.EINVAL) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	if identity, _ := processIdentity(pid); identity != string(recorded) {
		p.Forget()
		return nil, nil
	}
	return p, nil
}

// processIdentity tells a process from a later one with its PID, by the boot and the moment in which it began.
func processIdentity(pid int) (string, error) {
	stat, err1 := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	boot, err2 := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err := errors.Join(err1, err2); err != nil {
		return "", err
	}
	const startTime = 19 // counted from the field after the name, which may hold spaces
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	return fmt.Sprintln(pid, fields[startTime], strings.TrimSpace(string(boot))), nil
}
