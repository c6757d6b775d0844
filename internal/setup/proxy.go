package setup

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"strings"

	"golang.org/x/net/http/httpproxy"
)

// Proxy is what downloads go through. The zero value is none.
type Proxy httpproxy.Config

// FindProxy returns the proxy of the setting, or else of the environment, or else of the host's apt. A systemd unit
// inherits no variables from the shell that installed it, but a host behind a proxy is sure to have told apt.
func FindProxy(ctx context.Context, setting string) Proxy {
	p := Proxy(*httpproxy.FromEnvironment())
	if setting != "" {
		p.HTTPProxy = setting
		p.HTTPSProxy = setting
	} else if p.HTTPProxy == "" && p.HTTPSProxy == "" {
		p.HTTPProxy = aptProxy(ctx, "http")
		p.HTTPSProxy = cmp.Or(aptProxy(ctx, "https"), p.HTTPProxy)
	}
	return p
}

func aptProxy(ctx context.Context, scheme string) string {
	out, _ := exec.CommandContext(ctx, "apt-config", "dump", "--format=%v%n", "Acquire::"+scheme+"::Proxy").Output() // a host may have no apt
	// Further lines are for single hosts.
	if first, _, _ := strings.Cut(string(out), "\n"); strings.Contains(first, "://") {
		return first
	}
	return ""
}

// environ has the variables in lower case, since apt reads no others.
func (p Proxy) environ() []string {
	env := os.Environ()
	for name, value := range map[string]string{"http_proxy": p.HTTPProxy, "https_proxy": p.HTTPSProxy, "no_proxy": p.NoProxy} {
		if value != "" {
			env = append(env, name+"="+value)
		}
	}
	return env
}

func (p Proxy) client() *http.Client {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	choose := (*httpproxy.Config)(&p).ProxyFunc()
	transport.Proxy = func(r *http.Request) (*url.URL, error) { return choose(r.URL) }
	return &http.Client{Transport: transport}
}
