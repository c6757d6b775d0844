package httpapi

import (
	"encoding/json"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"agentenv/guest"
	"agentenv/sandbox"
	"agentenv/vmunit/network"
)

// networkFields are the fields of E2B's network options that are enforced.
type networkFields struct {
	AllowPublicTraffic   *bool    `json:"allowPublicTraffic,omitempty"`
	ExposeLocalhostPorts *bool    `json:"exposeLocalhostPorts,omitempty"`
	MaskRequestHost      string   `json:"maskRequestHost,omitempty"`
	HTTPSPorts           []int    `json:"httpsPorts,omitempty"`
	AllowOut             []string `json:"allowOut,omitempty"`
	DenyOut              []string `json:"denyOut,omitempty"`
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
	if len(n.HTTPSPorts) > 1024 || slices.ContainsFunc(n.HTTPSPorts, func(p int) bool { return p < 1 || p > 65535 || p == guest.EnvdPort }) {
		return i, badRequest("network.httpsPorts takes up to 1024 ports, and not the agent's, %d", guest.EnvdPort)
	}
	return sandbox.Ingress{
		Private: isFalse(n.AllowPublicTraffic), HideLoopback: isFalse(n.ExposeLocalhostPorts), MaskHost: n.MaskRequestHost, TLSPorts: n.HTTPSPorts,
	}, nil
}

func parseRanges(field string, texts []string) (ranges []netip.Prefix, err error) {
	if len(texts) > network.MaxEgressRanges {
		return nil, badRequest("network.%s has %d entries, and the limit is %d", field, len(texts), network.MaxEgressRanges)
	}
	for _, text := range texts {
		prefix, err := netip.ParsePrefix(text)
		if address, notOne := netip.ParseAddr(text); notOne == nil {
			prefix, err = address.Prefix(address.BitLen())
		}
		if err != nil || field == "allowOut" && !prefix.Addr().Is4() {
			return nil, badRequest("network.%s takes IPv4 addresses and ranges, not %.80q; agentenv does not support domains yet", field, text)
		}
		ranges = append(ranges, prefix)
	}
	return ranges, nil
}

func (n *networkOptions) egress(allowInternet *bool) (e network.Egress, err error) {
	e.Offline = isFalse(allowInternet)
	if e.Allow, err = parseRanges("allowOut", n.AllowOut); err == nil {
		e.Deny, err = parseRanges("denyOut", n.DenyOut)
	}
	return e, err
}

func describeNetwork(s sandbox.Sandbox) networkFields {
	asGiven := func(p netip.Prefix) string { return strings.TrimSuffix(p.String(), "/32") }
	return networkFields{
		AllowPublicTraffic: new(!s.Ingress.Private), ExposeLocalhostPorts: new(!s.Ingress.HideLoopback),
		MaskRequestHost: s.Ingress.MaskHost, HTTPSPorts: s.Ingress.TLSPorts,
		AllowOut: renderAll(s.Egress.Allow, asGiven), DenyOut: renderAll(s.Egress.Deny, asGiven),
	}
}

// updateNetwork replaces the whole egress policy. Ingress is fixed at create.
func (a *API) updateNetwork(w http.ResponseWriter, r *http.Request, id string) error {
	req, err := readJSON[networkOptions](w, r)
	if err != nil {
		return err
	}
	if err := req.refuseAllBut("allowOut", "denyOut", "allow_internet_access"); err != nil {
		return err
	}
	policy, err := req.egress(req.AllowInternetAccess)
	if err != nil {
		return err
	}
	return noContent(w, a.Sandboxes.SetEgress(r.Context(), id, policy))
}
