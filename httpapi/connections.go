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
	// maxStrangers bounds the connections that have shown no key or token. Each can hold a header's worth of memory.
	maxStrangers = 2048
	// strangerGrace is how long one is safe from being closed for a newer one.
	strangerGrace = time.Second
)

// Door bounds the connections of the public listeners. To make room it closes those that have been waiting longest, strangers first,
// and never one on which a request has been let in and is under way.
type Door struct {
	Max int

	mu              sync.Mutex
	open            int
	strangers, idle list.List // of *visitor, the oldest first
}

type visitor struct {
	*net.TCPConn
	door *Door
	// These are guarded by door.mu.
	queue          *list.List
	place          *list.Element
	since          time.Time
	requests       int
	proven, closed bool
}

// Guard returns a listener whose connections count, if they are TCP.
func (d *Door) Guard(l net.Listener) net.Listener { return guarded{l, d} }

type guarded struct {
	net.Listener
	door *Door
}

func (g guarded) Accept() (net.Conn, error) {
	for {
		conn, err := g.Listener.Accept()
		tcp, isTCP := conn.(*net.TCPConn)
		if !isTCP {
			return conn, err
		}
		if v := g.door.admit(tcp); v != nil {
			return v, nil
		}
		_ = conn.Close()
	}
}

// admit returns nil if every connection is busy.
func (d *Door) admit(conn *net.TCPConn) *visitor {
	d.mu.Lock()
	defer d.mu.Unlock()
	for d.strangers.Len() >= maxStrangers || d.open >= d.Max {
		oldest := d.strangers.Front()
		if oldest == nil || d.strangers.Len() < maxStrangers && d.idle.Len() > 0 && time.Since(oldest.Value.(*visitor).since) < strangerGrace {
			oldest = d.idle.Front()
		}
		if oldest == nil {
			return nil
		}
		if v := oldest.Value.(*visitor); v.proven || time.Since(v.since) >= strangerGrace {
			_ = v.closeLocked()
			continue
		}
		// Meanwhile the kernel queues the rest.
		d.mu.Unlock()
		time.Sleep(strangerGrace / 100)
		d.mu.Lock()
	}
	v := &visitor{TCPConn: conn, door: d}
	d.open++
	v.requeueLocked()
	return v
}

func (v *visitor) requeueLocked() {
	if v.queue != nil {
		v.queue.Remove(v.place)
	}
	if v.queue = nil; v.closed || v.requests > 0 {
		return
	}
	if v.queue = &v.door.strangers; v.proven {
		v.queue = &v.door.idle
	}
	v.place, v.since = v.queue.PushBack(v), time.Now()
}

func (v *visitor) closeLocked() error {
	if !v.closed {
		v.closed, v.door.open = true, v.door.open-1
		v.requeueLocked()
	}
	return v.TCPConn.Close()
}

func (v *visitor) Close() error {
	v.door.mu.Lock()
	defer v.door.mu.Unlock()
	return v.closeLocked()
}

type visitorKey struct{}

// WithConnection is for http.Server's ConnContext.
func WithConnection(ctx context.Context, conn net.Conn) context.Context {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	return context.WithValue(ctx, visitorKey{}, conn)
}

// keepOpen protects a request's connection until done is called. proven says that the request has shown a secret.
func keepOpen(ctx context.Context, proven bool) (done func()) {
	v, ok := ctx.Value(visitorKey{}).(*visitor)
	if !ok {
		return func() {}
	}
	count := func(n int) {
		v.door.mu.Lock()
		defer v.door.mu.Unlock()
		v.requests, v.proven = v.requests+n, v.proven || proven
		v.requeueLocked()
	}
	count(1)
	return func() { count(-1) }
}
