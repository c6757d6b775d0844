// Package network gives each VM a tap in a namespace of its own, with NAT and DNS to the outside
// and no way to the host, private ranges or other VMs. All but rules by domain, header rules and proxies
// is done in the kernel, so it works while no process of ours runs.
package network

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/vishvananda/netlink"

	"agentenv/internal/inside"
)

// Every guest has the same view of its network, which is what lets a snapshot run in any slot.
const (
	TapName    = "tap0"
	GuestMAC   = "02:ae:00:00:00:02"
	GatewayMAC = "02:ae:00:00:00:01"

	uplinkName = "uplink"
	// hostPrefix starts the name of each slot's interface on the host.
	hostPrefix = "aenv"
)

// A guest reaches each of its volumes at a port of the gateway.
const (
	FirstVolumePort = 20490
	MaxVolumes      = 16
)

var (
	// Guest is the guest's address on the tap.
	Guest = netip.MustParsePrefix("169.254.77.2/30")
	// Gateway is the other end of the tap.
	Gateway = netip.MustParseAddr("169.254.77.1")
	// Resolvers are the name servers that a guest sees. They are translated to the host's.
	Resolvers = []netip.Addr{netip.MustParseAddr("169.254.77.53"), netip.MustParseAddr("169.254.77.54")}

	// The MAC addresses of the two ends of every link. They are set explicitly, since udev would replace one that the kernel has picked.
	hostMAC, uplinkMAC = net.HardwareAddr{2, 0xae, 0, 0, 1, 1}, net.HardwareAddr{2, 0xae, 0, 0, 1, 2}
)

// Config is the settings of a Host.
type Config struct {
	// Slots take two addresses each from Subnet.
	Subnet    netip.Prefix
	Resolvers []netip.Addr
	// Open has ranges that guests may reach though they are not on the internet. The host itself needs its exact address.
	Open []netip.Prefix
	// These limit each guest. MaxMbit applies to each direction. Zero is no limit.
	MaxMbit, MaxConnections int
	// MaxGuests is how many the table of connections is sized for.
	MaxGuests int
	// PassFirewall lets the guests' packets through iptables' policy for forwarding.
	PassFirewall bool
}

// Host is the host's side of all slots.
type Host struct {
	Config
	closed     []netip.Prefix // the ranges that no guest may reach
	isolatedNS *Namespace     // set if it is isolated
	// relayed counts the connections of all relays.
	relayed atomic.Int64

	mu   sync.Mutex
	used map[int]bool
	next int
}

// MaxLinks bounds the slots of a host, whatever the size of its subnet.
const MaxLinks = 4096

// NewHost turns on forwarding and sets our nftables table as a whole.
func NewHost(config Config) (*Host, error) {
	h := &Host{Config: config, used: map[int]bool{}}
	h.Subnet = h.Subnet.Masked()
	h.closed = append(inside.Without(inside.IPv4, h.Open), h.Subnet, netip.PrefixFrom(Gateway, 24))
	if err := h.setRules(); err != nil {
		return nil, fmt.Errorf("set the nftables rules (the kernel needs nf_tables with NAT): %w", err)
	}
	// After the rules, which load the module that has the table.
	if err := growConnectionTables(sysctlDir, h.MaxGuests, h.MaxConnections); err != nil {
		slog.Info("the kernel's table of connections stays too small for a full host; agentenv doctor has the remedy", "error", err)
	}
	if err := passFirewall(h.PassFirewall); err != nil {
		slog.Warn("cannot let the guests' packets through the host's firewall", "error", err)
	}
	return h, enableSysctl("ipv4/ip_forward")
}

// Isolated returns a Host whose links end in an empty namespace. It touches nothing of the host's, and so can be used beside a server.
func Isolated() (*Host, error) {
	isolatedNS, err := newNamespace()
	return &Host{isolatedNS: isolatedNS, Config: Config{Subnet: netip.MustParsePrefix("192.168.0.0/16")}, used: map[int]bool{}, next: MaxLinks / 2}, err
}

// Close frees what an isolated Host holds.
func (h *Host) Close() {
	if h.isolatedNS != nil {
		_ = h.isolatedNS.Close()
	}
}

// onHostSide calls fn in the namespace that has the host's ends of the links.
func (h *Host) onHostSide(fn func() error) error {
	if h.isolatedNS != nil {
		return h.isolatedNS.run(fn)
	}
	return fn()
}

// enableSysctl sets a network sysctl to 1, in the calling thread's namespace.
func enableSysctl(name string) error {
	const value = "1"
	path := "/proc/sys/net/" + name
	// A container's /proc/sys is often read-only and already right.
	if old, err := os.ReadFile(path); err == nil && strings.TrimSpace(string(old)) == value {
		return nil
	}
	return os.WriteFile(path, []byte(value), 0)
}

func disableIPv6(link string) error {
	if err := enableSysctl("ipv6/conf/" + link + "/disable_ipv6"); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}

