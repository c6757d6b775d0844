package httpapi

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"log/slog"
	"net/http"
	"net/http/httputil"
	"strings"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/cluster"
	"agentenv/internal/sandbox"
)

const (
	// viaHeader carries a via. Only the port for other nodes reads it.
	viaHeader = "Agentenv-Via"
	maxHops   = 4
	// rerouteTime is how long a request waits for a node that is restarting, or for a sandbox that is moving.
	rerouteTime, reroutePause = 30 * time.Second, 100 * time.Millisecond
)

// via is what a gateway knows of a request that it passes on.
type via struct {
	// Who is nil for traffic and uploads, which carry their own proof.
	Who    *auth.Caller `json:"who,omitempty"`
	Remote string       `json:"remote"`
	TLS    bool         `json:"tls,omitempty"`
	Hops   int          `json:"hops"`
}

// directory answers for the sandboxes of the host, or of its cluster.
type directory interface {
	Get(id string) (sandbox.Sandbox, error)
	TeamOf(id string) string
	Select(sandbox.Query) iter.Seq[*sandbox.Sandbox]
	CountOf(team, templateID string) int
	Load(team string) sandbox.Load
}

// current must come before anything that depends on what the cluster holds, a key's validity included.
func (a *API) current() error {
	if a.Cluster == nil {
		return nil
	}
	return a.Cluster.Current()
}

// pass has another node answer. After an error nothing has been written, and after cluster.ErrUnreached nothing has been read either.
func (a *API) pass(w http.ResponseWriter, r *http.Request, to cluster.Node, who *auth.Caller) (err error) {
	v := visitOf(r.Context())
	if v.hops >= maxHops {
		return sandbox.ErrMoved
	}
	ctx, cancel := to.While(r.Context())
	defer cancel()
	out := r.WithContext(ctx)
	out.Body = io.NopCloser(r.Body) // it may be wanted for another try
	body := overlap(w, out)
	(&httputil.ReverseProxy{
		Transport: a.Cluster.Transport(), FlushInterval: -1, ErrorLog: slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
		Rewrite: func(pr *httputil.ProxyRequest) {
			known, _ := json.Marshal(via{who, r.RemoteAddr, r.TLS != nil, v.hops + 1})
			pr.Out.URL.Scheme, pr.Out.URL.Host, pr.Out.URL.RawQuery = "https", to.Address, r.URL.RawQuery
			pr.Out.Header["X-Forwarded-Proto"] = r.Header["X-Forwarded-Proto"]
			pr.Out.Header.Set(viaHeader, string(known))
			pr.Out.Header.Set(cluster.NodeHeader, to.ID)
		},
		ModifyResponse: func(resp *http.Response) error {
			for name := range resp.Header { // those for browsers would be there twice
				w.Header().Del(name)
			}
			body.answering(resp.StatusCode)
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, failed error) {
			body.answering(http.StatusBadGateway)
			err = a.Cluster.Failed(to, failed)
		},
	}).ServeHTTP(w, out)
	v.passed = err == nil
	return err
}

// persist tries again while that is safe and may help.
func (a *API) persist(ctx context.Context, try func(first bool) error) error {
	for deadline, first := time.Now().Add(rerouteTime), true; ; first = false {
		err := try(first)
		if !errors.Is(err, cluster.ErrUnreached) && !errors.Is(err, sandbox.ErrMoved) || time.Now().After(deadline) || ctx.Err() != nil {
			return err
		}
		if !first {
			time.Sleep(reroutePause)
		}
		_ = a.Cluster.Sync()
	}
}

// routed has a control request answered where route says. settled means that another node has chosen this one.
func (a *API) routed(route func(r *http.Request, name string, body []byte, settled bool) (cluster.Node, error), next handler) handler {
	if a.Cluster == nil {
		return next
	}
	return func(w http.ResponseWriter, r *http.Request, name string) error {
		body, err := readBody(w, r)
		if err != nil {
			return err
		}
		return a.persist(r.Context(), func(first bool) error {
			r.Body, r.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
			to, err := route(r, name, body, first && visitOf(r.Context()).hops > 0)
			if err != nil {
				return err
			}
			defer to.Done()
			if to.Self {
				return next(w, r, name)
			}
			return a.pass(w, r, to, new(caller(r)))
		})
	}
}

var here = cluster.Node{Self: true, Done: func() {}}

