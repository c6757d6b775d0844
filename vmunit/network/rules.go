package network

import (
	"cmp"
	"errors"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"agentenv/internal/inside"
)

func (h *Host) allowDNS(rule func(...clause), inward string) {
	for _, resolver := range h.Resolvers {
		for _, query := range dnsTo(resolver) {
			rule(from(inward), query, accept)
		}
	}
}

// forwardOutward lets sender reach the internet from the interfaces whose names start with inward, and lets only replies back in.
// Replies are checked against the policy too, so that a change of policy stops both directions of an open connection.
func (h *Host) forwardOutward(r ruleset, inward string, sender netip.Prefix, policy Egress) {
	rule := r.filter("forward", nftables.ChainHookForward)
	if policy.Restricts() {
		for _, allowed := range policy.Allow {
			rule(to(inward), source(allowed), established, accept)
		}
		for _, resolver := range h.Resolvers {
			if !policy.DeniesAll() {
				rule(to(inward), source(only(resolver)), established, accept)
			}
		}
		for _, denied := range policy.denied() {
			rule(to(inward), source(denied), state(expr.CtStateBitESTABLISHED), drop)
		}
	}
	rule(to(inward), established, accept)
	rule(to(inward), drop)
	if !policy.DeniesAll() {
		h.allowDNS(rule, inward)
	}
	if policy.Proxy != nil { // what was open before there was a proxy
		rule(from(inward), isTCP, reject)
	}
	for _, closed := range h.closed {
		rule(from(inward), destination(closed), reject)
	}
	for _, allowed := range policy.Allow {
		rule(from(inward), source(sender), destination(allowed), accept)
	}
	for _, denied := range policy.denied() {
		rule(from(inward), destination(denied), reject)
	}
	rule(from(inward), source(sender), accept)
	rule(from(inward), drop)
}

func (h *Host) setRules() error { return replaceRules(h.hostRules) }

func (h *Host) hostRules(r ruleset) {
	input := r.filter("input", nftables.ChainHookInput)
	h.allowDNS(input, hostPrefix)
	for _, open := range h.Open {
		if open.IsSingleIP() {
			input(from(hostPrefix), destination(open), accept)
		}
	}
	input(from(hostPrefix), reject)
	h.forwardOutward(r, hostPrefix, h.Subnet, Egress{})
	r.postrouting()(from(hostPrefix), masquerade)
}

// setSlotRules repeats the filter inside the slot, where a reload of the host's firewall cannot flush it.
func (h *Host) setSlotRules(policy Egress) error {
	return replaceRules(func(r ruleset) { h.slotRules(r, policy) })
}

func (h *Host) slotRules(r ruleset, policy Egress) {
	h.limitGuest(r)
	translate := r.chain("prerouting", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest)
	h.divertDNS(translate, policy)
	divertTCP(translate, policy)
	input := r.filter("input", nftables.ChainHookInput)
	input(from(uplinkName), established, accept)
	input(from(uplinkName), drop)
	h.forwardOutward(r, TapName, only(Guest.Addr()), policy)
	r.postrouting()(to(uplinkName), masquerade)
}

// limitGuest drops what a guest sends under another address or protocol, or beyond its limits. Connections from the proxy are not limited.
func (h *Host) limitGuest(r ruleset) {
	out := r.chain("police-out", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityMangle)
	own := source(only(Guest.Addr()))
	out(from(TapName), own, replying, accept)
	if h.MaxConnections > 0 {
		out(from(TapName), newConnection, rateAbove(expr.LimitTypePkts, max(100, h.MaxConnections/8), h.MaxConnections), drop)
		out(from(TapName), newConnection, clause{&expr.Connlimit{Count: uint32(h.MaxConnections), Flags: expr.NFT_CONNLIMIT_F_INV}}, drop)
	}
	if h.MaxMbit > 0 {
		// Volumes are no traffic to the outside, and would stall on lost packets.
		out(from(TapName), own, destination(only(Gateway)), volumePorts(destinationPort), accept)
		tooFast := rateAbove(expr.LimitTypePktBytes, h.MaxMbit*125000, 128<<10)
		out(from(TapName), tooFast, drop)
		in := r.filter("police-in", nftables.ChainHookPostrouting)
		in(to(TapName), source(only(Gateway)), volumePorts(sourcePort), accept)
		in(to(TapName), replying, tooFast, drop)
	}
	out(from(TapName), own, accept)
	out(from(TapName), drop)
}

// divertDNS sends queries to the relay under rules by domain, and otherwise to the host's name servers.
func (h *Host) divertDNS(rule func(...clause), policy Egress) {
	servers, to := h.Resolvers, func(server int) clause { return translateTo(h.Resolvers[server]) }
	if len(policy.Domains) > 0 {
		servers, to = h.nameServers(policy), func(server int) clause { return toRelay(relayDNS + uint16(server)) }
	}
	if len(servers) == 0 {
		return
	}
	ask := func(address netip.Addr, server int) {
		for _, query := range dnsTo(address) {
			rule(from(TapName), query, to(server%len(servers)))
		}
	}
	for i, alias := range Resolvers {
		ask(alias, i)
	}
	if len(policy.Domains) == 0 {
		return
	}
	for i, address := range *cmp.Or(policy.DNS, &[]netip.Addr{defaultE2BResolver}) {
		if !inside.Within(policy.Allow, address) {
			ask(address, i)
		}
	}
}

// divertTCP sends the relay the connections that it has to see. While the API service is down they are refused.
func divertTCP(rule func(...clause), policy Egress) {
	if !policy.relays() {
		return
	}
	divertHTTP := func() { rule(from(TapName), port(unix.IPPROTO_TCP, httpPort), toRelay(relayHTTP)) }
	divertTLS := func() { rule(from(TapName), port(unix.IPPROTO_TCP, httpsPort), toRelay(relayTLS)) }
	rule(from(TapName), destination(only(Gateway)), accept)
	if policy.Proxy != nil {
		divertHTTP()
		divertTLS()
		rule(from(TapName), isTCP, toRelay(relayTCP))
		return
	}
	if len(policy.Rules) > 0 {
		divertTLS()
	}
	if len(policy.Domains) > 0 {
		for _, allowed := range policy.Allow {
			rule(from(TapName), destination(allowed), accept)
		}
		divertHTTP()
		divertTLS()
	}
}

// defaultE2BResolver is the one that E2B leaves open. Queries to it are answered by the host's instead.
var defaultE2BResolver = netip.AddrFrom4([4]byte{8, 8, 8, 8})

func (h *Host) nameServers(policy Egress) []netip.Addr {
	if policy.DNS != nil {
		return *policy.DNS
	}
	return h.Resolvers
}

// RemoveRules deletes our table and our rules elsewhere. Call it only when no VM is left.
func (h *Host) RemoveRules() error {
	return errors.Join(replaceRules(func(ruleset) {}), passFirewall(false))
}

// CheckNftables reports whether this process can use nftables.
func CheckNftables() error {
	_, err := new(nftables.Conn).ListTables()
	return err
}
