package agent

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"

	"github.com/vishvananda/netlink"

	"agentenv/internal/guest"
)

type network struct {
	address    netip.Prefix
	gateway    netip.Addr
	gatewayMAC net.HardwareAddr
	resolvers  []string
}

func networkFromParams() (n network, err error) {
	var errs [3]error
	n.address, errs[0] = netip.ParsePrefix(os.Getenv(guest.ParamAddress))
	n.gateway, errs[1] = netip.ParseAddr(os.Getenv(guest.ParamGateway))
	n.gatewayMAC, errs[2] = net.ParseMAC(os.Getenv(guest.ParamGatewayMAC))
	n.resolvers = strings.Split(os.Getenv(guest.ParamResolvers), ",")
	return n, errors.Join(errs[:]...)
}

func (n network) configure() error {
	// There is no IPv6 beyond the guest, and soliciting routers would only wake it.
	if err := os.WriteFile("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", []byte("1"), 0); err != nil {
		return err
	}
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	link, err := netlink.LinkByName("eth0")
	if err != nil {
		return fmt.Errorf("find eth0: %w", err)
	}
	index := link.Attrs().Index
	gateway := n.gateway.AsSlice()
	address := &net.IPNet{IP: n.address.Addr().AsSlice(), Mask: net.CIDRMask(n.address.Bits(), 32)}
	return errors.Join(
		netlink.LinkSetUp(loopback),
		netlink.AddrAdd(link, &netlink.Addr{IPNet: address}),
		netlink.LinkSetUp(link),
		// Set, not added: the host is already trying to connect, which may have made a dynamic entry.
		netlink.NeighSet(&netlink.Neigh{LinkIndex: index, State: netlink.NUD_PERMANENT, IP: gateway, HardwareAddr: n.gatewayMAC}),
		netlink.RouteAdd(&netlink.Route{LinkIndex: index, Gw: gateway}),
	)
}
