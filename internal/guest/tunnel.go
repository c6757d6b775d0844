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
	conn, err := dial(ctx, ControlPort)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	answer := make([]byte, len(TunnelOpen))
	if _, err = fmt.Fprintf(conn, "POST %s?port=%d HTTP/1.1\r\nHost: guest\r\n\r\n", CallTunnel, port); err == nil {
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
