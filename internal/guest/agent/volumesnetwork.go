package agent

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// rpcbindSocket is where the kernel first looks for the local rpcbind.
	rpcbindSocket = "@/run/rpcbind.sock"
	rpcbindPort   = 111
)

// refuseLocks prepares for a mount on which every lock fails at once. Call done after the mount.
//
// A fork would leave two sandboxes holding one lock, so the host offers none. But the option nolock has the kernel grant
// locks by itself, which exclude no other sandbox. Without it the kernel starts its lock manager, which must
// register with an rpcbind, and which then refuses each lock with ENOLCK because the guest has no statd.
func refuseLocks(gateway netip.Addr) (done func(), err error) {
	// A query for a lock needs no statd, and would ask the host's rpcbind for ever. This route gives it an error that is final.
	rule := netlink.NewRule()
	rule.Priority, rule.Type = rpcbindPort, unix.FR_ACT_BLACKHOLE
	rule.Dst = &net.IPNet{IP: gateway.AsSlice(), Mask: net.CIDRMask(32, 32)}
	rule.Dport = netlink.NewRulePortRange(rpcbindPort, rpcbindPort)
	if err := netlink.RuleAdd(rule); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, fmt.Errorf("add a routing rule: %w", err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	l, err := new(net.ListenConfig).Listen(ctx, "unix", rpcbindSocket)
	if errors.Is(err, unix.EADDRINUSE) { // the sandbox runs a real one
		return cancel, nil
	} else if err != nil {
		cancel()
		return nil, err
	}
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			context.AfterFunc(ctx, func() { _ = conn.Close() })
			go agreeToAll(conn)
		}
	}()
	return func() { cancel(); _ = l.Close() }, nil
}

// agreeToAll answers each RPC with "true", which is all that a registration needs.
func agreeToAll(conn io.ReadWriter) {
	const lastFragment = 1 << 31
	for {
		var call struct{ Length, Number uint32 }
		if binary.Read(conn, binary.BigEndian, &call) != nil {
			return
		}
		if _, err := io.CopyN(io.Discard, conn, int64(call.Length&^lastFragment)-4); err != nil {
			return
		}
		// A reply, accepted, without a verifier, successful, and true.
		if binary.Write(conn, binary.BigEndian, []uint32{lastFragment | 28, call.Number, 1, 0, 0, 0, 0, 1}) != nil {
			return
		}
	}
}

// destroySocket resets a TCP connection that belongs to the kernel.
func destroySocket(id netlink.SocketID) error {
	err := netlink.SocketDestroy(&net.TCPAddr{IP: id.Source, Port: int(id.SourcePort)}, &net.TCPAddr{IP: id.Destination, Port: int(id.DestinationPort)})
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}
