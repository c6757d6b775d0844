package agent

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"sync"
)

// hostOnly refuses callers inside the guest, any of whom could otherwise run commands as root.
type hostOnly struct {
	net.Listener
	host netip.Addr
}

func (l hostOnly) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if remote, ok := conn.RemoteAddr().(*net.TCPAddr); ok && remote.AddrPort().Addr().Unmap() == l.host {
			return conn, nil
		}
		reset(conn)
	}
}

// reset closes a connection at once, dropping what it has not sent.
func reset(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}

// peers are the open connections. After a restore, all but the one that wakes the guest are dead, and
// a process whose output waits on one of them would block forever.
type peers struct {
	mu   sync.Mutex
	open map[net.Conn]context.CancelFunc
}

type connKey struct{}

func (p *peers) add(ctx context.Context, conn net.Conn) context.Context {
	ctx, cancel := context.WithCancel(context.WithValue(ctx, connKey{}, conn))
	p.mu.Lock()
	defer p.mu.Unlock()
	p.open[conn] = cancel
	return ctx
}

// changed forgets closed connections. A hijacked one stays until its handler reports it closed.
func (p *peers) changed(conn net.Conn, state http.ConnState) {
	if state != http.StateClosed {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if cancel := p.open[conn]; cancel != nil {
		cancel()
		delete(p.open, conn)
	}
}

// dropOthers ends every connection, and its requests, but the one that ctx belongs to.
func (p *peers) dropOthers(ctx context.Context) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for conn, cancel := range p.open {
		if conn != ctx.Value(connKey{}) {
			// Reset first, or a cancelled handler could still send an error to the client.
			reset(conn)
			cancel()
			delete(p.open, conn)
		}
	}
}
