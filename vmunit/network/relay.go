package network

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"agentenv/internal/inside"
)

// The relay's ports on the gateway. Each name server has one, from relayDNS on.
const (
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

// relay forwards a guest's connections to the domains that it may reach. It takes the name from the guest's first bytes and resolves it
// itself, ignoring the address that the guest dialled. It connects from inside the slot's namespace, so the host's rules apply as to the guest.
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
	// These are set once the destination is known, and guarded by relay.mu.
	name    string
	address netip.Addr
}

// listen opens the ports that a policy needs. They stay open, and refuse whatever a later one does not allow.
func (r *relay) listen(h *Host, ns *Namespace, e Egress) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(e.Domains) == 0 || r.closed {
		return nil
	}
	if r.listeners == nil {
		r.host = h
		r.ns = ns
		r.listeners = map[uint16][]io.Closer{}
		r.flows = map[*flow]bool{}
	}
	return ns.run(func() error {
		err := errors.Join(r.openLocked(relayHTTP, r.serveWeb(80, hostOfRequest), nil), r.openLocked(relayTLS, r.serveWeb(443, hostOfHello), nil))
		for i := range h.nameServers(e) {
			err = errors.Join(err, r.openLocked(relayDNS+uint16(i), r.serveTCPQueries(i), r.serveUDPQueries(i)))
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
			defer abortWith(ctx, conn)()
			serve(ctx, f, conn)
		})
		if !started {
			abort(conn)
		}
	}
}

// abort resets a connection, which would otherwise keep the namespace alive while it tried to finish.
func abort(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}

func abortWith(ctx context.Context, conn net.Conn) (stop func() bool) {
	return context.AfterFunc(ctx, func() { abort(conn) })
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

// setPolicy replaces the policy, and cuts the connections that the new one allows neither by name nor by address.
func (r *relay) setPolicy(e Egress) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.policy = e
	for f := range r.flows {
		if f.name != "" && !e.allowsName(f.name) && !inside.Within(e.Allow, f.address) && inside.Within(e.denied(), f.address) {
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

// setDestination records where a flow goes, and reports whether the current policy still allows that name.
func (r *relay) setDestination(f *flow, name string, address netip.Addr) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	f.name = name
	f.address = address
	return r.policy.allowsName(name)
}

func (r *relay) dial(ctx context.Context, network string, target netip.AddrPort) (conn net.Conn, err error) {
	if network != "udp" {
		ctx, cancel := context.WithTimeout(ctx, relayTimeout/3)
		defer cancel()
		return r.ns.connect(ctx, target)
	}
	err = r.ns.run(func() (err error) {
		conn, err = net.DialUDP("udp4", nil, net.UDPAddrFromAddrPort(target))
		return err
	})
	return conn, err
}

// dialName connects to the first of a name's addresses that is open to guests and answers. It returns nil if there is none.
func (r *relay) dialName(ctx context.Context, f *flow, name string, port uint16) net.Conn {
	ctx, cancel := context.WithTimeout(ctx, relayTimeout)
	defer cancel()
	var addresses []netip.Addr
	for _, server := range r.host.Resolvers {
		resolver := net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return r.dial(ctx, network, netip.AddrPortFrom(server, 53))
		}}
		asking, cancel := context.WithTimeout(ctx, relayTimeout/3)
		addresses, _ = resolver.LookupNetIP(asking, "ip4", canonical(name)+".")
		cancel()
		if addresses != nil {
			break
		}
	}
	for _, address := range slices.DeleteFunc(addresses, func(a netip.Addr) bool { return inside.Within(r.host.closed, a) }) {
		address = address.Unmap()
		if r.setDestination(f, name, address) && ctx.Err() == nil {
			if conn, err := r.dial(ctx, "tcp", netip.AddrPortFrom(address, port)); err == nil {
				return conn
			}
		}
	}
	return nil
}

func (r *relay) serveWeb(port uint16, hostOf func(io.Reader) string) serveConn {
	return func(ctx context.Context, f *flow, guest *net.TCPConn) {
		_ = guest.SetReadDeadline(time.Now().Add(relayTimeout))
		name, read := peek(guest, hostOf)
		_ = guest.SetReadDeadline(time.Time{})
		var upstream net.Conn
		if r.current().allowsName(name) {
			upstream = r.dialName(ctx, f, name, port)
		}
		if upstream == nil {
			abort(guest)
			return
		}
		defer upstream.Close()
		defer abortWith(ctx, upstream)()
		if _, err := upstream.Write(read); err != nil {
			return
		}
		var both sync.WaitGroup
		both.Go(func() { forward(guest, upstream.(*net.TCPConn)) })
		both.Go(func() { forward(upstream.(*net.TCPConn), guest) })
		both.Wait()
	}
}

// forward copies one direction of a connection. It passes on an orderly end, and resets both sides after a failure.
func forward(to, from *net.TCPConn) {
	if _, err := io.Copy(to, from); err != nil || to.CloseWrite() != nil {
		abort(to)
		abort(from)
	}
}
