package httpapi

import (
	"encoding/json"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"agentenv/internal/guest"
	"agentenv/internal/sandbox"
	"agentenv/vmunit/network"
)

const maxHTTPSPorts = 1024

// networkFields are the fields of E2B's network options that are enforced.
type networkFields struct {
	AllowPublicTraffic   *bool                    `json:"allowPublicTraffic,omitempty"`
	ExposeLocalhostPorts *bool                    `json:"exposeLocalhostPorts,omitempty"`
	MaskRequestHost      string                   `json:"maskRequestHost,omitempty"`
	HTTPSPorts           []int                    `json:"httpsPorts,omitempty"`
	AllowOut             []string                 `json:"allowOut,omitempty"`
	DenyOut              []string                 `json:"denyOut,omitempty"`
	DNSServers           *[]string                `json:"dnsServers,omitempty"`
	Rules                map[string][]networkRule `json:"rules,omitempty"`
	EgressProxy          *egressProxy             `json:"egressProxy,omitempty"`
	// AllowInternetAccess stands beside these in an update, and outside them in a create.
	AllowInternetAccess *bool `json:"allow_internet_access,omitempty"`
}

// networkOptions keeps every field, because one that we do not know may ask for a protection that we would not give.
type networkOptions struct {
	networkFields
	all map[string]json.RawMessage
}

func (n *networkOptions) UnmarshalJSON(data []byte) error {
	if err := json.Unmarshal(data, &n.all); err != nil {
		return err
	}
	return json.Unmarshal(data, &n.networkFields)
}

// refuseAllBut refuses the first field that asks for something and is not among the known.
func (n *networkOptions) refuseAllBut(known ...string) error {
	for _, name := range slices.Sorted(maps.Keys(n.all)) {
		if given(n.all[name]) && !slices.Contains(known, name) {
			return unsupported("network." + name[:min(len(name), 64)])
		}
	}
	return nil
}

func maskedHost(mask, port string) string { return strings.ReplaceAll(mask, "${PORT}", port) }

func (n *networkOptions) ingress() (i sandbox.Ingress, err error) {
	if len(n.MaskRequestHost) > 255 || !httpguts.ValidHostHeader(maskedHost(n.MaskRequestHost, "1")) {
		return i, badRequest("network.maskRequestHost must be a host name, in which ${PORT} stands for the port")
	}
	if len(n.HTTPSPorts) > maxHTTPSPorts {
		return i, badRequest("network.httpsPorts has %d ports, and the limit is %d", len(n.HTTPSPorts), maxHTTPSPorts)
	}
	for _, port := range n.HTTPSPorts {
		if port < 1 || port > 65535 {
			return i, badRequest("network.httpsPorts: a port must be from 1 to 65535, not %d", port)
		} else if port == guest.EnvdPort {
			return i, badRequest("network.httpsPorts cannot have the agent's port, %d", port)
		}
	}
	return sandbox.Ingress{
		Private: isFalse(n.AllowPublicTraffic), HideLoopback: isFalse(n.ExposeLocalhostPorts), MaskHost: n.MaskRequestHost, TLSPorts: n.HTTPSPorts,
	}, nil
}

func parseRange(text string) (netip.Prefix, error) {
	if address, err := netip.ParseAddr(text); err == nil {
		return address.Prefix(address.BitLen())
	}
	return netip.ParsePrefix(text)
}

func (n *networkOptions) egress(allowInternet *bool) (e network.Egress, err error) {
	e.Offline = isFalse(allowInternet)
	if max(len(n.AllowOut), len(n.DenyOut)) > network.MaxEgressRanges {
		return e, badRequest("network.allowOut and denyOut can each have %d entries", network.MaxEgressRanges)
	}
	for _, text := range n.AllowOut {
		if prefix, err := parseRange(text); err == nil && prefix.Addr().Is4() {
			e.Allow = append(e.Allow, prefix)
		} else if domain, ok := network.ParseDomain(text); ok {
			e.Domains = append(e.Domains, domain)
		} else {
			return e, badRequest("network.allowOut takes IPv4 addresses and ranges, names, *.suffix and *, not %.80q", text)
		}
	}
	for _, text := range n.DenyOut {
		prefix, err := parseRange(text)
		if err != nil {
			return e, badRequest("network.denyOut takes only addresses and ranges, not %.80q", text)
		}
		e.Deny = append(e.Deny, prefix)
	}
	if len(e.Domains) > 0 && !e.DeniesAll() {
		return e, badRequest("domains in network.allowOut would restrict nothing unless denyOut has 0.0.0.0/0")
	}
	if n.DNSServers != nil {
		servers := []netip.Addr{}
		for _, text := range *n.DNSServers {
			server, _ := netip.ParseAddr(text)
			servers = append(servers, server)
			if !server.Is4() || len(servers) > network.MaxNameServers {
				return e, badRequest("network.dnsServers takes up to %d IPv4 addresses, and has %.80q", network.MaxNameServers, text)
			}
		}
		e.DNS = &servers
	}
	if e.Rules, err = n.rules(); err != nil {
		return e, err
	}
	e.Proxy, err = n.proxy()
	return e, err
}

func describeNetwork(s sandbox.Sandbox) networkFields {
	asGiven := func(p netip.Prefix) string { return strings.TrimSuffix(p.String(), "/32") }
	fields := networkFields{
		AllowPublicTraffic: new(!s.Ingress.Private), ExposeLocalhostPorts: new(!s.Ingress.HideLoopback),
		MaskRequestHost: s.Ingress.MaskHost, HTTPSPorts: s.Ingress.TLSPorts,
		AllowOut: append(renderAll(s.Egress.Allow, asGiven), s.Egress.Domains...), DenyOut: renderAll(s.Egress.Deny, asGiven),
		Rules: describeRules(s.Egress.Rules), EgressProxy: describeProxy(s.Egress.Proxy),
	}
	if s.Egress.DNS != nil {
		fields.DNSServers = new(renderAll(*s.Egress.DNS, netip.Addr.String))
	}
	return fields
}

// updateNetwork replaces the whole egress policy. Ingress is fixed at create.
func (h sandboxRoutes) updateNetwork(w http.ResponseWriter, r *http.Request, id string) error {
	req, err := readJSON[networkOptions](w, r)
	if err != nil {
		return err
	}
	if err := req.refuseAllBut("allowOut", "denyOut", "dnsServers", "rules", "egressProxy", "allow_internet_access"); err != nil {
		return err
	}
	policy, err := req.egress(req.AllowInternetAccess)
	if err != nil {
		return err
	}
	s, _ := h.Directory.Get(id)
	if err := checkTokensDeclared(policy, s.Audiences); err != nil {
		return err
	}
	if err := h.Exits.Prepare(r.Context(), s.Team, &policy, req.proxyPassword()); err != nil {
		return err
	}
	return noContent(w, h.Manager.SetEgress(r.Context(), id, policy))
}
