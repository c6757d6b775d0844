package httpapi

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"net/http/httputil"
	"strings"

	"agentenv/internal/auth"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/placement"
	"agentenv/internal/pipe"
	"agentenv/internal/sandbox"
	"agentenv/internal/service"
)

const (
	// viaHeader carries a via. Only the port for other nodes reads it.
	viaHeader = "Agentenv-Via"
	maxHops   = 4
)

// via is what a gateway knows of a request that it forwards.
type via struct {
	// Who is nil for traffic and uploads, which carry their own proof.
	Who    *auth.Caller `json:"who,omitempty"`
	Remote string       `json:"remote"`
	TLS    bool         `json:"tls,omitempty"`
	Hops   int          `json:"hops"`
}

type viaKey struct{}

// gateway forwards requests to the node that service.Router chooses. Outside a cluster, it lets this host answer them all.
type gateway struct{ cluster *Cluster }

// refresh must come before anything that depends on what the cluster holds, a key's validity included.
func (g *gateway) refresh() error {
	if g.cluster == nil {
		return nil
	}
	return g.cluster.Router.Session.Refresh()
}

// healthy lets a load balancer pass over a node that is cut off.
func (g *gateway) healthy() error {
	if g.cluster == nil {
		return nil
	}
	return g.cluster.Router.Session.Healthy()
}

// forward has another node answer. After an error nothing has been written, and after cluster.ErrUnreached nothing has been read either.
func (g *gateway) forward(w http.ResponseWriter, r *http.Request, to cluster.Peer, who *auth.Caller) (err error) {
	info := infoOf(r.Context())
	if info.hops >= maxHops {
		return sandbox.ErrMoved
	}
	ctx, cancel := to.While(r.Context())
	defer cancel()
	out := r.WithContext(ctx)
	out.Body = io.NopCloser(r.Body) // it may be needed for another try
	body := pipe.NewDuplex(w, out)
	(&httputil.ReverseProxy{
		Transport: g.cluster.Peers.Transport, FlushInterval: -1, ErrorLog: slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
		Rewrite: func(pr *httputil.ProxyRequest) {
			known, _ := json.Marshal(via{who, r.RemoteAddr, r.TLS != nil, info.hops + 1})
			pr.Out.URL.Scheme, pr.Out.URL.Host, pr.Out.URL.RawQuery = "https", to.Address, r.URL.RawQuery
			pr.Out.Header["X-Forwarded-Proto"] = r.Header["X-Forwarded-Proto"]
			pr.Out.Header.Set(viaHeader, string(known))
			pr.Out.Header.Set(cluster.NodeHeader, to.ID)
		},
		ModifyResponse: func(resp *http.Response) error {
			for name := range resp.Header { // both nodes set the headers for browsers, which must appear once
				w.Header().Del(name)
			}
			body.BeforeAnswer(resp.StatusCode)
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, failed error) {
			body.BeforeAnswer(http.StatusBadGateway)
			err = g.cluster.Peers.Failed(to, failed)
		},
	}).ServeHTTP(w, out)
	info.forwarded = err == nil
	return err
}

// routed wraps the handler of a control request, so that it runs where route sends it. The body is kept for further tries.
func (g *gateway) routed(next handler, route func(r *http.Request, name string, body []byte, req service.Request) error) handler {
	if g.cluster == nil {
		return next
	}
	return func(w http.ResponseWriter, r *http.Request, name string) error {
		body, err := readBody(w, r)
		if err != nil {
			return err
		}
		rewound := func() *http.Request {
			r.Body, r.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
			return r
		}
		return route(r, name, body, service.Request{
			Forwarded: infoOf(r.Context()).hops > 0,
			Here:      func(context.Context) error { return next(w, rewound(), name) },
			There:     func(to cluster.Peer) error { return g.forward(w, rewound(), to, new(caller(r))) },
		})
	}
}

