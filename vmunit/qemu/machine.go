package qemu

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"agentenv/vmunit"
)

type machine struct {
	vmunit.Endpoint

	mu      sync.Mutex
	monitor *monitor // nil until needed, and after a failure, which may leave a reply half read
}

// VMM implements vmunit.Driver.
func (*Driver) VMM(e vmunit.Endpoint) vmunit.VMM { return &machine{Endpoint: e} }

func (m *machine) Close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.disconnectLocked()
}

func (m *machine) disconnectLocked() {
	if m.monitor != nil {
		_ = m.monitor.conn.Close()
		m.monitor = nil
	}
}

func (m *machine) withMonitor(ctx context.Context, fn func(*monitor) error) (err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	fresh := m.monitor == nil
	if fresh {
		conn, err := dialSocket(ctx, m.Socket)
		if err != nil {
			return err
		}
		m.monitor = &monitor{conn: conn, replies: json.NewDecoder(conn)}
	}
	unbind := m.monitor.bound(ctx)
	if fresh {
		// The greeting comes first, after any reply that an earlier connection left unread.
		if _, err = m.monitor.readUntil(func(msg message) bool { return msg.Greeting != nil }); err == nil {
			err = m.monitor.execute("qmp_capabilities", nil, nil)
		}
	}
	if err == nil {
		err = fn(m.monitor)
	}
	if !unbind() || err != nil {
		m.disconnectLocked()
	}
	return err
}

func (m *machine) execute(ctx context.Context, command string, args map[string]any) error {
	return m.withMonitor(ctx, func(qmp *monitor) error { return qmp.execute(command, args, nil) })
}

func (m *machine) launch(ctx context.Context, args []string) error {
	conn, err := dialSocket(ctx, m.Socket)
	if err != nil {
		return err
	}
	return errors.Join(json.NewEncoder(conn).Encode(args), conn.Close())
}

func (m *machine) Boot(ctx context.Context, size vmunit.Size, kernel vmunit.Kernel) error {
	if err := m.launch(ctx, bootArguments(size, kernel)); err != nil {
		return err
	}
	return m.execute(ctx, "query-status", nil)
}

// Load feeds the device state in as a migration that has no RAM in it.
func (m *machine) Load(ctx context.Context, size vmunit.Size) error {
	if err := m.launch(ctx, append(arguments(size), "-incoming", "defer")); err != nil {
		return err
	}
	state, err := os.ReadFile(m.HostPath(vmunit.StatePath))
	if err != nil {
		return err
	}
	// A socket, because newer versions refuse a descriptor of a file.
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return err
	}
	ours, theirs := os.NewFile(uintptr(pair[0]), "state"), os.NewFile(uintptr(pair[1]), "state")
	defer ours.Close()
	defer theirs.Close()
	defer context.AfterFunc(ctx, func() { _ = ours.Close() })()
	return m.withMonitor(ctx, func(qmp *monitor) error {
		if err := errors.Join(qmp.execute("getfd", map[string]any{"fdname": "state"}, theirs), theirs.Close()); err != nil {
			return err
		}
		if err := qmp.execute("migrate-incoming", map[string]any{"uri": "fd:state"}, nil); err != nil {
			return err
		}
		_, err := ours.Write(state)
		if err = errors.Join(err, ours.Close()); err == nil && !qmp.resumed {
			_, err = qmp.readUntil(func(message) bool { return qmp.resumed })
		}
		if err != nil {
			return fmt.Errorf("load the device state: %w", err)
		}
		return nil
	})
}

func (m *machine) Pause(ctx context.Context) error  { return m.execute(ctx, "stop", nil) }
func (m *machine) Resume(ctx context.Context) error { return m.execute(ctx, "cont", nil) }

// Save is always as good as a full one, since the set of dirty pages never resets.
func (m *machine) Save(ctx context.Context, _ bool) error {
	// Despite its name this needs no Xen. It is the one way to save the devices without the RAM.
	if err := m.execute(ctx, "xen-save-devices-state", map[string]any{"filename": vmunit.StateOutPath, "live": false}); err != nil {
		return err
	}
	out, err := os.OpenFile(m.HostPath(vmunit.MemoryOutPath), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	if err := errors.Join(copyDirtyPages(ctx, m.PID, out), out.Close()); err != nil {
		return fmt.Errorf("save the VM's memory: %w", err)
	}
	return nil
}

// SaveWhole writes a paused VM to a file as QEMU ordinarily does: a migration, with all the RAM that is not zeros.
func (m *machine) SaveWhole(ctx context.Context, out *os.File) error {
	r, w, err := os.Pipe()
	if err != nil {
		return err
	}
	defer r.Close()
	defer w.Close()
	_, _ = unix.FcntlInt(w.Fd(), unix.F_SETPIPE_SZ, 1<<20) // only a matter of speed
	if err := m.withMonitor(ctx, func(qmp *monitor) error {
		return errors.Join(
			qmp.execute("migrate-set-parameters", map[string]any{"max-bandwidth": 1 << 40}, nil),
			qmp.execute("getfd", map[string]any{"fdname": "whole"}, w), w.Close(),
			qmp.execute("migrate", map[string]any{"uri": "fd:whole"}, nil))
	}); err != nil {
		return err
	}
	_, err = io.Copy(out, r)
	return err
}
