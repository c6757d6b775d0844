// Package pipe carries the raw bytes of one connection to another, also through an HTTP call.
package pipe

import (
	"context"
	"io"
	"net"
	"sync"
)

// Abort resets a connection. One that tried to finish in order would keep its network namespace alive meanwhile.
func Abort(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}

// AbortWith aborts a connection when ctx ends, unless stop is called first.
func AbortWith(ctx context.Context, conn net.Conn) (stop func() bool) {
	return context.AfterFunc(ctx, func() { Abort(conn) })
}

// Join copies both ways until both have ended, or ctx has, and then closes the connections.
func Join(ctx context.Context, a, b net.Conn) {
	for _, conn := range []net.Conn{a, b} {
		defer conn.Close()
		defer AbortWith(ctx, conn)()
	}
	var both sync.WaitGroup
	both.Go(func() { forward(a, b) })
	both.Go(func() { forward(b, a) })
	both.Wait()
}

// forward copies one direction. It passes on an orderly end, and resets both sides after a failure.
func forward(to, from net.Conn) {
	_, err := io.Copy(to, from)
	half, ok := to.(interface{ CloseWrite() error })
	if err != nil || !ok || half.CloseWrite() != nil {
		Abort(to)
		Abort(from)
	}
}
