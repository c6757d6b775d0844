package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
)

// DialLoopback connects, through the agent, to a port on the guest's loopback.
func DialLoopback(ctx context.Context, dial Dialer, port int) (net.Conn, error) {
	return openTunnel(ctx, dial, CallTunnel, port)
}

func openTunnel(ctx context.Context, dial Dialer, call string, port int) (net.Conn, error) {
	conn, err := dial(ctx, ControlPort)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	answer := make([]byte, len(TunnelOpen))
	if _, err = fmt.Fprintf(conn, "POST %s?port=%d HTTP/1.1\r\nHost: guest\r\n\r\n", call, port); err == nil {
		_, err = io.ReadFull(conn, answer)
	}
	if !stop() {
		return nil, context.Cause(ctx)
	}
	if err == nil && string(answer) != TunnelOpen {
		err = syscall.ECONNREFUSED
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// Listen returns a listener for the connections that the guest makes to a port on its own loopback.
// The host fetches each one, so the guest still has no way to reach the host. Accept fails once the VM has ended.
func (c *Client) Listen(ctx context.Context, port int) (net.Listener, error) {
	if err := c.call(ctx, CallListen, port); err != nil {
		return nil, err
	}
	life, cancel := context.WithCancel(context.WithoutCancel(ctx))
	return &listener{life: life, cancel: cancel, dial: c.dial, port: port}, nil
}

type listener struct {
	life   context.Context
	cancel context.CancelFunc
	dial   Dialer
	port   int
}

func (l *listener) Accept() (net.Conn, error) { return openTunnel(l.life, l.dial, CallAccept, l.port) }
func (l *listener) Addr() net.Addr            { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: l.port} }

func (l *listener) Close() error {
	l.cancel()
	return nil
}
