package httpapi

import (
	"crypto/x509"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"agentenv/internal/secrets"
	"agentenv/vmunit/network"
)

const (
	maxRuleHosts, maxRuleHeaders, maxRuleSecrets = 64, 32, 32
	maxHeaderName, maxHeaderValue                = 64, 8192

	maxProxyLogin, maxProxyCA = 255, 64 << 10
)

// framingHeaders say where a request goes and where it ends.
var framingHeaders = []string{"Host", "Content-Length", "Transfer-Encoding", "Connection", "Keep-Alive", "Proxy-Connection", "Te", "Trailer", "Upgrade"}

type networkRule struct {
	Transform struct {
		Headers map[string]string `json:"headers,omitempty"`
	} `json:"transform"`
}

// rules never quotes a header's value, which may be a credential.
func (n *networkOptions) rules() (rules map[string]map[string]string, err error) {
	if _, err := decodeStrictly[map[string][]networkRule](n.all["rules"], "network.rules"); err != nil {
		return nil, err
	}
	if len(n.Rules) > maxRuleHosts {
		return nil, badRequest("network.rules has %d hosts, and the limit is %d", len(n.Rules), maxRuleHosts)
	}
	for _, key := range slices.Sorted(maps.Keys(n.Rules)) {
		host, ok := network.ParseDomain(key)
		switch {
		case !ok || host == "*":
			return nil, badRequest("network.rules takes names and *.suffix, without a port, not %.80q", key)
		case rules[host] != nil || len(n.Rules[key]) > 1:
			return nil, badRequest("network.rules can have one rule for each host, and has more for %s", host)
		case rules == nil:
			rules = map[string]map[string]string{}
		}
		rules[host] = map[string]string{}
		for _, rule := range n.Rules[key] {
			maps.Copy(rules[host], rule.Transform.Headers)
		}
		if err := checkHeaders(rules[host]); err != nil {
			return nil, badRequest("network.rules for %s: %v", host, err)
		}
	}
	return rules, nil
}

func checkHeaders(headers map[string]string) error {
	if len(headers) > maxRuleHeaders {
		return badRequest("there are %d headers, and the limit is %d", len(headers), maxRuleHeaders)
	}
	seen, used := map[string]bool{}, map[secrets.Placeholder]bool{}
	for name, value := range headers {
		canonical := http.CanonicalHeaderKey(name)
		switch {
		case len(name) > maxHeaderName || !httpguts.ValidHeaderFieldName(name):
			return badRequest("%.80q is not a header's name of up to %d characters", name, maxHeaderName)
		case slices.Contains(framingHeaders, canonical):
			return badRequest("a rule cannot set %s", canonical)
		case seen[canonical]:
			return badRequest("%s is there twice", canonical)
		case len(value) > maxHeaderValue || !httpguts.ValidHeaderFieldValue(value):
			return badRequest("the value of %s must have up to %d bytes, and no control character", name, maxHeaderValue)
		}
		seen[canonical] = true
		count := 0
		if _, err := secrets.Expand(value, func(p secrets.Placeholder) (string, error) { used[p] = true; count++; return "", nil }); err != nil {
			return badRequest("in %s, %v", name, err)
		}
		if max(count, len(used)) > maxRuleSecrets {
			return badRequest("a rule can have %d placeholders", maxRuleSecrets)
		}
	}
	return nil
}

func describeRules(rules map[string]map[string]string) map[string][]networkRule {
	described := map[string][]networkRule{}
	for host, headers := range rules {
		described[host] = []networkRule{}
		if len(headers) > 0 {
			described[host] = make([]networkRule, 1)
			described[host][0].Transform.Headers = headers
		}
	}
	return described
}

// withoutValues is for a caller who must not see credentials that were written into a rule.
func withoutValues(rules map[string]map[string]string) map[string]map[string]string {
	hidden := map[string]map[string]string{}
	for host, headers := range rules {
		hidden[host] = map[string]string{}
		for name := range headers {
			hidden[host][name] = "[hidden]"
		}
	}
	return hidden
}

type egressProxy struct {
	Address  string    `json:"address"`
	Username string    `json:"username,omitempty"`
	Password string    `json:"password,omitempty"`
	TLS      *proxyTLS `json:"tls,omitempty"`
}

type proxyTLS struct {
	Enabled    bool   `json:"enabled"`
	ServerName string `json:"serverName,omitempty"`
	CACert     string `json:"caCert,omitempty"`
}

func (n *networkOptions) proxyPassword() string {
	if n.EgressProxy == nil {
		return ""
	}
	return n.EgressProxy.Password
}

func isHost(text string) bool {
	address, _ := netip.ParseAddr(text)
	return address.Is4() || network.ParseName(text) != ""
}

// proxy returns it without its password, which has yet to be sealed.
func (n *networkOptions) proxy() (*network.Proxy, error) {
	if _, err := decodeStrictly[egressProxy](n.all["egressProxy"], "network.egressProxy"); err != nil || n.EgressProxy == nil {
		return nil, err
	}
	asked, secure := n.EgressProxy, proxyTLS{}
	if asked.TLS != nil {
		secure = *asked.TLS
	}
	host, portText, _ := net.SplitHostPort(strings.TrimSpace(asked.Address))
	port, err := strconv.ParseUint(portText, 10, 16)
	switch {
	case err != nil || port == 0 || !isHost(host):
		return nil, badRequest("network.egressProxy.address must be a name or an IPv4 address with a port, such as proxy.example:1080, without a scheme or a login")
	case max(len(asked.Username), len(asked.Password)) > maxProxyLogin || asked.Username == "" && asked.Password != "":
		return nil, badRequest("network.egressProxy takes a username and a password of up to %d bytes, and no password without a username", maxProxyLogin)
	case !secure.Enabled && secure != proxyTLS{}:
		return nil, badRequest("network.egressProxy.tls can have serverName and caCert only if it is enabled")
	case secure.ServerName != "" && !isHost(secure.ServerName):
		return nil, badRequest("network.egressProxy.tls.serverName must be a host's name")
	case secure.CACert != "" && (len(secure.CACert) > maxProxyCA || !x509.NewCertPool().AppendCertsFromPEM([]byte(secure.CACert))):
		return nil, badRequest("network.egressProxy.tls.caCert must have certificates in PEM, of up to %d bytes", maxProxyCA)
	}
	return &network.Proxy{Host: host, Port: uint16(port), Username: asked.Username, TLS: secure.Enabled, ServerName: secure.ServerName, CACert: secure.CACert}, nil
}

// describeProxy leaves out the password and the CA, as E2B does.
func describeProxy(p *network.Proxy) *egressProxy {
	if p == nil {
		return nil
	}
	described := &egressProxy{Address: p.Address(), Username: p.Username}
	if p.TLS {
		described.TLS = &proxyTLS{Enabled: true, ServerName: p.ServerName}
	}
	return described
}
