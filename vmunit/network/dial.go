package network

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// firstSYNTimeout is how long a guest gets to answer the first SYN. The kernel would wait a whole second before it repeats one.
var firstSYNTimeout = 100 * time.Millisecond

// Dial connects to a port of the guest from inside the namespace. The host has no route there,
// so no other process on it can reach a guest around the proxy.
func (ns *Namespace) Dial(ctx context.Context, port int) (net.Conn, error) {
	timeout, tapCheckDelay := firstSYNTimeout, time.Millisecond
	for {
		conn, err := ns.attempt(ctx, port, timeout, tapCheckDelay)
		switch {
		case err == nil:
			return conn, nil
		case ctx.Err() != nil:
			return nil, context.Cause(ctx)
		case errors.Is(err, context.Canceled):
			tapCheckDelay *= 2
		case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
			timeout = min(2*timeout, 2*time.Second)
		default:
			return nil, fmt.Errorf("connect to port %d of the guest: %w", port, err)
		}
	}
}

// attempt sends one SYN, and waits up to timeout. A tap drops all packets until a moment after the VMM has opened it, so
// the attempt is canceled early if the VMM has read none after tapCheckDelay. A guest that is merely slow gets the whole timeout.
func (ns *Namespace) attempt(ctx context.Context, port int, timeout, tapCheckDelay time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if !ns.reached.Load() {
		timer := time.AfterFunc(tapCheckDelay, func() {
			if read, known := ns.packetsRead(); known && read == 0 {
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

// PacketsRead counts the packets that the VMM has read from the tap. It is 0 if the kernel does not tell.
func (ns *Namespace) PacketsRead() uint64 {
	count, _ := ns.packetsRead()
	return count
}

// packetsRead looks in /proc, because netlink would wait for the lock that every new link of the host takes.
func (ns *Namespace) packetsRead() (count uint64, known bool) {
	var links []byte
	_ = ns.run(func() (err error) {
		links, err = os.ReadFile("/proc/thread-self/net/dev")
		return err
	})
	const packetsSent = 9
	_, line, _ := strings.Cut(string(links), TapName+":")
	counters := strings.Fields(line)
	if len(counters) <= packetsSent {
		return 0, false
	}
	count, err := strconv.ParseUint(counters[packetsSent], 10, 64)
	return count, err == nil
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
			// Fix the buffer's size. Otherwise the kernel grows it, and one client that stops reading holds several MiB of the host's memory.
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, 512<<10)
		})
	}}
	conn, err := dialer.DialTCP(ctx, "tcp4", netip.AddrPort{}, target)
	if failed, ok := errors.AsType[*net.OpError](err); ok {
		return nil, failed.Err // without the guest's address, which tells a user nothing
	}
	return conn, err
}
