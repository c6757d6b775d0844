package network

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// Namespace is the network namespace of a slot. It has no name and no mount, and goes with the slot's last holder.
type Namespace struct {
	file  *os.File
	relay relay
}

// OpenNamespace opens the namespace of a process, which must not be the caller's own.
func OpenNamespace(pid int) (*Namespace, error) {
	f, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
	if err != nil {
		return nil, err
	}
	theirs, err1 := f.Stat()
	ours, err2 := os.Stat("/proc/self/ns/net")
	if err = errors.Join(err1, err2); err == nil && os.SameFile(theirs, ours) {
		// systemd carries on without PrivateNetwork where it cannot provide it.
		err = errors.New("the VMM was not given a network namespace of its own")
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return &Namespace{file: f}, nil
}

// Close lets go of the namespace.
func (ns *Namespace) Close() error {
	ns.relay.close()
	return ns.file.Close()
}

func enter(namespace *os.File) error {
	conn, err := namespace.SyscallConn()
	if err != nil {
		return err
	}
	return errors.Join(conn.Control(func(fd uintptr) { err = unix.Setns(int(fd), unix.CLONE_NEWNET) }), err)
}

// The main thread is kept out of run, because /proc/self/ns/net shows its namespace.
func init() { runtime.LockOSThread() }

// run calls fn on a thread that is inside the namespace.
func (ns *Namespace) run(fn func() error) error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		home, err := os.Open("/proc/thread-self/ns/net")
		if err == nil {
			defer home.Close()
			err = enter(ns.file)
		}
		if err != nil {
			runtime.UnlockOSThread()
			result <- fmt.Errorf("enter the slot's network: %w", err)
			return
		}
		result <- fn()
		// A thread that cannot return stays locked, so that the runtime ends it.
		if enter(home) == nil {
			runtime.UnlockOSThread()
		}
	}()
	return <-result
}

// Dial connects to a port of the guest from inside the namespace. The host has no route there,
// so no other process on it can reach a guest around the proxy.
func (ns *Namespace) Dial(ctx context.Context, port int) (net.Conn, error) {
	// The kernel would wait a second to repeat a SYN that a waking guest missed.
	for patience := 100 * time.Millisecond; ; patience = min(2*patience, 2*time.Second) {
		conn, err := ns.connect(ctx, netip.AddrPortFrom(Guest.Addr(), uint16(port)), patience)
		if ctx.Err() != nil && err != nil {
			return nil, context.Cause(ctx)
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return conn, err
		}
	}
}

// connect holds a thread only to make the socket, not while it waits for an answer.
func (ns *Namespace) connect(ctx context.Context, target netip.AddrPort, patience time.Duration) (net.Conn, error) {
	var fd int
	if err := ns.run(func() (err error) {
		fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	}); err != nil {
		return nil, err
	}
	// Left to grow, the buffer would let one client that stops reading hold several MiB of the host's memory.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 512<<10)
	err := unix.Connect(fd, &unix.SockaddrInet4{Addr: target.Addr().As4(), Port: int(target.Port())})
	socket := os.NewFile(uintptr(fd), target.String())
	defer socket.Close()
	if errors.Is(err, unix.EINPROGRESS) {
		_ = socket.SetWriteDeadline(time.Now().Add(patience))
		defer context.AfterFunc(ctx, func() { _ = socket.SetWriteDeadline(time.Now()) })()
		err = awaitConnected(socket)
	}
	if err != nil {
		return nil, fmt.Errorf("connect to port %d of the guest: %w", target.Port(), err)
	}
	return net.FileConn(socket)
}

func awaitConnected(socket *os.File) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	waitErr := raw.Write(func(fd uintptr) bool {
		if code, _ := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR); code != 0 {
			err = unix.Errno(code)
			return true
		}
		_, notYet := unix.Getpeername(int(fd))
		return notYet == nil
	})
	return errors.Join(waitErr, err)
}
