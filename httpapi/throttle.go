package httpapi

import (
	"context"
	"io"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/keyed"

	"golang.org/x/time/rate"
)

const (
	// A source's failed attempts beyond these get a 429, and late.
	failuresPerSecond, failureBurst = 10, 100
	maxSources                      = 16384
	maxDelayed                      = 256

	// What may be under way at once.
	maxTeamCalls, maxTeamStreams, maxSandboxStreams = 4096, 16384, 4096
	maxTeamUploads                                  = 1024
	// A team can have maxLargeBodies requests with more than largeBody bytes.
	largeBody, maxLargeBodies = 64 << 10, 64
)

// limiters has a rate limiter for each key.
type limiters struct {
	mu    sync.Mutex
	byKey map[string]*rate.Limiter
}

func (b *limiters) get(key string, perSecond, burst int) *rate.Limiter {
	b.mu.Lock()
	defer b.mu.Unlock()
	if l := b.byKey[key]; l != nil && l.Limit() == rate.Limit(perSecond) {
		return l
	}
	if b.byKey == nil || len(b.byKey) >= maxSources {
		b.byKey = map[string]*rate.Limiter{}
	}
	b.byKey[key] = rate.NewLimiter(rate.Limit(perSecond), burst)
	return b.byKey[key]
}

// counts bounds what is under way for each key.
type counts struct {
	mu    sync.Mutex
	byKey map[string]int
}

// enter reports whether there was room. If so, leave must follow.
func (c *counts) enter(key string, limit int) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byKey == nil {
		c.byKey = map[string]int{}
	} else if c.byKey[key] >= limit {
		return false
	}
	c.byKey[key]++
	return true
}

func (c *counts) leave(key string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byKey[key]--; c.byKey[key] == 0 {
		delete(c.byKey, key)
	}
}

// sourceOf takes a whole IPv6 network for one source, since one machine can have it all.
func sourceOf(r *http.Request) string {
	remote, _ := netip.ParseAddrPort(r.RemoteAddr)
	address := remote.Addr().Unmap()
	source, _ := address.Prefix(min(address.BitLen(), 64))
	return source.String()
}

// throttle bounds the rate and the number of requests.
type throttle struct {
	teams *auth.Teams
	// perSecond bounds the control requests of all teams, unless it is zero. One waits for its turn for up to queue.
	perSecond int
	queue     time.Duration

	failures, rates limiters
	underWay        counts
	readings        keyed.Locks
}

func (t *throttle) failuresOf(r *http.Request) *rate.Limiter {
	return t.failures.get(sourceOf(r), failuresPerSecond, failureBurst)
}

var errThrottled = refuse(http.StatusTooManyRequests, "too many requests from this address have had a wrong key or token")

// fail counts a failed authentication, and returns what to answer. A right key is never held back, so nobody can lock out
// a client that shares its address; guessing 160 bits is hopeless at any rate.
func (t *throttle) fail(w http.ResponseWriter, r *http.Request, refusal *Error) *Error {
	// The server would otherwise wait for the body, to keep the connection.
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(bodyTimeout))
	if t.failuresOf(r).Allow() {
		return refusal
	}
	if t.underWay.enter("delayed", maxDelayed) {
		defer t.underWay.leave("delayed")
		time.Sleep(time.Second)
	}
	return errThrottled
}

// wait makes a call wait a little for its turn under the team's and the host's rates.
func (t *throttle) wait(ctx context.Context, team string) error {
	ctx, cancel := context.WithTimeout(ctx, t.queue+time.Millisecond)
	defer cancel()
	if n := t.teams.Quota(team).RequestsPerSecond; n > 0 && t.rates.get(team, n, n).Wait(ctx) != nil {
		return refuse(http.StatusTooManyRequests, "the team's quota is %d requests a second", n)
	}
	if n := t.perSecond; n > 0 && t.rates.get("", n, n).Wait(ctx) != nil {
		return refuse(http.StatusTooManyRequests, "the server takes %d requests a second, by limits.requests_per_second", n)
	}
	return nil
}

// meteredBody takes one of a team's places for large bodies once it turns out to be one.
type meteredBody struct {
	io.ReadCloser
	places *counts
	key    string
	read   int
	large  bool
}

func (m *meteredBody) Read(p []byte) (int, error) {
	if m.read > largeBody && !m.large {
		m.large = m.places.enter(m.key, maxLargeBodies)
		if !m.large {
			return 0, refuse(http.StatusTooManyRequests, "the team has %d large requests under way already", maxLargeBodies)
		}
	}
	n, err := m.ReadCloser.Read(p)
	m.read += n
	return n, err
}

func (m *meteredBody) leave() {
	if m.large {
		m.places.leave(m.key)
	}
}
