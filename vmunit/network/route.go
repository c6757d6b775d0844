package network

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/inside"
	"agentenv/internal/pipe"
)

const httpPort, httpsPort = 80, 443

var errDenied = errors.New("the sandbox's egress rules do not allow it")

// route is where a guest's connection goes.
type route struct {
	// name is an allowed domain, which the host or the proxy resolves, whatever address the guest has dialled.
	name string
	// address is invalid until name has been resolved here.
	address netip.Addr
	port    uint16
	proxy   *Proxy
}

func (to route) fits(policy Egress) bool {
	return (policy.allowsName(to.name) || policy.allowsAddress(to.address)) && reflect.DeepEqual(to.proxy, policy.Proxy)
}

// setRoute records where a flow goes, and reports whether the current policy still allows that.
func (r *relay) setRoute(f *flow, to route) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	f.route = &to
	return to.fits(r.policy)
}

// dialled returns the destination of a connection before it was diverted, or an invalid one.
func dialled(conn *net.TCPConn) (target netip.AddrPort) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return target
	}
	_ = raw.Control(func(fd uintptr) {
		// The answer is a sockaddr_in. This is the one getter of the library whose buffer has that size.
		if answer, err := unix.GetsockoptIPv6Mreq(int(fd), unix.SOL_IP, unix.SO_ORIGINAL_DST); err == nil {
			target = netip.AddrPortFrom(netip.AddrFrom4([4]byte(answer.Multiaddr[4:8])), binary.BigEndian.Uint16(answer.Multiaddr[2:4]))
		}
	})
	return target
}

// nameOf reads a guest's first bytes if the policy depends on the name in them.
func nameOf(guest net.Conn, port uint16, policy Egress) (name string, read []byte) {
	_ = guest.SetReadDeadline(time.Now().Add(relayTimeout))
	defer guest.SetReadDeadline(time.Time{}) //nolint:errcheck // the next read fails too
	switch {
	case port == httpsPort && len(policy.Domains)+len(policy.Rules) > 0:
		name, read = peek(guest, hostOfHello)
	case port == httpPort && len(policy.Domains) > 0:
		name, read = peek(guest, hostOfRequest)
	}
	return ParseName(name), read
}

// serveTCP carries the connections that were meant for a port, or with 0 for any other.
func (r *relay) serveTCP(port uint16) serveConn {
	return func(ctx context.Context, f *flow, guest *net.TCPConn) {
		target := dialled(guest)
		name, read := nameOf(guest, port, r.current())
		policy := r.current()
		to := route{name: name, port: port, proxy: policy.Proxy}
		if !policy.allowsName(name) {
			to = route{address: target.Addr(), port: target.Port(), proxy: policy.Proxy}
		}
		_, hasRule := policy.ruleFor(name)
		switch {
		case to.name == "" && (!target.IsValid() || inside.Within(r.host.closed, to.address)), !r.setRoute(f, to):
			pipe.Abort(guest)
		case !hasRule || port != httpsPort:
			r.carry(ctx, f, to, guest, read)
		case policy.Exit != nil:
			policy.Exit.Intercept(ctx, Interception{
				Name: name, Guest: guest, Hello: read,
				Dial:    func(ctx context.Context) (net.Conn, error) { return r.dialRoute(ctx, f, to) },
				Headers: func() map[string]string { headers, _ := r.current().ruleFor(name); return headers },
			})
		}
	}
}

func (r *relay) carry(ctx context.Context, f *flow, to route, guest net.Conn, read []byte) {
	upstream, err := r.dialRoute(ctx, f, to)
	if err != nil {
		pipe.Abort(guest)
		return
	}
	defer pipe.AbortWith(ctx, upstream)()
	_, _ = upstream.Write(read) // after a failure, the rest fails too
	pipe.Join(ctx, guest, upstream)
}

func (r *relay) dialRoute(ctx context.Context, f *flow, to route) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, relayTimeout)
	defer cancel()
	switch {
	case to.proxy != nil:
		return r.dialThroughProxy(ctx, to)
	case to.name == "":
		return r.ns.connect(ctx, netip.AddrPortFrom(to.address, to.port))
	}
	return r.dialHost(ctx, to.name, to.port, func(address netip.Addr) bool {
		to.address = address
		return r.setRoute(f, to)
	})
}

type dialFunc func(ctx context.Context, network string, target netip.AddrPort) (net.Conn, error)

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

// dialHost connects to the first of a host's addresses that is open to guests, is allowed and answers.
func (r *relay) dialHost(ctx context.Context, host string, port uint16, allowed func(netip.Addr) bool) (conn net.Conn, err error) {
	addresses, err := r.host.resolve(ctx, host, r.dial)
	for _, address := range addresses {
		if !allowed(address) {
			return nil, errDenied
		}
		if conn, err = r.dial(ctx, "tcp", netip.AddrPortFrom(address, port)); err == nil {
			break
		}
	}
	return conn, err
}

// resolve returns those addresses of a name, or of an address, that are open to guests. Having none is an error.
func (h *Host) resolve(ctx context.Context, host string, dial dialFunc) (addresses []netip.Addr, err error) {
	if address, err := netip.ParseAddr(host); err == nil {
		addresses = []netip.Addr{address}
	}
	for _, server := range h.Resolvers {
		if addresses != nil {
			break
		}
		resolver := net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return dial(ctx, network, netip.AddrPortFrom(server, 53))
		}}
		asking, cancel := context.WithTimeout(ctx, relayTimeout/3)
		addresses, _ = resolver.LookupNetIP(asking, "ip4", canonical(host)+".")
		cancel()
	}
	if addresses == nil {
		return nil, fmt.Errorf("no IPv4 address was found for %s", host)
	}
	for i := range addresses {
		addresses[i] = addresses[i].Unmap()
	}
	addresses = slices.DeleteFunc(addresses, func(a netip.Addr) bool { return !a.Is4() || inside.Within(h.closed, a) })
	if len(addresses) == 0 {
		return nil, fmt.Errorf("%s is an internal or IPv6 address, which sandboxes cannot reach; the setting network.open opens internal ranges", host)
	}
	return addresses, nil
}
