package network

import (
	"errors"
	"fmt"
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

// home is this process's own namespace. No thread leaves that before it has been opened.
var home = sync.OnceValues(func() (*os.File, error) { return os.Open("/proc/self/ns/net") })

// newNamespace makes one that no process is in.
func newNamespace() (*Namespace, error) {
	if _, err := home(); err != nil {
		return nil, err
	}
	ns, made := new(Namespace), make(chan error)
	go func() {
		runtime.LockOSThread() // and so it ends with this goroutine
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
	own, err := home()
	if err != nil {
		return nil, err
	}
	f, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
	if err != nil {
		return nil, err
	}
	theirs, err1 := f.Stat()
	ours, err2 := own.Stat()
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

func setns(namespace *os.File) error {
	conn, err := namespace.SyscallConn()
	if err != nil {
		return err
	}
	return errors.Join(conn.Control(func(fd uintptr) { err = unix.Setns(int(fd), unix.CLONE_NEWNET) }), err)
}

// Other goroutines are kept off the main thread, because /proc/self/ns/net shows its namespace.
func init() { runtime.LockOSThread() }

// enter moves the calling goroutine into the namespace until it calls leave.
func (ns *Namespace) enter() (leave func(), err error) {
	own, err := home()
	if err != nil {
		return nil, err
	}
	runtime.LockOSThread()
	if err := setns(ns.file); err != nil {
		runtime.UnlockOSThread()
		return nil, fmt.Errorf("enter the slot's network: %w", err)
	}
	return func() {
		// The goroutine must not go on in a guest's network, and the end of this process harms no VM.
		if err := setns(own); err != nil {
			go panic(fmt.Errorf("leave a slot's network: %w", err)) // where no HTTP server recovers from it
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
