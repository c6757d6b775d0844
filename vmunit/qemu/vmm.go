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

// vmm controls one QEMU through its monitor.
type vmm struct {
	vmunit.Endpoint

	mu      sync.Mutex
	monitor *monitor // nil until needed, and after a failure, which may leave a reply half read
}

// VMM implements vmunit.Driver.
func (*Driver) VMM(e vmunit.Endpoint) vmunit.VMM { return &vmm{Endpoint: e} }

func (v *vmm) Close() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.disconnectLocked()
}

func (v *vmm) disconnectLocked() {
	if v.monitor != nil {
		_ = v.monitor.conn.Close()
		v.monitor = nil
	}
}

func (v *vmm) withMonitor(ctx context.Context, fn func(*monitor) error) (err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	fresh := v.monitor == nil
	if fresh {
		conn, err := dialSocket(ctx, v.Socket)
		if err != nil {
			return err
		}
		v.monitor = &monitor{conn: conn, replies: json.NewDecoder(conn)}
	}
	stop := v.monitor.interruptWith(ctx)
	if fresh {
		err = v.monitor.handshake()
	}
	if err == nil {
		err = fn(v.monitor)
	}
	if interrupted := !stop(); interrupted || err != nil {
		v.disconnectLocked()
	}
	return err
}

func (v *vmm) execute(ctx context.Context, command string, args map[string]any) error {
	return v.withMonitor(ctx, func(qmp *monitor) error { return qmp.execute(command, args, nil) })
}

func (v *vmm) launch(ctx context.Context, args []string) error {
	conn, err := dialSocket(ctx, v.Socket)
	if err != nil {
		return err
	}
	return errors.Join(json.NewEncoder(conn).Encode(args), conn.Close())
}

func (v *vmm) Boot(ctx context.Context, size vmunit.Size, kernel vmunit.Kernel) error {
	if err := v.launch(ctx, bootArguments(size, kernel)); err != nil {
		return err
	}
	return v.execute(ctx, "query-status", nil)
}

// Load feeds the device state in as a migration that has no RAM in it.
func (v *vmm) Load(ctx context.Context, size vmunit.Size) error {
	if err := v.launch(ctx, append(arguments(size), "-incoming", "defer")); err != nil {
		return err
	}
	state, err := os.ReadFile(v.HostPath(vmunit.StatePath))
	if err != nil {
		return err
	}
	// A socket, because newer versions refuse a descriptor of a file.
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return err
	}
	ours := os.NewFile(uintptr(pair[0]), "state")
	theirs := os.NewFile(uintptr(pair[1]), "state")
	defer ours.Close()
	defer theirs.Close()
	defer context.AfterFunc(ctx, func() { _ = ours.Close() })()
	return v.withMonitor(ctx, func(qmp *monitor) error {
		if err := errors.Join(qmp.execute("getfd", map[string]any{"fdname": "state"}, theirs), theirs.Close()); err != nil {
			return err
		}
		if err := qmp.execute("migrate-incoming", map[string]any{"uri": "fd:state"}, nil); err != nil {
			return err
		}
		_, err := ours.Write(state)
		err = errors.Join(err, ours.Close())
		if err == nil && !qmp.resumed {
			_, err = qmp.readUntil(func(message) bool { return qmp.resumed })
		}
		if err != nil {
			return fmt.Errorf("load the device state: %w", err)
		}
		return nil
	})
}

func (v *vmm) Pause(ctx context.Context) error  { return v.execute(ctx, "stop", nil) }
func (v *vmm) Resume(ctx context.Context) error { return v.execute(ctx, "cont", nil) }

// Save ignores full. QEMU's set of dirty pages is never cleared, so no Save relies on the one before.
func (v *vmm) Save(ctx context.Context, _ bool) error {
	// Despite its name this needs no Xen. It is the one way to save the devices without the RAM.
	if err := v.execute(ctx, "xen-save-devices-state", map[string]any{"filename": vmunit.StateOutPath, "live": false}); err != nil {
		return err
	}
	out, err := os.OpenFile(v.HostPath(vmunit.MemoryOutPath), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	if err := errors.Join(copyDirtyPages(ctx, v.PID, out), out.Close()); err != nil {
		return fmt.Errorf("save the VM's memory: %w", err)
	}
	return nil
}

// SaveWhole writes a paused VM to a file as QEMU ordinarily does: a migration, with all the RAM that is not zeros.
func (v *vmm) SaveWhole(ctx context.Context, out *os.File) error {
	r, w, err := os.Pipe()
	if err != nil {
		return err
	}
	defer r.Close()
	defer w.Close()
	_, _ = unix.FcntlInt(w.Fd(), unix.F_SETPIPE_SZ, 1<<20) // only a matter of speed
	if err := v.withMonitor(ctx, func(qmp *monitor) error {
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
