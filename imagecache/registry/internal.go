package registry

import (
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"agentenv/internal/inside"
	"agentenv/internal/localrpc"
)

var errInternal = localrpc.Invalid("it is an internal address; to allow it, list its host in registries.internal")

// restrictToPublic makes the transport for the hosts that users name, which refuses internal addresses.
// It checks each address as it is dialled, so no DNS answer gets round it.
func (c *Client) restrictToPublic() {
	c.config.Internal = slices.Concat(c.config.Internal, c.config.PlainHTTP)
	for _, places := range c.config.Mirrors {
		for _, place := range places {
			host, _, _ := strings.Cut(place, "/")
			c.config.Internal = append(c.config.Internal, host)
		}
	}
	for _, listed := range c.config.Internal {
		if p, err := netip.ParsePrefix(listed); err == nil {
			c.ranges = append(c.ranges, p)
		}
	}
	c.public = c.base.Clone()
	c.public.DialContext = (&net.Dialer{Control: func(_, address string, _ syscall.RawConn) error {
		target, err := netip.ParseAddrPort(address)
		if err != nil || c.forbids(target.Addr()) {
			return errInternal
		}
		return nil
	}}).DialContext
}

func (c *Client) forbids(a netip.Addr) bool {
	return !inside.Within(c.ranges, a) && (inside.IsInternal(a) || inside.IsLocal(a))
}

// send picks the transport for a request. A registry that the operator has listed may redirect to any address.
func (c *Client) send(registry string, req *http.Request) (*http.Response, error) {
	if lists(c.config.Internal, registry) || lists(c.config.Internal, req.URL.Host) {
		return c.base.RoundTrip(req)
	}
	if proxy, _ := c.base.Proxy(req); proxy == nil {
		return c.public.RoundTrip(req)
	}
	// Through a proxy only the name's present addresses can be checked, since the proxy resolves it again.
	addresses, _ := net.DefaultResolver.LookupNetIP(req.Context(), "ip", req.URL.Hostname())
	if slices.ContainsFunc(addresses, c.forbids) {
		return nil, errInternal
	}
	return c.base.RoundTrip(req)
}
