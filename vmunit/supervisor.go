package vmunit

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// Supervisor starts processes that outlive the one that asks for them.
type Supervisor interface {
	// Name is "systemd" or "plain".
	Name() string
	// Close drops the supervisor's own resources. Its processes go on.
	Close()

	startVM(context.Context, unitSpec) (p *Process, uid, gid int, err error)
	// findVM returns a unit's process, or nil if it does not run.
	findVM(ctx context.Context, name, dir string) (*Process, error)
	// updateVM sets a unit's description and, unless l is nil, its limits. The plain supervisor has neither.
	updateVM(ctx context.Context, name, description string, l *limits) error
	// weighVM sets a unit's weight for the CPUs. The plain supervisor has none.
	weighVM(ctx context.Context, name string, weight int) error
	// vmCgroup returns the folder of the cgroup that a VMM has to itself, or nothing if it has none.
	vmCgroup(name string) string
	// vmEndCause says what ended a unit's process from outside, or nothing if that is not known.
	vmEndCause(ctx context.Context, name string) string
	// releaseVM removes a unit whose process has ended.
	releaseVM(ctx context.Context, name string) error
	startService(context.Context, Service) (*Process, error)
}

// unitSpec is a slot's VMM and all that it can see.
type unitSpec struct {
	Name    string
	Dir     string // the slot's own folder on the host
	Link    int
	Program Program
	Limits  limits `json:"-"`
	Binds   []bind
	Output  string
}

type bind struct {
	From, To string
	ReadOnly bool
}

func (u unitSpec) root() string { return filepath.Join(u.Dir, "root") }

func (u unitSpec) argv() []string {
	return append([]string{path.Join(programDir, filepath.Base(u.Program.Path))}, u.Program.Args...)
}

// programBinds are the host's files that a program needs to start.
func programBinds(p Program) []bind {
	binds := []bind{{p.Path, path.Join(programDir, filepath.Base(p.Path)), true}}
	if p.Libraries {
		for _, dir := range []string{"/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives"} {
			if _, err := os.Stat(dir); err == nil {
				binds = append(binds, bind{dir, dir, true})
			}
		}
	}
	return binds
}

// Service is a helper process that listens on a Unix socket.
type Service struct {
	Name, Description string
	Socket            string
	Argv              []string
	// Cleanup, if set, is a command that systemd runs after the service has ended.
	Cleanup []string
}

// EnsureService returns the process that listens at the service's socket, starting it if there is none.
func EnsureService(ctx context.Context, s Supervisor, svc Service) (*Process, error) {
	if pid, err := ListenerPID(ctx, svc.Socket); err == nil {
		return watch(pid)
	}
	p, err := s.startService(ctx, svc)
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", svc.Name, err)
	}
	if err := awaitSocket(ctx, svc.Socket, p); err != nil {
		p.Signal(unix.SIGKILL)
		return nil, fmt.Errorf("start %s (its log has the cause): %w", svc.Name, err)
	}
	return p, nil
}

// ListenerPID returns the process that listens at a Unix socket.
func ListenerPID(ctx context.Context, socket string) (int, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	raw, err := conn.(*net.UnixConn).SyscallConn()
	if err != nil {
		return 0, err
	}
	var peer *unix.Ucred
	closedErr := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err := errors.Join(closedErr, err); err != nil {
		return 0, err
	}
	return int(peer.Pid), nil
}

var errExited = errors.New("the process exited")

// awaitSocket polls, since a socket's file appears before it listens. It runs ahead of need, not on a request's path.
func awaitSocket(ctx context.Context, socket string, p *Process) error {
	for delay := time.Millisecond; ; delay = min(2*delay, 50*time.Millisecond) {
		if _, err := ListenerPID(ctx, socket); err == nil {
			return nil
		}
		select {
		case <-time.After(delay):
		case <-p.Exited():
			return errExited
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}
