package agent

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
)

const hostname = "sandbox"

// boot brings up everything but the root filesystem. What it leaves is the blank snapshot.
func boot() (network, error) {
	if err := mountAll(kernelMounts); err != nil {
		return network{}, err
	}
	files, _ := filepath.Glob("/modules/*")
	for _, file := range files {
		if err := loadModule(file); err != nil {
			return network{}, err
		}
	}
	if err := errors.Join(os.RemoveAll("/modules"), unix.Sethostname([]byte(hostname)), raiseLimits(), setUpCgroups()); err != nil {
		return network{}, err
	}
	n, err := networkFromParams()
	if err != nil {
		return n, fmt.Errorf("read the network from the kernel's parameters: %w", err)
	}
	return n, n.configure()
}

type mountPoint struct {
	source, target, fstype string
	flags                  uintptr
	options                string
}

const restricted = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

var kernelMounts = []mountPoint{
	{"devtmpfs", "/dev", "devtmpfs", unix.MS_NOSUID, "mode=755"},
	{"proc", "/proc", "proc", restricted, ""},
	{"sysfs", "/sys", "sysfs", restricted, ""},
	// favordynmods spares each new process an RCU grace period.
	{"cgroup2", cgroupRoot, "cgroup2", restricted, "favordynmods"},
}

func mountAll(mounts []mountPoint) error {
	for _, m := range mounts {
		if err := os.MkdirAll(m.target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(m.source, m.target, m.fstype, m.flags, m.options); err != nil {
			return fmt.Errorf("mount %s on %s: %w", m.source, m.target, err)
		}
	}
	return nil
}

// raiseLimits allows the open files and watches that a container on a large host would have.
func raiseLimits() error {
	return errors.Join(
		unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 65536, Max: 1 << 20}),
		writeControl("/proc/sys/fs/inotify/max_user_instances", "1024"),
		writeControl("/proc/sys/fs/inotify/max_user_watches", "131072"),
	)
}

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
