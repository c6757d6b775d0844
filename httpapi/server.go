// Package httpapi serves E2B's API and the proxy into sandboxes. It is the only place that knows HTTP statuses.
package httpapi

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"agentenv/auth"
	"agentenv/internal/ids"
	"agentenv/sandbox"
	"agentenv/templates"
)

// Config is what the API serves.
type Config struct {
	Sandboxes *sandbox.Manager
	Templates *templates.Catalog
	Launcher  *sandbox.Launcher
	Replays   *Replays
	Collector *sandbox.Collector
	Keys      *auth.Keys
	Records   io.WriterTo
	// MaxTimeout is the furthest that a deadline can be set from now.
	MaxTimeout time.Duration
	Status     func(context.Context) (Status, error)
	// Alive returns a line about the server once that is seen not to be stuck.
	Alive   func() (string, error)
	Metrics http.Handler
}

// API holds the handlers.
type API struct {
	Config
	proxy *proxy
	// secret signs the links for uploads.
	secret string
	// answering is held shared by each control request.
	answering sync.RWMutex
}

// New returns the API.
func New(config Config) *API {
	return &API{Config: config, proxy: newProxy(config.Sandboxes), secret: ids.Hex(32)}
}

// Public returns the handler for the network. The key is checked before routing, so no route can be without it.
func (a *API) Public() http.Handler {
	router := newRouter(a.routes())
	return a.front(func(w http.ResponseWriter, r *http.Request) {
		// Prometheus can send a bearer token, and not every version another header.
		bearer, _ := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
		switch key := cmp.Or(r.Header.Get("X-API-Key"), bearer); {
		case key == "":
			writeError(w, r, refuse(http.StatusUnauthorized, "an API key is required in the X-API-Key header; agentenv env on the host makes one"))
		case !a.Keys.Valid(key):
			writeError(w, r, refuse(http.StatusUnauthorized, "the API key is not valid"))
		default:
			router.ServeHTTP(w, r)
		}
	})
}

// Admin returns the handler for the local socket, whose file permissions stand in for a key.
func (a *API) Admin() http.Handler {
	return a.front(newRouter(append(a.routes(), a.adminRoutes()...)).ServeHTTP)
}

// front sends traffic for a sandbox to the proxy, and the rest to control.
func (a *API) front(control http.HandlerFunc) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case a.proxy.serve(w, r): // first, because a sandbox has a /health too
		case r.Method == http.MethodGet && r.URL.Path == "/health":
			w.WriteHeader(http.StatusNoContent)
		case r.Method == http.MethodPut && strings.HasPrefix(r.URL.Path, uploadsPath):
			if err := a.upload(w, r); err != nil {
				writeError(w, r, err)
			}
		default:
			a.answering.RLock()
			defer a.answering.RUnlock()
			control(w, r)
		}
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
	return noContent(w, a.Collector.Collect(r.Context()))
}
