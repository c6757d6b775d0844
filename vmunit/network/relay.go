package network

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"agentenv/internal/pipe"
)

// The relay's ports on the gateway. Each name server has one, from relayDNS on.
const (
	relayTCP  uint16 = 10001
	relayHTTP uint16 = 10080
	relayTLS  uint16 = 10443
	relayDNS  uint16 = 10053
)

const (
	// Connections and queries in a relay at once: of one guest, and of all.
	maxFlows, maxAllFlows = 512, 32768
	// relayTimeout bounds the wait for a guest's first bytes, for a name server and for a connection.
	relayTimeout = 15 * time.Second
)

// relay carries the connections that the kernel cannot: those to allowed domains, to names with a rule, and through a proxy.
// It connects from inside the slot's namespace, so the host's rules apply as to the guest.
type relay struct {
	host *Host
	ns   *Namespace

	mu        sync.Mutex
	policy    Egress
	listeners map[uint16][]io.Closer
	flows     map[*flow]bool
	closed    bool
}

// flow is one connection or DNS query in a relay.
type flow struct {
	cancel context.CancelFunc
	// route is set once the destination is known, and guarded by relay.mu.
	route *route
}

// listen opens the ports that a policy needs. They stay open, and refuse whatever a later one does not allow.
func (r *relay) listen(h *Host, ns *Namespace, e Egress) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !e.relays() || r.closed {
		return nil
	}
	if r.listeners == nil {
		r.host = h
		r.ns = ns
		r.listeners = map[uint16][]io.Closer{}
		r.flows = map[*flow]bool{}
	}
	return ns.run(func() error {
		err := errors.Join(r.openLocked(relayHTTP, r.serveTCP(httpPort), nil), r.openLocked(relayTLS, r.serveTCP(httpsPort), nil))
		if e.Proxy != nil {
			err = errors.Join(err, r.openLocked(relayTCP, r.serveTCP(0), nil))
		}
		for i := range h.nameServers(e) {
			if len(e.Domains) > 0 {
				err = errors.Join(err, r.openLocked(relayDNS+uint16(i), r.serveTCPQueries(i), r.serveUDPQueries(i)))
			}
		}
		return err
	})
}

type serveConn func(context.Context, *flow, *net.TCPConn)

func (r *relay) openLocked(port uint16, serve serveConn, packets func(*net.UDPConn)) error {
	if r.listeners[port] != nil {
		return nil
	}
	address := netip.AddrPortFrom(Gateway, port)
	l, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(address))
	if err != nil {
		return fmt.Errorf("open the relay: %w", err)
	}
	opened := []io.Closer{l}
	if packets != nil {
		socket, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(address))
		if err != nil {
			return errors.Join(fmt.Errorf("open the relay: %w", err), l.Close())
		}
		opened = append(opened, socket)
		go packets(socket)
	}
	r.listeners[port] = opened
	go r.accept(l, serve)
	return nil
}

func (r *relay) accept(l *net.TCPListener, serve serveConn) {
	for {
		conn, err := l.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(100 * time.Millisecond) // out of descriptors
			continue
		}
		started := r.start(func(ctx context.Context, f *flow) {
			defer conn.Close()
			defer pipe.AbortWith(ctx, conn)()
			serve(ctx, f, conn)
		})
		if !started {
			pipe.Abort(conn)
		}
	}
}

// start runs work in the background if there is room for it.
func (r *relay) start(work func(context.Context, *flow)) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed || len(r.flows) >= maxFlows || r.host.relayed.Load() >= maxAllFlows {
		return false
	}
	ctx, cancel := context.WithCancel(context.Background())
	f := &flow{cancel: cancel}
	r.flows[f] = true
	r.host.relayed.Add(1)
	go func() {
		work(ctx, f)
		cancel()
		r.host.relayed.Add(-1)
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.flows, f)
	}()
	return true
}

func (r *relay) current() Egress {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.policy
}

// setPolicy replaces the policy, and cuts the connections that the new one would not make.
func (r *relay) setPolicy(e Egress) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.policy = e
	for f := range r.flows {
		if f.route != nil && !f.route.fits(e) {
			f.cancel()
		}
	}
}

func (r *relay) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	for f := range r.flows {
		f.cancel()
	}
	for _, opened := range r.listeners {
		for _, l := range opened {
			_ = l.Close()
		}
	}
}
