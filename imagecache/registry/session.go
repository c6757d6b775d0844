package registry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

type sessionKey struct {
	repository, tenant string
	login              authn.AuthConfig
	stored             bool // the login came with the image, not from the keychain
}

// session is a login to one repository. Its transport renews its token.
type session struct {
	opening chan struct{} // a lock that can be waited for with a context
	client  *http.Client
	// keychainErr is set if the session is anonymous because the host's login could not be read.
	keychainErr error
}

var errNotTLS = errors.New("plain HTTP is only for the hosts in registries.plain_http")

// schemeGuard enforces the scheme that the settings give a registry. The library would try both on a private address.
type schemeGuard struct {
	*Client
	registry string
}

func (g schemeGuard) RoundTrip(req *http.Request) (*http.Response, error) {
	// A plain HTTP registry may redirect to plain HTTP, which is no less safe than it is itself.
	plain := g.isPlain(g.registry) || g.isPlain(req.URL.Host)
	if req.URL.Host == g.registry {
		req = req.Clone(req.Context())
		req.URL.Scheme = "https"
		if plain {
			req.URL.Scheme = "http"
		}
	} else if req.URL.Scheme == "http" && !plain {
		return nil, errNotTLS
	}
	return g.send(g.registry, req)
}

func (c *Client) session(key sessionKey) *session {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.sessions[key] == nil {
		if len(c.sessions) >= maxRemembered {
			clear(c.sessions)
		}
		c.sessions[key] = &session{opening: make(chan struct{}, 1)}
	}
	return c.sessions[key]
}

func (c *Client) endSession(key sessionKey, s *session) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.sessions[key] == s {
		delete(c.sessions, key)
	}
}

// open logs in, unless the session has done so before, which it then reports as reused.
func (c *Client) open(ctx context.Context, s *session, r Repository) (reused bool, err error) {
	select {
	case s.opening <- struct{}{}:
		defer func() { <-s.opening }()
	case <-ctx.Done():
		return false, context.Cause(ctx)
	}
	if s.client != nil {
		return true, nil
	}
	login, authenticator := r.Login, authn.Anonymous
	if login == nil && r.Tenant == "" {
		login, s.keychainErr = c.keychain(ctx, r.Name())
	}
	if login != nil {
		authenticator = authn.FromConfig(*login)
	}
	host := r.Registry
	if c.isPlain(host.Name()) {
		if host, err = name.NewRegistry(host.Name(), name.Insecure); err != nil {
			return false, err
		}
	}
	authorized, err := transport.NewWithContext(ctx, host, authenticator, schemeGuard{Client: c, registry: host.Name()}, []string{r.Scope(transport.PullScope)})
	if err == nil {
		s.client = &http.Client{Transport: authorized}
	}
	return false, err
}

// explain adds to a refusal why no login was sent.
func (s *session) explain(err error) error {
	s.opening <- struct{}{}
	defer func() { <-s.opening }()
	if s.keychainErr != nil {
		return fmt.Errorf("%v; and the host's credentials could not be read: %w", err, s.keychainErr) //nolint:errorlint // it is no refusal, since another try may have them
	}
	return err
}

func statusOf(err error) int {
	if refusal, ok := errors.AsType[*transport.Error](err); ok {
		return refusal.StatusCode
	}
	return 0
}

func isDenied(err error) bool {
	return statusOf(err) == http.StatusUnauthorized || statusOf(err) == http.StatusForbidden
}

// request is a call below a repository's URL.
type request struct {
	method, path string
	header       http.Header
}

// do makes one call to one endpoint. If access is denied it logs in again, and then tries the host's login in place of the image's.
func (c *Client) do(ctx context.Context, r Repository, req request) (*http.Response, error) {
	key := sessionKey{repository: r.Name(), tenant: r.Tenant, stored: r.Login != nil}
	if key.stored {
		key.login = *r.Login
	}
	s := c.session(key)
	reused, err := c.open(ctx, s, r)
	var resp *http.Response
	if err == nil {
		resp, err = s.send(ctx, r, req)
	}
	if !isDenied(err) {
		return resp, err
	}
	c.endSession(key, s)
	if !reused {
		if r.Login == nil {
			return nil, s.explain(err)
		}
		r.Login = nil
	}
	return c.do(ctx, r, req)
}

// busyError is a refusal that says when to come back.
type busyError struct {
	error
	wait time.Duration
}

func (e busyError) Unwrap() error { return e.error }

func (s *session) send(ctx context.Context, r Repository, call request) (*http.Response, error) {
	target := url.URL{Scheme: "https", Host: r.RegistryStr(), Path: "/v2/" + r.RepositoryStr() + call.path}
	req, err := http.NewRequestWithContext(ctx, call.method, target.String(), nil)
	if err != nil {
		return nil, err
	}
	if call.header != nil {
		req.Header = call.header.Clone()
	}
	resp, err := s.client.Do(req)
	if failure, ok := errors.AsType[*url.Error](err); ok {
		return nil, failure.Err // without the URL, which after a redirect is a signed one
	}
	if err != nil {
		return nil, err
	}
	if resp.StatusCode == http.StatusOK || resp.StatusCode == http.StatusPartialContent {
		return resp, nil
	}
	defer resp.Body.Close()
	resp.Body = io.NopCloser(io.LimitReader(resp.Body, 1000))
	err = transport.CheckError(resp)
	if seconds, _ := strconv.Atoi(resp.Header.Get("Retry-After")); seconds > 0 {
		err = busyError{err, time.Duration(min(seconds, 24*3600)) * time.Second}
	}
	return nil, err
}
