package network

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// firstPatience is how long a guest gets to answer a SYN. The kernel would wait a second to repeat one that it missed.
var firstPatience = 100 * time.Millisecond

// Dial connects to a port of the guest from inside the namespace. The host has no route there,
// so no other process on it can reach a guest around the proxy.
func (ns *Namespace) Dial(ctx context.Context, port int) (net.Conn, error) {
	patience, glance := firstPatience, time.Millisecond
	for {
		conn, err := ns.attempt(ctx, port, patience, glance)
		switch {
		case err == nil:
			return conn, nil
		case ctx.Err() != nil:
			return nil, context.Cause(ctx)
		case errors.Is(err, context.Canceled):
			glance *= 2
		case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
			patience = min(2*patience, 2*time.Second)
		default:
			return nil, fmt.Errorf("connect to port %d of the guest: %w", port, err)
		}
	}
}

// attempt sends one SYN. A tap drops all that it is sent until a moment after the VMM has opened it, so the attempt is
// canceled if the VMM has still read nothing after glance. A guest that is merely slow is sent no more for that.
func (ns *Namespace) attempt(ctx context.Context, port int, patience, glance time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if !ns.reached.Load() {
		timer := time.AfterFunc(glance, func() {
			if !ns.tapWasRead() {
				cancel()
			}
		})
		defer timer.Stop()
	}
	conn, err := ns.connect(ctx, netip.AddrPortFrom(Guest.Addr(), uint16(port)))
	if err == nil {
		ns.reached.Store(true)
	}
	return conn, err
}

// tapWasRead looks in /proc, because netlink would wait for the lock that every new link of the host takes.
func (ns *Namespace) tapWasRead() bool {
	var links []byte
	_ = ns.run(func() (err error) { // the attempt then has its full patience
		links, err = os.ReadFile("/proc/thread-self/net/dev")
		return err
	})
	const packetsSent = 9
	_, line, _ := strings.Cut(string(links), TapName+":")
	counters := strings.Fields(line)
	return len(counters) <= packetsSent || counters[packetsSent] != "0"
}

// connect holds a thread only to make the socket, not while it waits for an answer.
func (ns *Namespace) connect(ctx context.Context, target netip.AddrPort) (net.Conn, error) {
	leave, err := ns.enter()
	if err != nil {
		return nil, err
	}
	leave = sync.OnceFunc(leave)
	defer leave()
	dialer := net.Dialer{Control: func(_, _ string, socket syscall.RawConn) error {
		leave()
		return socket.Control(func(fd uintptr) {
			// Left to grow, the buffer would let one client that stops reading hold several MiB of the host's memory.
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, 512<<10)
		})
	}}
	conn, err := dialer.DialTCP(ctx, "tcp4", netip.AddrPort{}, target)
	if failed, ok := errors.AsType[*net.OpError](err); ok {
		return nil, failed.Err // without the guest's address, which tells a user nothing
	}
	return conn, err
}
