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
	listener *listener
	http     *http.Server
	mu       sync.Mutex
	conns    []net.Conn
}

// Serve answers until Close.
func Serve(h http.Handler) *Server {
	s := &Server{listener: &listener{dialed: make(chan net.Conn)}, http: &http.Server{Handler: h, ErrorLog: log.New(panicsOnly{}, "", 0)}}
	s.listener.open, s.listener.close = context.WithCancel(context.Background())
	go func() { _ = s.http.Serve(s.listener) }()
	return s
}

// listener accepts the ends of pipes. In gRPC's bufconn, a deadline that has been lifted can still end a read,
// and net/http sets and lifts one after each request.
type listener struct {
	dialed chan net.Conn
	open   context.Context
	close  context.CancelFunc
}

func (l *listener) Addr() net.Addr { return &net.UnixAddr{} }
func (l *listener) Close() error   { l.close(); return nil }

func (l *listener) Accept() (net.Conn, error) {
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
	conn, theirs := net.Pipe()
	select {
	case s.listener.dialed <- theirs:
	case <-s.listener.open.Done():
		return nil, syscall.ECONNREFUSED
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.conns = append(s.conns, conn)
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
		_ = s.listener.Close()
		_ = s.http.Close()
		s.Disconnect()
	}
}