// Reserve picks the number of a new link. It goes round-robin, so that a freed address is reused as late as possible.
func (h *Host) Reserve() (int, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	capacity := min(1<<(31-h.Subnet.Bits()), MaxLinks)
	for range capacity {
		n := h.next
		h.next = (n + 1) % capacity
		if !h.used[n] {
			h.used[n] = true
			return n, nil
		}
	}
	return 0, fmt.Errorf("all %d links of %s are in use", capacity, h.Subnet)
}

// Keep marks the number of a link that an earlier process made as taken.
func (h *Host) Keep(n int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.used[n] = true
}

// Disconnect removes a link, if it exists.
func (h *Host) Disconnect(n int) {
	_ = h.onHostSide(func() error { removeLink(n); return nil })
}

// Release frees the number of a link.
func (h *Host) Release(n int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.used, n)
}

func linkName(n int) string { return hostPrefix + strconv.Itoa(n) }

func removeLink(n int) {
	if link, err := netlink.LinkByName(linkName(n)); err == nil {
		_ = netlink.LinkDel(link) // it may be going already, with its namespace
	}
}

// addresses returns the host's end and the slot's end of link n.
func (h *Host) addresses(n int) (host, slot netip.Addr) {
	a := h.Subnet.Addr().As4()
	a[2] |= byte(2 * n >> 8)
	a[3] |= byte(2 * n)
	host = netip.AddrFrom4(a)
	return host, host.Next()
}

// Connect makes link n into ns, and in ns a tap that the given user and group can open.
func (h *Host) Connect(n int, ns *Namespace, uid, gid int) error {
	hostAddr, slotAddr := h.addresses(n)
	veth := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: uplinkName, PeerNamespace: netlink.NsFd(ns.file.Fd())}
	veth.Name = linkName(n)
	veth.HardwareAddr = hostMAC
	veth.PeerHardwareAddr = uplinkMAC
	if err := h.onHostSide(func() error {
		removeLink(n) // left by a slot that died while nothing watched
		if err := netlink.LinkAdd(veth); err != nil {
			return err
		}
		return errors.Join(disableIPv6(veth.Name), bringUp(veth, netip.PrefixFrom(hostAddr, 31)), addNeighbour(veth, slotAddr, uplinkMAC))
	}); err != nil {
		return fmt.Errorf("add the veth pair %s: %w", veth.Name, err)
	}
	return ns.run(func() error {
		if err := errors.Join(disableIPv6("all"), disableIPv6("default"), h.setSlotRules(Egress{})); err != nil {
			return fmt.Errorf("set the slot's rules: %w", err)
		}
		if err := addTap(uid, gid); err != nil {
			return fmt.Errorf("add a tap (the kernel needs /dev/net/tun): %w", err)
		}
		uplink, err := netlink.LinkByName(uplinkName)
		if err != nil {
			return err
		}
		return errors.Join(
			bringUp(uplink, netip.PrefixFrom(slotAddr, 31)),
			addNeighbour(uplink, hostAddr, hostMAC),
			netlink.RouteAdd(&netlink.Route{LinkIndex: uplink.Attrs().Index, Gw: hostAddr.AsSlice()}),
			enableSysctl("ipv4/ip_forward"),
		)
	})
}

func bringUp(link netlink.Link, address netip.Prefix) error {
	// A zero broadcast address stops the library from deriving one, which in a /31 would be the peer's.
	addr := &netlink.Addr{
		IPNet: &net.IPNet{IP: address.Addr().AsSlice(), Mask: net.CIDRMask(address.Bits(), 32)}, Broadcast: net.IPv4zero,
	}
	return errors.Join(netlink.AddrAdd(link, addr), netlink.LinkSetUp(link))
}

func addTap(uid, gid int) error {
	tap := &netlink.Tuntap{
		LinkAttrs: netlink.NewLinkAttrs(), Mode: netlink.TUNTAP_MODE_TAP,
		Flags: netlink.TUNTAP_NO_PI | netlink.TUNTAP_VNET_HDR, Owner: uint32(uid), Group: uint32(gid),
	}
	tap.Name = TapName
	if err := netlink.LinkAdd(tap); err != nil {
		return err
	}
	gatewayMAC, _ := net.ParseMAC(GatewayMAC)
	guestMAC, _ := net.ParseMAC(GuestMAC)
	return errors.Join(
		netlink.LinkSetHardwareAddr(tap, gatewayMAC),
		bringUp(tap, netip.PrefixFrom(Gateway, Guest.Bits())),
		addNeighbour(tap, Guest.Addr(), guestMAC),
	)
}

// addNeighbour makes a permanent entry. Learnt ones count towards one limit for all namespaces, which about 500 slots
// would reach, and an unanswered ARP request would cost a first connection a second.
func addNeighbour(link netlink.Link, address netip.Addr, mac net.HardwareAddr) error {
	return netlink.NeighSet(&netlink.Neigh{LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: address.AsSlice(), HardwareAddr: mac})
}
