package network

import (
	"net/netip"
	"slices"
)

// MaxEgressRanges bounds each list of an Egress.
const MaxEgressRanges = 512

// Egress narrows where one guest may send. Allow beats Deny, and what neither names is allowed.
// Nothing in it can open the host, private ranges or other sandboxes.
type Egress struct {
	Allow []netip.Prefix `json:"allow,omitempty"`
	Deny  []netip.Prefix `json:"deny,omitempty"`
	// Offline is a Deny of everything.
	Offline bool `json:"offline,omitempty"`
}

// Restricts reports whether the policy closes anything.
func (e Egress) Restricts() bool { return e.Offline || len(e.Deny) > 0 }

// denied leaves out IPv6, which no guest has a way to anyway.
func (e Egress) denied() []netip.Prefix {
	if e.Offline {
		return []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0)}
	}
	return slices.DeleteFunc(slices.Clone(e.Deny), func(p netip.Prefix) bool { return !p.Addr().Is4() })
}

// allowsDNS is false when everything is denied, because queries can carry data out.
func (e Egress) allowsDNS() bool {
	return !slices.ContainsFunc(e.denied(), func(p netip.Prefix) bool { return p.Bits() == 0 })
}

// SetEgress replaces a slot's policy in one step. Open connections are cut if it now denies them.
func (h *Host) SetEgress(ns *Namespace, e Egress) error {
	return ns.run(func() error { return h.setSlotRules(e) })
}
