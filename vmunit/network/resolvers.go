package network

import (
	"net/netip"
	"os"
	"strings"
)

// HostResolvers returns the host's name servers that a guest's packets can be sent to.
// Those on loopback cannot, so behind systemd-resolved it returns the servers that the stub uses.
func HostResolvers() []netip.Addr {
	for _, path := range []string{"/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"} {
		content, _ := os.ReadFile(path)
		if found := parseResolvers(string(content)); len(found) > 0 {
			return found
		}
	}
	return nil
}

func parseResolvers(resolvConf string) []netip.Addr {
	var found []netip.Addr
	for line := range strings.Lines(resolvConf) {
		if f := strings.Fields(line); len(f) >= 2 && f[0] == "nameserver" && len(found) < len(Resolvers) {
			if a, err := netip.ParseAddr(f[1]); err == nil && a.Is4() && !a.IsLoopback() {
				found = append(found, a)
			}
		}
	}
	return found
}
