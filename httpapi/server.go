// Package httpapi serves E2B's API and the proxy into sandboxes. It is the only place that knows HTTP statuses.
package httpapi

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/membership"
	"agentenv/internal/cluster/ownership"
	"agentenv/internal/dashboard"
	"agentenv/internal/engine"
	"agentenv/internal/ids"
	"agentenv/internal/sandbox"
	"agentenv/internal/service"
	"agentenv/internal/templates"
	"agentenv/internal/volumestore"
)

// Config is what the API serves.
type Config struct {
	Directory service.Directory
	Manager   *sandbox.Manager
	Bulk      *sandbox.Bulk
	Sandboxes *service.Sandboxes
	Templates *service.Templates
	Catalog   *templates.Catalog
	Builder   *build.Builder
	Mirrors   *service.Mirrors
	Pools     *service.Pools
	Meter     *service.Meter
	Kernels   *engine.Kernels
	Teams     *auth.Teams
	// TeamService makes and deletes teams.
	TeamService *service.Teams
	Costs       *service.Costs
	Replays     *Replays
	Histories   *service.Histories
	Inspector   *service.Inspector
	Exits       *service.Exits
	Volumes     *service.Volumes
	VolumeFiles *volumestore.Client
	// Cluster is nil on a host that is on its own.
	Cluster *Cluster
	// Collect deletes at once all that is unused.
	Collect func(context.Context) error
	Host    Host
	Records io.WriterTo
	Audit   *slog.Logger
	// MaxTimeout is the furthest that a deadline can be set from now.
	MaxTimeout time.Duration
	// RequestsPerSecond bounds the control requests of all teams, unless it is zero. One waits for its turn for up to Queue.
	RequestsPerSecond int
	Queue             time.Duration
}

// Cluster is what the API needs to be a node of a cluster.
type Cluster struct {
	Router  *service.Router
	Nodes   membership.Nodes
	Fencing *membership.Fencing
	Drainer *ownership.Drainer
	Peers   *cluster.Client
}

// Host answers the operator's questions about this host.
type Host interface {
	Status(context.Context) (Status, error)
	// Alive returns a line about the server once that is seen not to be stuck.
	Alive() (string, error)
	Metrics() http.Handler
	// ProbeVMM makes new VMs run on a VMM that has just been installed.
	ProbeVMM(context.Context) error
}

// API has the handlers for the three kinds of socket: public, local, and for other nodes.
type API struct {
	Config
	throttle *throttle
	auditor  *auditor
	gateway  *gateway
	proxy    *proxy
	creates  createRoutes
	uploads  uploadRoutes
	sessions sessionRoutes
	// answering is held shared by each control request.
	answering sync.RWMutex
}

// New returns the API.
func New(config Config) *API {
	a := &API{Config: config, auditor: &auditor{log: config.Audit}, gateway: &gateway{config.Cluster}}
	a.throttle = &throttle{teams: config.Teams, perSecond: config.RequestsPerSecond, queue: config.Queue}
	a.proxy = newProxy(config.Manager, config.Directory, a.gateway, a.throttle)
	a.sessions = sessionRoutes{auth.Sessions{Teams: config.Teams}, a.gateway, a.throttle}
	a.creates = createRoutes{&a.Config}
	a.uploads = uploadRoutes{builder: config.Builder, teams: config.Teams, throttle: a.throttle, secret: ids.Hex(32)}
	return a
}

// Public returns the handler for the network. The key is checked before routing, so no route can be without it.
func (a *API) Public() http.Handler {
	router := newRouter(append(a.routes(), a.sessions.routes()...))
	return a.front(func(w http.ResponseWriter, r *http.Request, info *requestInfo) (err error) {
		key := credentialOf(r)
		if key == "" {
			return a.throttle.fail(w, r, refuse(http.StatusUnauthorized, "an API key is required in the X-API-Key header; agentenv env on the host makes one"))
		}
		if err := a.gateway.refresh(); err != nil {
			return err
		}
		if info.who, err = a.sessions.identify(key); err != nil {
			return a.throttle.fail(w, r, refuse(http.StatusUnauthorized, "%v", err))
		}
		defer keepOpen(r.Context(), true)()
		team, underWay := info.who.Team, &a.throttle.underWay
		if !underWay.enter("calls "+team, maxTeamCalls) {
			return refuse(http.StatusTooManyRequests, "the team has %d requests under way already", maxTeamCalls)
		}
		defer underWay.leave("calls " + team)
		if err := a.throttle.wait(r.Context(), team); err != nil {
			return err
		}
		// The key may have been revoked during that wait.
		if _, err := a.sessions.identify(key); err != nil {
			return refuse(http.StatusUnauthorized, "%v", err)
		}
		body := &meteredBody{ReadCloser: r.Body, places: underWay, key: "bodies " + team}
		defer body.leave()
		r.Body = body
		a.answer(router, w, r)
		return nil
	})
}

// Admin returns the handler for the local socket, whose file permissions stand in for a key.
func (a *API) Admin() http.Handler {
	router := newRouter(slices.Concat(a.routes(), a.sessions.routes(), adminRoutes{&a.Config}.routes()))
	return a.front(func(w http.ResponseWriter, r *http.Request, info *requestInfo) error {
		info.who = auth.Root
		// An operator must be able to look at a node that is out of its cluster.
		if !strings.HasPrefix(r.URL.Path, "/admin/") && r.URL.Path != "/metrics" {
			if err := a.gateway.refresh(); err != nil {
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
func (a *API) front(control func(http.ResponseWriter, *http.Request, *requestInfo) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r, info := withRequestInfo(r)
		var err error
		switch {
		case a.proxy.serve(w, r): // first, because a sandbox has a /health too
			if info.refusal == nil {
				return
			}
		case r.Method == http.MethodGet && r.URL.Path == "/health":
			err = noContent(w, a.gateway.healthy())
		case r.Method == http.MethodPut && strings.HasPrefix(r.URL.Path, UploadsPath):
			err = a.gateway.upload(w, r, a.uploads.receive)
		case strings.HasPrefix(r.URL.Path, contentPath):
			if err := a.volumeContent(w, r); err != nil {
				writeContentError(w, r, err)
			}
			if info.refusal == nil { // like the files in a sandbox, these are not recorded
				return
			}
		case r.Method == http.MethodGet && (r.URL.Path == keySetPath || r.URL.Path == discoveryPath):
			err = a.publishKeys(w, r)
		case r.Method == http.MethodGet && strings.HasPrefix(r.URL.Path+"/", dashboard.Path+"/"):
			dashboard.Serve(w, r)
		case r.Method == http.MethodPost && r.URL.Path == sessionPath:
			err = a.sessions.redeem(w, r)
		default:
			err = control(w, r, info)
		}
		if err != nil {
			writeError(w, r, err)
		}
		a.auditor.record(r, info)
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
