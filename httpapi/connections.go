package httpapi

import (
	"container/list"
	"context"
	"crypto/tls"
	"net"
	"sync"
	"time"
)

const (
	// maxAnonymous bounds the connections that have shown no key or token. Each can hold a header's worth of memory.
	maxAnonymous = 2048
	// anonymousGrace is how long one is safe from being closed for a newer one.
	anonymousGrace = time.Second
)

// ConnLimiter bounds the connections of the public listeners. To make room it closes those that have been waiting longest, anonymous ones first,
// and never one on which a request has been let in and is under way.
type ConnLimiter struct {
	Max int

	mu              sync.Mutex
	open            int
	anonymous, idle list.List // of *limitedConn, the oldest first
}

type limitedConn struct {
	*net.TCPConn
	limiter *ConnLimiter
	// These are limitedListener by limiter.mu.
	queue                 *list.List
	place                 *list.Element
	since                 time.Time
	requests              int
	authenticated, closed bool
}

// Limit returns a listener whose connections count, if they are TCP.
func (l *ConnLimiter) Limit(inner net.Listener) net.Listener { return limitedListener{inner, l} }

type limitedListener struct {
	net.Listener
	limiter *ConnLimiter
}

func (g limitedListener) Accept() (net.Conn, error) {
	for {
		conn, err := g.Listener.Accept()
		tcp, isTCP := conn.(*net.TCPConn)
		if !isTCP {
			return conn, err
		}
		if c := g.limiter.admit(tcp); c != nil {
			return c, nil
		}
		_ = conn.Close()
	}
}

// admit returns nil if every connection is busy.
func (l *ConnLimiter) admit(conn *net.TCPConn) *limitedConn {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.anonymous.Len() >= maxAnonymous || l.open >= l.Max {
		oldest := l.anonymous.Front()
		if oldest == nil || l.anonymous.Len() < maxAnonymous && l.idle.Len() > 0 && time.Since(oldest.Value.(*limitedConn).since) < anonymousGrace {
			oldest = l.idle.Front()
		}
		if oldest == nil {
			return nil
		}
		if c := oldest.Value.(*limitedConn); c.authenticated || time.Since(c.since) >= anonymousGrace {
			_ = c.closeLocked()
			continue
		}
		// Meanwhile the kernel queues the rest.
		l.mu.Unlock()
		time.Sleep(anonymousGrace / 100)
		l.mu.Lock()
	}
	c := &limitedConn{TCPConn: conn, limiter: l}
	l.open++
	c.requeueLocked()
	return c
}

func (c *limitedConn) requeueLocked() {
	if c.queue != nil {
		c.queue.Remove(c.place)
	}
	c.queue = nil
	if c.closed || c.requests > 0 {
		return
	}
	c.queue = &c.limiter.anonymous
	if c.authenticated {
		c.queue = &c.limiter.idle
	}
	c.place, c.since = c.queue.PushBack(c), time.Now()
}

func (c *limitedConn) closeLocked() error {
	if !c.closed {
		c.closed = true
		c.limiter.open--
		c.requeueLocked()
	}
	return c.TCPConn.Close()
}

func (c *limitedConn) Close() error {
	c.limiter.mu.Lock()
	defer c.limiter.mu.Unlock()
	return c.closeLocked()
}

type connKey struct{}

// WithConnection is for http.Server's ConnContext.
func WithConnection(ctx context.Context, conn net.Conn) context.Context {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	return context.WithValue(ctx, connKey{}, conn)
}

// keepOpen protects a request's connection until done is called. authenticated says that the request has shown a secret.
func keepOpen(ctx context.Context, authenticated bool) (done func()) {
	c, ok := ctx.Value(connKey{}).(*limitedConn)
	if !ok {
		return func() {}
	}
	count := func(n int) {
		c.limiter.mu.Lock()
		defer c.limiter.mu.Unlock()
		c.requests, c.authenticated = c.requests+n, c.authenticated || authenticated
		c.requeueLocked()
	}
	count(1)
	return func() { count(-1) }
}
