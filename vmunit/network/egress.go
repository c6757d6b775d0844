package network

import (
	"context"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"agentenv/internal/inside"
)

// MaxEgressRanges bounds each list of an Egress.
const MaxEgressRanges = 512

// MaxNameServers bounds Egress.DNS.
const MaxNameServers = 10

// Egress narrows where one guest may send. Allow beats Deny, and what neither names is allowed.
// Nothing in it can open the host, private ranges or other sandboxes.
type Egress struct {
	Allow []netip.Prefix `json:"allow,omitempty"`
	Deny  []netip.Prefix `json:"deny,omitempty"`
	// Domains can be reached on ports 80 and 443, and looked up, though everything is denied. Each is a name, *.suffix or *.
	Domains []string `json:"domains,omitempty"`
	// DNS, if set, answers for Domains in place of the host's name servers.
	DNS *[]netip.Addr `json:"dns,omitempty"`
	// Offline is a Deny of everything.
	Offline bool `json:"offline,omitempty"`
	// Rules has the headers to set on HTTPS requests, for each name or *.suffix. A rule grants no access.
	Rules map[string]map[string]string `json:"rules,omitempty"`
	// Proxy, if set, carries all TCP that is allowed.
	Proxy *Proxy `json:"proxy,omitempty"`
	// Exit is needed for Rules and Proxy, whose connections are refused without it.
	Exit Exit `json:"-"`
}

// Exit does for one sandbox what takes its secrets.
type Exit interface {
	// Intercept ends a guest's TLS, and sends its requests on with a rule's headers. It returns when the connection has ended.
	Intercept(context.Context, Interception)
	// Unseal returns a proxy's password.
	Unseal(sealed string) (string, error)
}

// Interception is a guest's connection to a name that has a rule.
type Interception struct {
	Name  string
	Guest net.Conn
	// Hello is what has been read from Guest already.
	Hello []byte
	// Dial connects to where the guest would have got without the rule.
	Dial func(context.Context) (net.Conn, error)
	// Headers returns those of the rule as it is now, with their placeholders.
	Headers func() map[string]string
}

// IsDefault reports whether the policy is the one that a new slot has.
func (e Egress) IsDefault() bool { return !e.Restricts() && !e.relays() }

func (e Egress) relays() bool { return len(e.Domains) > 0 || len(e.Rules) > 0 || e.Proxy != nil }

// allowsAddress takes an invalid address for one that is not known, and so could be any.
func (e Egress) allowsAddress(a netip.Addr) bool {
	return !e.Restricts() || a.IsValid() && (inside.Within(e.Allow, a) || !inside.Within(e.denied(), a))
}

// ruleFor returns the rule of the name itself, or else that of the longest suffix.
func (e Egress) ruleFor(name string) (headers map[string]string, found bool) {
	name = ParseName(name)
	if headers, found = e.Rules[name]; found {
		return headers, true
	}
	for cut := true; cut && !found; headers, found = e.Rules["*."+name] {
		_, name, cut = strings.Cut(name, ".")
	}
	return headers, found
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

// DeniesAll reports whether only what is allowed is open. That closes DNS too, because queries can carry data out.
func (e Egress) DeniesAll() bool {
	return slices.ContainsFunc(e.denied(), func(p netip.Prefix) bool { return p.Bits() == 0 })
}

// validName requires the last label to start with a letter, so that an IP address does not pass for a name.
var validName = regexp.MustCompile(`^([a-z0-9_-]{1,63}\.)*[a-z][a-z0-9_-]{0,62}$`)

func canonical(name string) string { return strings.TrimSuffix(strings.ToLower(name), ".") }

func isName(name string) bool { return len(name) <= 253 && validName.MatchString(name) }

// ParseDomain returns an entry for Domains, or false.
func ParseDomain(text string) (string, bool) {
	text = canonical(text)
	return text, text == "*" || isName(strings.TrimPrefix(text, "*."))
}

// ParseName returns a host's name in lower case and without a final dot, or nothing if it is not a name.
func ParseName(name string) string {
	// Refuse what is not ASCII before lowering the case, which would turn a Kelvin sign into a k.
	if strings.ContainsFunc(name, func(r rune) bool { return r > 'z' }) || !isName(canonical(name)) {
		return ""
	}
	return canonical(name)
}

func (e Egress) allowsName(name string) bool {
	name = ParseName(name)
	return name != "" && slices.ContainsFunc(e.Domains, func(domain string) bool {
		suffix, wild := strings.CutPrefix(domain, "*")
		return name == domain || wild && strings.HasSuffix(name, suffix)
	})
}

// SetEgress replaces a slot's policy. Open connections are cut if it now denies them.
func (h *Host) SetEgress(ns *Namespace, e Egress) error {
	if err := ns.relay.listen(h, ns, e); err != nil {
		return err
	}
	if err := ns.run(func() error { return h.setSlotRules(e) }); err != nil {
		return err
	}
	ns.relay.setPolicy(e)
	return nil
}
