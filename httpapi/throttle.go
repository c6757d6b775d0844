package httpapi

import (
	"context"
	"io"
	"net/http"
	"net/netip"
	"sync"
	"time"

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

// buckets is a limiter for each key.
type buckets struct {
	mu    sync.Mutex
	byKey map[string]*rate.Limiter
}

func (b *buckets) get(key string, perSecond, burst int) *rate.Limiter {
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

func (a *API) failuresOf(r *http.Request) *rate.Limiter {
	return a.failures.get(sourceOf(r), failuresPerSecond, failureBurst)
}

var errThrottled = refuse(http.StatusTooManyRequests, "too many requests from this address have had a wrong key or token")

// fail counts a failed authentication, and returns what to answer. A right key is never held back, so nobody can lock out
// a client that shares its address; guessing 160 bits is hopeless at any rate.
func (a *API) fail(w http.ResponseWriter, r *http.Request, refusal *Error) *Error {
	// The server would otherwise wait for the body, to keep the connection.
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(bodyTimeout))
	if a.failuresOf(r).Allow() {
		return refusal
	}
	if a.underWay.enter("delayed", maxDelayed) {
		defer a.underWay.leave("delayed")
		time.Sleep(time.Second)
	}
	return errThrottled
}

// pace makes a call wait a little for its turn under the team's and the host's rates.
func (a *API) pace(ctx context.Context, team string) error {
	ctx, cancel := context.WithTimeout(ctx, a.Queue+time.Millisecond)
	defer cancel()
	if n := a.Teams.Quota(team).RequestsPerSecond; n > 0 && a.rates.get(team, n, n).Wait(ctx) != nil {
		return refuse(http.StatusTooManyRequests, "the team's quota is %d requests a second", n)
	}
	if n := a.RequestsPerSecond; n > 0 && a.rates.get("", n, n).Wait(ctx) != nil {
		return refuse(http.StatusTooManyRequests, "the server takes %d requests a second, by limits.requests_per_second", n)
	}
	return nil
}

// metered takes one of a team's places for large bodies once it turns out to be one.
type metered struct {
	io.ReadCloser
	places *counts
	key    string
	read   int
	large  bool
}

func (m *metered) Read(p []byte) (int, error) {
	if m.read > largeBody && !m.large {
		if m.large = m.places.enter(m.key, maxLargeBodies); !m.large {
			return 0, refuse(http.StatusTooManyRequests, "the team has %d large requests under way already", maxLargeBodies)
		}
	}
	n, err := m.ReadCloser.Read(p)
	m.read += n
	return n, err
}

func (m *metered) leave() {
	if m.large {
		m.places.leave(m.key)
	}
}
