// Package memnet serves HTTP over connections in memory, on which a fake clock can wait. It is for tests only.
package memnet

import (
	"bytes"
	"context"
	"log"
	"net"
	"net/http"
	"sync"
	"syscall"
)

// Server is an HTTP server without a socket.
type Server struct {
	*Listener
	http *http.Server
}

// Serve answers until Close.
func Serve(h http.Handler) *Server {
	s := &Server{Listener: Listen(), http: &http.Server{Handler: h, ErrorLog: log.New(panicsOnly{}, "", 0)}}
	go func() { _ = s.http.Serve(s.Listener) }()
	return s
}

// Listener accepts the ends of pipes. In gRPC's bufconn, a deadline that has been lifted can still end a read,
// and net/http sets and lifts one after each request.
type Listener struct {
	dialed chan net.Conn
	open   context.Context
	close  context.CancelFunc

	mu    sync.Mutex
	conns []net.Conn
}

// Listen returns a listener that is open.
func Listen() *Listener {
	l := &Listener{dialed: make(chan net.Conn)}
	l.open, l.close = context.WithCancel(context.Background())
	return l
}

// Addr implements net.Listener.
func (l *Listener) Addr() net.Addr { return &net.UnixAddr{} }

// Close implements net.Listener.
func (l *Listener) Close() error { l.close(); return nil }

// Accept implements net.Listener.
func (l *Listener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.dialed:
		return conn, nil
	case <-l.open.Done():
		return nil, net.ErrClosed
	}
}

// panicsOnly ends the test if a handler has panicked, which the server would survive.
type panicsOnly struct{}

func (panicsOnly) Write(p []byte) (int, error) {
	if bytes.Contains(p, []byte("panic")) {
		panic(string(p))
	}
	return len(p), nil
}

// Dial connects to the server. A nil or closed one refuses.
func (s *Server) Dial(ctx context.Context) (net.Conn, error) {
	if s == nil {
		return nil, syscall.ECONNREFUSED
	}
	return s.Listener.Dial(ctx)
}

// Dial connects to the listener. A closed one refuses.
func (l *Listener) Dial(ctx context.Context) (net.Conn, error) {
	conn, theirs := net.Pipe()
	select {
	case l.dialed <- theirs:
	case <-l.open.Done():
		return nil, syscall.ECONNREFUSED
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conns = append(l.conns, conn)
	return conn, nil
}

// Client returns a client that sends every request to the server, each on a connection of its own.
func (s *Server) Client() *http.Client {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) { return s.Dial(ctx) }
	return &http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}
}

// Disconnect breaks the connections that are open.
func (s *Server) Disconnect() {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, conn := range s.conns {
		_ = conn.Close()
	}
	s.conns = nil
}

// Close also breaks the connections.
func (s *Server) Close() {
	if s != nil {
		_ = s.Listener.Close()
		_ = s.http.Close()
		s.Disconnect()
	}
}
