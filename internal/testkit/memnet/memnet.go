// Package memnet serves HTTP over connections in memory, on which a fake clock can wait. It is for tests only.
package memnet

import (
	"bytes"
	"cmp"
	"context"
	"log"
	"net"
	"net/http"
	"sync"
	"syscall"

	"google.golang.org/grpc/test/bufconn"
)

// Server is an HTTP server without a socket.
type Server struct {
	listener *bufconn.Listener
	http     *http.Server
	mu       sync.Mutex
	conns    []net.Conn
}

// Serve answers until Close.
func Serve(h http.Handler) *Server {
	s := &Server{listener: bufconn.Listen(16 << 10), http: &http.Server{Handler: h, ErrorLog: log.New(panicsOnly{}, "", 0)}}
	go func() { _ = s.http.Serve(s.listener) }()
	return s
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
	conn, err := s.listener.DialContext(ctx)
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), error(syscall.ECONNREFUSED))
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
