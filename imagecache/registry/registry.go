// Package registry reads manifests and ranges of blobs from container registries, through mirrors, expiring tokens and outages.
package registry

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
)

// Config says how registries are reached.
type Config struct {
	// PlainHTTP has the hosts that are spoken to without TLS. One without a port stands for all its ports.
	PlainHTTP []string `json:"plainHTTP,omitempty"`
	// Internal has hosts and ranges that may be reached though they are not on the internet. Plain HTTP hosts and mirrors always may.
	Internal []string `json:"internal,omitempty"`
	// CAs has certificates in PEM that are trusted besides the system's.
	CAs string `json:"cas,omitempty"`
	// Mirrors has for a registry the places to try before it, each as host[/prefix].
	Mirrors map[string][]string `json:"mirrors,omitempty"`
	// Outage is how long a blob is asked for before its read fails.
	Outage time.Duration `json:"outage"`
}

// Keychain returns the host's login for a repository, or nil.
type Keychain func(ctx context.Context, repository string) (*authn.AuthConfig, error)

// Repository is where an image's blobs are.
type Repository struct {
	name.Repository
	// Login, if set, is tried before the keychain's.
	Login *authn.AuthConfig
	// Tenant is set for a team that must have neither the host's logins nor what others have fetched.
	Tenant string
	// Direct leaves the mirrors out.
	Direct bool
}

// Client talks to all registries.
type Client struct {
	config   Config
	keychain Keychain
	// public is base, but reaches only the internet and the allowed ranges.
	base, public *http.Transport
	ranges       []netip.Prefix
	// Fetched counts the bytes of blobs.
	Fetched *atomic.Int64

	mu       sync.Mutex
	sessions map[sessionKey]*session
	hosts    map[string]*host
}

// maxRemembered bounds the sessions and the hosts, whose names come from users.
const maxRemembered = 4096

// NewClient returns a client, or what is wrong with the configuration.
func NewClient(config Config, keychain Keychain, fetched *atomic.Int64) (*Client, error) {
	roots, err := x509.SystemCertPool()
	if err != nil {
		roots = x509.NewCertPool()
	}
	if config.CAs != "" && !roots.AppendCertsFromPEM([]byte(config.CAs)) {
		return nil, errors.New("registries.ca_file has no certificate in PEM")
	}
	mirrors := map[string][]string{}
	for origin, places := range config.Mirrors {
		parsed, err := name.NewRegistry(origin, name.StrictValidation)
		for _, place := range places {
			_, malformed := mirrored(place, "some/image")
			err = errors.Join(err, malformed)
		}
		if err != nil {
			return nil, fmt.Errorf("registries.mirrors: %w", err)
		}
		mirrors[parsed.Name()] = places
	}
	config.Mirrors = mirrors
	c := &Client{
		config: config, keychain: keychain, Fetched: fetched, sessions: map[sessionKey]*session{}, hosts: map[string]*host{},
		base: &http.Transport{
			Proxy: http.ProxyFromEnvironment, TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true,
			// All requests share one connection, which must not outlive its peer.
			HTTP2:               &http.HTTP2Config{SendPingTimeout: 15 * time.Second},
			MaxIdleConnsPerHost: 32, MaxIdleConns: 512, IdleConnTimeout: time.Minute, DisableCompression: true,
		},
	}
	c.restrictToPublic()
	return c, nil
}

// Close drops the connections that are not in use.
func (c *Client) Close() {
	c.base.CloseIdleConnections()
	c.public.CloseIdleConnections()
}

func mirrored(place, path string) (name.Repository, error) {
	if host, _, _ := strings.Cut(place, "/"); !IsHost(host) {
		return name.Repository{}, fmt.Errorf("%q must be a host with a dot or a port, optionally followed by a path", place)
	}
	return name.NewRepository(place + "/" + path)
}

// IsHost reports whether the first part of a reference names a registry.
func IsHost(part string) bool {
	return part == "localhost" || strings.ContainsAny(part, ".:") && strings.Trim(part, ".:") == part
}

func (c *Client) isPlain(hostPort string) bool { return lists(c.config.PlainHTTP, hostPort) }

func lists(hosts []string, hostPort string) bool {
	host, _, err := net.SplitHostPort(hostPort)
	return slices.ContainsFunc(hosts, func(listed string) bool {
		return strings.EqualFold(listed, hostPort) || err == nil && strings.EqualFold(strings.Trim(listed, "[]"), host)
	})
}

// host is what has been learnt of a registry or a mirror.
type host struct {
	noRanges atomic.Bool
	// These are guarded by Client.mu, and zero while it works.
	failingSince, lastFailure time.Time
}

func (c *Client) hostLocked(name string) *host {
	if c.hosts[name] == nil {
		if len(c.hosts) >= maxRemembered {
			clear(c.hosts)
		}
		c.hosts[name] = new(host)
	}
	return c.hosts[name]
}

func (c *Client) host(name string) *host {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.hostLocked(name)
}

// HasRanges is false once a repository's registry has answered a range with the whole blob.
func (c *Client) HasRanges(r Repository) bool { return !c.host(r.RegistryStr()).noRanges.Load() }

// endpoints lists where to ask, in order: the mirrors, the registry, and last the mirrors that have just failed.
func (c *Client) endpoints(r Repository) []Repository {
	const avoidFor = 30 * time.Second
	var good, bad []Repository
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, place := range c.config.Mirrors[r.RegistryStr()] {
		mirror, err := mirrored(place, r.RepositoryStr())
		if err != nil || r.Direct { // a prefix can make a name too long
			continue
		}
		if time.Since(c.hostLocked(mirror.RegistryStr()).lastFailure) < avoidFor {
			bad = append(bad, Repository{Repository: mirror, Tenant: r.Tenant})
		} else {
			good = append(good, Repository{Repository: mirror, Tenant: r.Tenant})
		}
	}
	return slices.Concat(good, []Repository{r}, bad)
}