// atOwner is routed for a route on one sandbox.
func (a *API) atOwner(rt route) handler {
	if a.Cluster == nil {
		return rt.handle
	}
	intent := cluster.Use
	switch _, action, _ := strings.Cut(rt.path, "{id}"); action {
	case "":
		intent = cluster.Look
	case "/connect":
		intent = cluster.Resume
	case "/rollback":
		intent = cluster.RollBack
	}
	return a.routed(func(r *http.Request, id string, body []byte, settled bool) (cluster.Node, error) {
		var to struct{ SnapshotID string }
		// Before a takeover, which ends a VM that could yet come back with its node.
		if s, _ := a.Cluster.Get(id); intent == cluster.RollBack && s.State == sandbox.Lost && s.Snapshot == "" && (json.Unmarshal(body, &to) != nil || to.SnapshotID == "") {
			return here, fmt.Errorf("sandbox %s cannot be rolled back: %w", id, sandbox.ErrNothingSaved)
		}
		return a.locate(r.Context(), id, intent, settled)
	}, func(w http.ResponseWriter, r *http.Request, id string) error {
		if _, mine := a.Sandboxes.Record(id); !mine && rt.method == http.MethodDelete {
			return noContent(w, a.Cluster.Discard(id))
		}
		return a.unlessMoved(id, rt.handle(w, r, id))
	})
}

// locate returns the node for a sandbox. If that is this one, it has the sandbox, unless it is only to look at one whose node is lost.
func (a *API) locate(ctx context.Context, id string, intent cluster.Intent, settled bool) (cluster.Node, error) {
	if settled && intent != cluster.Look {
		return here, a.Cluster.Take(ctx, id)
	}
	to, orphan, err := a.Cluster.Route(id, intent)
	if orphan || err != nil {
		return here, err
	}
	if to.Self {
		if err = a.Cluster.Take(ctx, id); err != nil {
			to.Done()
		}
	}
	return to, err
}

// unlessMoved turns the failure to find a sandbox that has just left into one that is tried again.
func (a *API) unlessMoved(id string, err error) error {
	if _, mine := a.Sandboxes.Record(id); !mine && errors.Is(err, sandbox.ErrNotFound) && a.Cluster.Sync() == nil {
		if _, missing := a.Cluster.Get(id); missing == nil {
			return sandbox.ErrMoved
		}
	}
	return err
}

// atBuilder is routed for a route on the builds of a template, which the path or else the body names.
func (a *API) atBuilder(next handler) handler {
	return a.routed(func(r *http.Request, ref string, body []byte, settled bool) (cluster.Node, error) {
		if settled {
			return here, nil
		} else if t, err := a.Templates.Find(caller(r), ref); err == nil {
			return a.Cluster.Builder(t.ID, false)
		} else if a.Cluster.HasBuilder(ref) { // the ID of one that is yet to be built
			return a.Cluster.Builder(ref, false)
		}
		var req reserveRequest
		_ = json.Unmarshal(body, &req) // the handler says what is wrong with it
		if id, err := a.Templates.IDOf(caller(r), cmp.Or(ref, req.Name, req.Alias)); err == nil {
			return a.Cluster.Builder(id, r.URL.Path == reservePath)
		}
		return here, nil
	}, next)
}

// routeUpload is upload on the node that gave the link, since only that knows its secret.
func (a *API) routeUpload(w http.ResponseWriter, r *http.Request, v *visit) error {
	if err := a.current(); err != nil {
		return err
	}
	if templateID, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, uploadsPath), "/"); a.Cluster != nil && v.hops == 0 {
		if to, _ := a.Cluster.Builder(templateID, false); !to.Self {
			defer keepOpen(r.Context(), false)()
			r.Body = io.NopCloser(unstalled{r.Body, http.NewResponseController(w)})
			return a.pass(w, r, to, nil)
		}
	}
	return a.upload(w, r, v)
}

// routeTraffic passes traffic on, or else calls local with a request that ends if this node has to stop serving. wakes says that it may resume the sandbox.
func (a *API) routeTraffic(w http.ResponseWriter, r *http.Request, id string, wakes bool, local func(*http.Request) error) error {
	if a.Cluster == nil {
		return local(r)
	}
	return a.persist(r.Context(), func(first bool) error {
		serving, err := a.Cluster.Serving()
		if err != nil {
			return err
		}
		s, err := a.Cluster.Get(id)
		if err != nil {
			return err
		}
		to, intent := here, cluster.Look
		if s.State == sandbox.Paused && wakes && s.AutoResume != 0 && !s.Pause.DiskOnly && !s.Pause.Moving {
			intent = cluster.Resume
		}
		if _, mine := a.Sandboxes.Record(id); !mine || intent != cluster.Look || a.Cluster.Ready() == nil {
			if to, err = a.locate(r.Context(), id, intent, first && visitOf(r.Context()).hops > 0); err != nil {
				return err
			}
		}
		defer to.Done()
		if !to.Self {
			return a.pass(w, r, to, nil)
		} else if _, mine := a.Sandboxes.Record(id); !mine && intent == cluster.Look {
			return sandbox.NoSandbox(id)
		}
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		defer context.AfterFunc(serving, cancel)()
		return a.unlessMoved(id, local(r.WithContext(ctx)))
	})
}

// forTraffic is Get, and asks etcd only about a sandbox that does not seem to be running.
func (a *API) forTraffic(id string) (sandbox.Sandbox, error) {
	s, err := a.directory.Get(id)
	if a.Cluster == nil || s.State == sandbox.Running {
		return s, err
	} else if err := a.Cluster.Current(); err != nil {
		return s, err
	}
	return a.directory.Get(id)
}
