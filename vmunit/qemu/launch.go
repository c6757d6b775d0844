package qemu

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"syscall"

	"golang.org/x/sys/unix"

	"agentenv/vmunit"
)

// listenerFD is where QEMU finds the slot's socket. It lies above any that the launcher has open.
const listenerFD = 64

// Launch waits in a slot for QEMU's arguments, then becomes QEMU. The socket passes to QEMU
// still listening, so the host can connect for QMP at once and need not poll.
func Launch() error {
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: vmunit.SocketPath, Net: "unix"})
	if err != nil {
		return err
	}
	var args []string
	for args == nil {
		conn, err := l.Accept()
		if err != nil {
			return err
		}
		_ = json.NewDecoder(conn).Decode(&args) // a probe of the socket sends nothing
		_ = conn.Close()
	}
	raw, err := l.SyscallConn()
	if err != nil {
		return err
	}
	closedErr := raw.Control(func(fd uintptr) { err = unix.Dup2(int(fd), listenerFD) })
	if err := errors.Join(closedErr, err); err != nil {
		return err
	}
	return fmt.Errorf("run %s: %w", Binary, syscall.Exec(Binary, append([]string{Binary}, args...), nil))
}
