// Package inside recognises internal addresses: those that are not on the internet, and that neither guests nor API callers may make the host reach.
package inside

import (
	"net"
	"net/netip"
	"slices"
)

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

// IPv4 has the private, shared, loopback, link-local and reserved ranges, and the public address at which Azure serves its own hosts.
var IPv4 = prefixes("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "168.63.129.16/32", "169.254.0.0/16",
	"172.16.0.0/12", "192.0.0.0/24", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3")

var (
	globalIPv6 = netip.MustParsePrefix("2000::/3")
	// Addresses in these ranges embed an IPv4 address: Teredo, 6to4 and NAT64.
	tunnels = prefixes("2001::/32", "2002::/16")
	nat64   = netip.MustParsePrefix("64:ff9b::/96")
)

// Within reports whether any of the ranges has an address.
func Within(ranges []netip.Prefix, a netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(a.Unmap().WithZone("")) })
}

// IsInternal reports whether an address is in a range that is not the internet.
func IsInternal(a netip.Addr) bool {
	a = a.Unmap()
	if nat64.Contains(a) {
		a, _ = netip.AddrFromSlice(a.AsSlice()[12:])
	}
	if a.Is4() {
		return Within(IPv4, a)
	}
	return !globalIPv6.Contains(a) || Within(tunnels, a)
}

// IsLocal reports whether an address is this host's. It sends nothing: for a local destination, the kernel picks that same address as the source.
func IsLocal(a netip.Addr) bool {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(a, 9)))
	if err != nil {
		return false
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap() == a.Unmap()
}

// Without returns the parts of IPv4 ranges that none of the holes covers.
func Without(ranges, holes []netip.Prefix) (rest []netip.Prefix) {
	for _, p := range ranges {
		if !slices.ContainsFunc(holes, p.Overlaps) {
			rest = append(rest, p)
		} else if !slices.ContainsFunc(holes, func(hole netip.Prefix) bool { return hole.Overlaps(p) && hole.Bits() <= p.Bits() }) {
			upper := p.Addr().As4()
			upper[p.Bits()/8] |= 0x80 >> (p.Bits() % 8)
			halves := []netip.Prefix{netip.PrefixFrom(p.Addr(), p.Bits()+1), netip.PrefixFrom(netip.AddrFrom4(upper), p.Bits()+1)}
			rest = append(rest, Without(halves, holes)...)
		}
	}
	return rest
}
