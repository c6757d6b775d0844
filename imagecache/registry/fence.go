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

// fence makes the transport for hosts that callers name. It judges each address as it is dialled, so no answer from DNS gets round it.
func (c *Client) fence() {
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
	return !inside.Within(c.ranges, a) && (inside.Range(a) || inside.Own(a))
}

// send trusts a registry that the operator has listed with where it redirects to.
func (c *Client) send(registry string, req *http.Request) (*http.Response, error) {
	if lists(c.config.Internal, registry) || lists(c.config.Internal, req.URL.Host) {
		return c.base.RoundTrip(req)
	}
	if proxy, _ := c.base.Proxy(req); proxy == nil {
		return c.public.RoundTrip(req)
	}
	// A proxy resolves the name again, and has the last word.
	addresses, _ := net.DefaultResolver.LookupNetIP(req.Context(), "ip", req.URL.Hostname())
	if slices.ContainsFunc(addresses, c.forbids) {
		return nil, errInternal
	}
	return c.base.RoundTrip(req)
}