// atOwner is for a route on one sandbox.
func (g *gateway) atOwner(intent placement.Intent, next handler) handler {
	return g.routed(next, func(r *http.Request, id string, body []byte, req service.Request) error {
		var asked struct {
			SnapshotID string
			Memory     *bool
		}
		_ = json.Unmarshal(body, &asked) // the handler refuses a bad body
		if intent == placement.Resume && isFalse(asked.Memory) {
			return g.cluster.Router.ToOwner(r.Context(), id, placement.Restart, req)
		}
		if intent == placement.RollBack && asked.SnapshotID == "" {
			if err := g.cluster.Router.CheckRollback(id); err != nil {
				return err
			}
		}
		return g.cluster.Router.ToOwner(r.Context(), id, intent, req)
	})
}

// atBuilder is for a route on the builds of the template in its path.
func (g *gateway) atBuilder(next handler) handler {
	return g.routed(next, func(r *http.Request, ref string, _ []byte, req service.Request) error {
		return g.cluster.Router.ToBuilder(r.Context(), caller(r), ref, false, req)
	})
}

// atNewBuilder is for the route that reserves a build, whose body names the template.
func (g *gateway) atNewBuilder(next handler) handler {
	return g.routed(next, func(r *http.Request, _ string, body []byte, req service.Request) error {
		var named reserveRequest
		_ = json.Unmarshal(body, &named) // the handler says what is wrong with it
		return g.cluster.Router.ToBuilder(r.Context(), caller(r), cmp.Or(named.Name, named.Alias), true, req)
	})
}

// byIdempotencyKey sends all creates with one Idempotency-Key to one node, which then places the first.
func (g *gateway) byIdempotencyKey(next handler) handler {
	return g.routed(next, func(r *http.Request, _ string, _ []byte, req service.Request) error {
		key := r.Header.Get("Idempotency-Key")
		req.Forwarded = req.Forwarded || key == "" // without a key, this node is as good as any
		return g.cluster.Router.ByName(r.Context(), caller(r).Team+"/"+key, req)
	})
}

// atNewHome is for the route that makes a volume. All that ask for one name meet on one node, where only the first gets it.
func (g *gateway) atNewHome(next handler) handler {
	return g.routed(next, func(r *http.Request, _ string, body []byte, req service.Request) error {
		var named newVolume
		_ = json.Unmarshal(body, &named) // the handler says what is wrong with it
		return g.cluster.Router.ToOpenNode(r.Context(), caller(r).Team+"/"+named.Name, req)
	})
}

// atHome is for a route on the files of one volume.
func (g *gateway) atHome(volumes *service.Volumes, next handler) handler {
	return g.routed(next, func(r *http.Request, id string, _ []byte, req service.Request) error {
		v, err := volumes.Find(caller(r), id)
		if err != nil {
			return err
		}
		return g.cluster.Router.ToPeer(r.Context(), func() (cluster.Peer, error) { return volumes.Home(v) }, req)
	})
}

// upload sends an archive to the node that gave its link, since only that node knows the link's secret.
func (g *gateway) upload(w http.ResponseWriter, r *http.Request, receive func(http.ResponseWriter, *http.Request) error) error {
	if err := g.refresh(); err != nil {
		return err
	}
	if g.cluster == nil || infoOf(r.Context()).hops > 0 {
		return receive(w, r)
	}
	templateID, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, UploadsPath), "/")
	target, _ := g.cluster.Router.Placer.Builder(templateID)
	if target.Self {
		return receive(w, r)
	}
	defer keepOpen(r.Context(), false)()
	r.Body = io.NopCloser(deadlineReader{r.Body, http.NewResponseController(w)})
	return g.forward(w, r, target.Peer, nil)
}

// traffic forwards a request for a sandbox's port, or else calls local.
func (g *gateway) traffic(w http.ResponseWriter, r *http.Request, id string, mayResume bool, local func(*http.Request) error) error {
	if g.cluster == nil {
		return local(r)
	}
	return g.cluster.Router.Traffic(r.Context(), id, mayResume, service.Request{
		Forwarded: infoOf(r.Context()).hops > 0,
		Here:      func(ctx context.Context) error { return local(r.WithContext(ctx)) },
		There:     func(to cluster.Peer) error { return g.forward(w, r, to, nil) },
	})
}
