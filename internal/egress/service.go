// Package egress adds the headers of a sandbox's rules to its HTTPS requests. That takes parsing what a guest sends,
// so it happens in the egress service, which has no privileges, no files and no network of its own. The broker in the
// API service gives it each connection, the connections to that one's upstream, and the headers for each request.
package egress

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"time"

	"agentenv/internal/localrpc"
	"agentenv/internal/pipe"
)

const (
	handshakeTimeout = 30 * time.Second
	idleTimeout      = 10 * time.Minute
	maxHeaderBytes   = 256 << 10
	// maxRequests bounds those that one sandbox has under way, each of which takes memory here.
	maxRequests = 1024
)

// quiet drops the errors that any guest or upstream can cause. They could also quote a header.
var quiet = log.New(io.Discard, "", 0)

// Service is the egress service.
type Service struct {
	dialBroker func(context.Context) (net.Conn, error)
	broker     *localrpc.Client

	mu sync.Mutex
	// pool has the system's CAs and those of roots.
	roots    string
	pool     *x509.CertPool
	underWay map[string]int // by sandbox
}

// NewService takes the function that connects to the broker.
func NewService(dialBroker func(context.Context) (net.Conn, error)) *Service {
	return &Service{dialBroker: dialBroker, broker: localrpc.NewClientOver("API service", dialBroker), underWay: map[string]int{}}
}

// Handler takes the broker's connections.
func (s *Service) Handler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("POST "+callOpen, pipe.Serve(func(_ context.Context, o opening) (func(net.Conn), error) {
		certificate, err := tls.X509KeyPair(o.Certificate, o.Certificate)
		return func(guest net.Conn) { s.serve(o, certificate, guest) }, err
	}))
	return mux
}

func (s *Service) trusted(roots string) *x509.CertPool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pool == nil || s.roots != roots {
		var err error
		if s.pool, err = x509.SystemCertPool(); err != nil {
			s.pool = x509.NewCertPool()
		}
		s.pool.AppendCertsFromPEM([]byte(roots))
		s.roots = roots
	}
	return s.pool
}

// count adds to a sandbox's requests, and returns their number.
func (s *Service) count(sandbox string, more int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.underWay[sandbox] += more; s.underWay[sandbox] == 0 {
		delete(s.underWay, sandbox)
	}
	return s.underWay[sandbox]
}

// serve returns when the guest's connection has been closed. No two of those share a connection to an upstream.
func (s *Service) serve(o opening, certificate tls.Certificate, guest net.Conn) {
	transport := &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			conn, err := s.dialBroker(ctx)
			if err != nil {
				return nil, err
			}
			return conn, pipe.Upgrade(ctx, conn, callDial, nil, o.Ticket)
		},
		TLSClientConfig:   &tls.Config{ServerName: o.Name, RootCAs: s.trusted(o.Roots), MinVersion: tls.VersionTLS12},
		ForceAttemptHTTP2: true, DisableCompression: true, TLSHandshakeTimeout: handshakeTimeout, ExpectContinueTimeout: time.Second,
		MaxResponseHeaderBytes: maxHeaderBytes, MaxIdleConnsPerHost: 16, IdleConnTimeout: idleTimeout,
		HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: 1 << 20},
	}
	defer transport.CloseIdleConnections()
	l := &oneConn{closed: make(chan struct{})}
	l.next = tls.Server(watchedConn{guest, l}, &tls.Config{
		Certificates: []tls.Certificate{certificate}, NextProtos: []string{"h2", "http/1.1"}, MinVersion: tls.VersionTLS12, SessionTicketsDisabled: true,
	})
	server := &http.Server{
		Handler: &forwarder{s, o, transport}, ErrorLog: quiet, DisableGeneralOptionsHandler: true,
		ReadHeaderTimeout: handshakeTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderBytes,
		HTTP2: &http.HTTP2Config{MaxConcurrentStreams: 128, MaxReadFrameSize: 64 << 10},
	}
	_ = server.Serve(l) // it ends with the listener
}

// oneConn is a listener with a single connection, and closes with that.
type oneConn struct {
	next   net.Conn
	once   sync.Once
	closed chan struct{}
}

func (l *oneConn) Addr() net.Addr { return &net.UnixAddr{} }
func (l *oneConn) Close() error   { l.once.Do(func() { close(l.closed) }); return nil }

func (l *oneConn) Accept() (conn net.Conn, err error) {
	if conn, l.next = l.next, nil; conn != nil {
		return conn, nil
	}
	<-l.closed
	return nil, net.ErrClosed
}

type watchedConn struct {
	net.Conn
	listener *oneConn
}

func (c watchedConn) Close() error { return errors.Join(c.Conn.Close(), c.listener.Close()) }
