// Package httpapi serves E2B's API and the proxy into sandboxes. It is the only place that knows HTTP statuses.
package httpapi

import (
	"cmp"
	"context"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/archive"
	"agentenv/internal/ids"
	"agentenv/internal/sandbox"
	"agentenv/internal/templates"
)

// Config is what the API serves.
type Config struct {
	Sandboxes *sandbox.Manager
	Templates *templates.Catalog
	Launcher  *sandbox.Launcher
	Replays   *Replays
	Collector *sandbox.Collector
	Teams     *auth.Teams
	// Archive is nil without a bucket, and Cluster on a host that is on its own.
	Archive *archive.Archive
	Cluster *cluster.Cluster
	Audit   *slog.Logger
	Records io.WriterTo
	// MaxTimeout is the furthest that a deadline can be set from now.
	MaxTimeout time.Duration
	// RequestsPerSecond bounds the control requests of all teams, unless it is zero. One waits for its turn for up to Queue.
	RequestsPerSecond int
	Queue             time.Duration
	Status            func(context.Context) (Status, error)
	// Alive returns a line about the server once that is seen not to be stuck.
	Alive   func() (string, error)
	Metrics http.Handler
}

// API holds the handlers.
type API struct {
	Config
	proxy     *proxy
	directory directory
	// secret signs the links for uploads.
	secret string
	// answering is held shared by each control request.
	answering sync.RWMutex

	failures, refusals, rates buckets
	underWay                  counts
	unrecorded                atomic.Int64
}

// New returns the API.
func New(config Config) *API {
	a := &API{Config: config, secret: ids.Hex(32), directory: config.Sandboxes}
	if a.Cluster != nil {
		a.directory = a.Cluster
	}
	a.proxy = newProxy(a)
	return a
}

// Public returns the handler for the network. The key is checked before routing, so no route can be without it.
func (a *API) Public() http.Handler {
	router := newRouter(a.routes())
	return a.front(func(w http.ResponseWriter, r *http.Request, v *visit) (err error) {
		// Prometheus can send a bearer token, and not every version another header.
		bearer, _ := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
		key := cmp.Or(r.Header.Get("X-API-Key"), bearer)
		if key == "" {
			return a.fail(w, r, refuse(http.StatusUnauthorized, "an API key is required in the X-API-Key header; agentenv env on the host makes one"))
		} else if err := a.current(); err != nil {
			return err
		} else if v.who, err = a.Teams.Identify(key); err != nil {
			return a.fail(w, r, refuse(http.StatusUnauthorized, "%v", err))
		}
		defer keepOpen(r.Context(), true)()
		if !a.underWay.enter("calls "+v.who.Team, maxTeamCalls) {
			return refuse(http.StatusTooManyRequests, "the team has %d requests under way already", maxTeamCalls)
		}
		defer a.underWay.leave("calls " + v.who.Team)
		if err := a.pace(r.Context(), v.who.Team); err != nil {
			return err
		}
		// Again, since the key may have been revoked during that wait.
		if _, err := a.Teams.Identify(key); err != nil {
			return refuse(http.StatusUnauthorized, "%v", err)
		}
		body := &metered{ReadCloser: r.Body, places: &a.underWay, key: "bodies " + v.who.Team}
		defer body.leave()
		r.Body = body
		a.answer(router, w, r)
		return nil
	})
}

// Admin returns the handler for the local socket, whose file permissions stand in for a key.
func (a *API) Admin() http.Handler {
	router := newRouter(append(a.routes(), a.adminRoutes()...))
	return a.front(func(w http.ResponseWriter, r *http.Request, v *visit) error {
		if v.who = auth.Root; !strings.HasPrefix(r.URL.Path, "/admin/") && r.URL.Path != "/metrics" {
			if err := a.current(); err != nil {
				return err
			}
		}
		a.answer(router, w, r)
		return nil
	})
}

func (a *API) answer(router http.Handler, w http.ResponseWriter, r *http.Request) {
	a.answering.RLock()
	defer a.answering.RUnlock()
	router.ServeHTTP(w, r)
}

// front sends traffic for a sandbox to the proxy, and the rest to control.
func (a *API) front(control func(http.ResponseWriter, *http.Request, *visit) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r, v := withVisit(r)
		var err error
		switch {
		case a.proxy.serve(w, r): // first, because a sandbox has a /health too
			if v.refusal == nil {
				return
			}
		case r.Method == http.MethodGet && r.URL.Path == "/health":
			if a.Cluster != nil { // so that a load balancer passes over a node that is cut off
				_, err = a.Cluster.Serving()
				err = cmp.Or(err, a.Cluster.Ready())
			}
			err = noContent(w, err)
		case r.Method == http.MethodPut && strings.HasPrefix(r.URL.Path, uploadsPath):
			err = a.routeUpload(w, r, v)
		default:
			err = control(w, r, v)
		}
		if err != nil {
			writeError(w, r, err)
		}
		a.audit(r, v)
	})
}

// Settled is closed once the control requests under way have been answered. Unlike traffic for a sandbox, they all end.
func (a *API) Settled() <-chan struct{} {
	settled := make(chan struct{})
	go func() {
		a.answering.Lock()
		defer a.answering.Unlock()
		close(settled)
	}()
	return settled
}

// Refusing answers every request with the reason why the server cannot start.
func Refusing(reason string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Should-Retry", "false")
		w.Header().Set("Connection", "close")
		_ = writeJSON(w, http.StatusServiceUnavailable, refuse(http.StatusServiceUnavailable, "the server cannot start: %s", reason))
	})
}

func (a *API) serverMetrics(w http.ResponseWriter, r *http.Request, _ string) error {
	a.Metrics.ServeHTTP(w, r)
	return nil
}

func (a *API) collect(w http.ResponseWriter, r *http.Request, _ string) error {
	err := a.Collector.Collect(r.Context())
	if err == nil && a.Archive != nil {
		if err = a.Archive.Tend(r.Context()); err == nil {
			err = a.Archive.Sweep(r.Context(), 0)
		}
	}
	return noContent(w, err)
}
