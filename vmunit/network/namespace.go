package network

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Namespace is the network namespace of a slot. It has no name and no mount, and goes with the slot's last holder.
type Namespace struct {
	file  *os.File
	relay relay
	// reached is set once the guest has accepted a connection.
	reached atomic.Bool
}

// ownNamespace is this process's network namespace. Call it before any thread leaves that, so that the way back is open.
var ownNamespace = sync.OnceValues(func() (*os.File, error) { return os.Open("/proc/self/ns/net") })

// newNamespace makes one that no process is in.
func newNamespace() (*Namespace, error) {
	if _, err := ownNamespace(); err != nil {
		return nil, err
	}
	ns := new(Namespace)
	made := make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked, so the thread ends with this goroutine
		err := unix.Unshare(unix.CLONE_NEWNET)
		if err == nil {
			ns.file, err = os.Open("/proc/thread-self/ns/net")
		}
		made <- os.NewSyscallError("make a network namespace", err)
	}()
	return ns, <-made
}

// OpenNamespace opens the namespace of a process, which must not be the caller's own.
func OpenNamespace(pid int) (*Namespace, error) {
	own, err := ownNamespace()
	if err != nil {
		return nil, err
	}
	f, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
	if err != nil {
		return nil, err
	}
	theirs, err1 := f.Stat()
	ours, err2 := own.Stat()
	err = errors.Join(err1, err2)
	if err == nil && os.SameFile(theirs, ours) {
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

func setns(namespace *os.File) error {
	conn, err := namespace.SyscallConn()
	if err != nil {
		return err
	}
	closedErr := conn.Control(func(fd uintptr) { err = unix.Setns(int(fd), unix.CLONE_NEWNET) })
	return errors.Join(closedErr, err)
}

// init keeps other goroutines off the main thread. /proc/self/ns/net shows that thread's namespace, so it must never enter a slot's.
func init() { runtime.LockOSThread() }

// enter moves the calling goroutine into the namespace until it calls leave.
func (ns *Namespace) enter() (leave func(), err error) {
	own, err := ownNamespace()
	if err != nil {
		return nil, err
	}
	runtime.LockOSThread()
	if err := setns(ns.file); err != nil {
		runtime.UnlockOSThread()
		return nil, fmt.Errorf("enter the slot's network: %w", err)
	}
	return func() {
		// Crash if this fails: the goroutine must not continue in a guest's network, and the VMs outlive this process.
		if err := setns(own); err != nil {
			go panic(fmt.Errorf("leave a slot's network: %w", err)) // in a new goroutine, where no HTTP server recovers it
			select {}
		}
		runtime.UnlockOSThread()
	}, nil
}

// run calls fn inside the namespace.
func (ns *Namespace) run(fn func() error) error {
	leave, err := ns.enter()
	if err != nil {
		return err
	}
	defer leave()
	return fn()
}

// Listen accepts the guest's connections to a port of its gateway.
func (ns *Namespace) Listen(port int) (l net.Listener, err error) {
	err = ns.run(func() (err error) {
		l, err = net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(netip.AddrPortFrom(Gateway, uint16(port))))
		return err
	})
	return l, err
}
