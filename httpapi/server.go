// Package httpapi serves E2B's API and the proxy into sandboxes. It is the only place that knows HTTP statuses.
package httpapi

import (
	"context"
	"net/http"
	"time"

	"github.com/julienschmidt/httprouter"

	"agentenv/auth"
	"agentenv/sandbox"
	"agentenv/templates"
)

// Config is what the API serves.
type Config struct {
	Sandboxes *sandbox.Manager
	Templates *templates.Catalog
	Builder   *templates.Builder
	Collector *sandbox.Collector
	Keys      *auth.Keys
	// MaxTimeout is the furthest that a deadline can be set from now.
	MaxTimeout time.Duration
	Status     func(context.Context) (Status, error)
}

// API holds the handlers.
type API struct {
	Config
	proxy *proxy
}

// New returns the API.
func New(config Config) *API {
	return &API{Config: config, proxy: newProxy(config.Sandboxes)}
}

// handler answers a request, or returns the error to answer with.
type handler func(http.ResponseWriter, *http.Request, httprouter.Params) error

type route struct {
	method, path string
	handle       handler
}

func (a *API) routes() []route {
	return []route{
		{http.MethodPost, "/sandboxes", a.create(v1Timeout)},
		{http.MethodPost, "/v2/sandboxes", a.create(v2Timeout)},
		{http.MethodGet, "/sandboxes", a.listRunning},
		{http.MethodGet, "/v2/sandboxes", a.list},
		{http.MethodGet, "/sandboxes/:id", a.get},
		{http.MethodDelete, "/sandboxes/:id", a.kill},
		{http.MethodPost, "/sandboxes/:id/connect", a.connect},
		{http.MethodPost, "/v2/sandboxes/:id/connect", a.connect},
		{http.MethodPost, "/sandboxes/:id/timeout", a.setTimeout},
		{http.MethodPost, "/sandboxes/:id/pause", a.pause},
		{http.MethodPost, "/sandboxes/:id/fork", a.fork},
		{http.MethodPost, "/sandboxes/:id/snapshots", a.snapshot},
		{http.MethodGet, "/snapshots", a.listSnapshots},
		// A reference can have a slash in it, which not every client escapes.
		{http.MethodDelete, "/templates/*ref", a.deleteTemplate},
	}
}

func newRouter(routes []route) http.Handler {
	// No redirects: the Python client does not follow them.
	router := &httprouter.Router{HandleMethodNotAllowed: true}
	router.NotFound = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		writeError(w, r, refuse(http.StatusNotFound, "agentenv has no route %s %.200q", r.Method, r.URL.Path))
	})
	router.MethodNotAllowed = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		writeError(w, r, refuse(http.StatusMethodNotAllowed, "the route %.200q does not take %.20s", r.URL.Path, r.Method))
	})
	for _, rt := range routes {
		router.Handle(rt.method, rt.path, func(w http.ResponseWriter, r *http.Request, params httprouter.Params) {
			if err := rt.handle(w, r, params); err != nil {
				writeError(w, r, err)
			}
		})
	}
	return router
}

// Public returns the handler for the network. The key is checked before routing, so no route can be without it.
func (a *API) Public() http.Handler {
	router := newRouter(a.routes())
	return a.front(func(w http.ResponseWriter, r *http.Request) {
		switch key := r.Header.Get("X-API-Key"); {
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
		default:
			control(w, r)
		}
	})
}
