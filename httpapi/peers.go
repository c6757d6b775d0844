package httpapi

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/cluster"
	"agentenv/internal/sandbox"
)

// Peers returns the handler for the other nodes, whose certificates stand in for a key: their own calls, and the requests that they pass on.
func (a *API) Peers() http.Handler {
	calls := http.NewServeMux()
	serveCall(a, calls, cluster.CallCreate, func(ctx context.Context, c peerCreate) (Connection, error) {
		return a.startHere(ctx, c.Who, &c.Create, c.Timeout, c.Request)
	})
	serveCall(a, calls, cluster.CallChild, func(ctx context.Context, c cluster.Child) (sandbox.Sandbox, error) {
		return a.Sandboxes.CreateChild(ctx, c.Snapshot, c.Sandbox, c.Timeout)
	})
	serveCall(a, calls, cluster.CallKill, func(ctx context.Context, id string) (any, error) { return nil, a.Sandboxes.Kill(ctx, id) })
	serveCall(a, calls, cluster.CallResume, func(ctx context.Context, r cluster.Resumption) (any, error) {
		return nil, a.Cluster.Resume(context.WithoutCancel(ctx), r)
	})
	serveCall(a, calls, cluster.CallDrain, func(ctx context.Context, _ any) (any, error) { return nil, a.Cluster.Drain(ctx) })
	calls.HandleFunc("POST "+cluster.CallAnswer, func(w http.ResponseWriter, r *http.Request) { // it must not wait for etcd
		q, _ := readJSON[cluster.Question](w, r)
		_ = writeJSON(w, http.StatusOK, a.Cluster.Answer(q))
	})

	router := newRouter(a.routes())
	passed := a.front(func(w http.ResponseWriter, r *http.Request, v *visit) error {
		if v.who == (auth.Caller{}) {
			return refuse(http.StatusUnauthorized, "the gateway has named no caller")
		} else if err := a.current(); err != nil {
			return err
		}
		a.answer(router, w, r)
		return nil
	})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer keepOpen(r.Context(), true)()
		var known via
		switch {
		case r.Header.Get(cluster.NodeHeader) != a.Cluster.ID():
			writeError(w, r, refuse(http.StatusServiceUnavailable, "the node that this was for has been replaced by another at its address"))
		case json.Unmarshal([]byte(r.Header.Get(viaHeader)), &known) != nil:
			calls.ServeHTTP(w, r)
		default:
			r = r.WithContext(context.WithValue(r.Context(), viaKey{}, known))
			if r.RemoteAddr = known.Remote; !known.TLS {
				r.TLS = nil
			}
			r.Header.Del(viaHeader)
			r.Header.Del(cluster.NodeHeader)
			passed.ServeHTTP(w, r)
		}
	})
}

type viaKey struct{}

func serveCall[In, Out any](a *API, mux *http.ServeMux, path string, fn func(context.Context, In) (Out, error)) {
	mux.Handle("POST "+path, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		a.answering.RLock()
		defer a.answering.RUnlock()
		route{handle: func(w http.ResponseWriter, r *http.Request, _ string) error {
			var in In
			// It can be larger than the client's request was.
			if err := json.NewDecoder(r.Body).Decode(&in); err != nil {
				return badRequest("decode %s: %v", path, err)
			}
			_, _ = io.Copy(io.Discard, r.Body) // only then does the server notice a caller that leaves
			if err := a.current(); err != nil {
				return err
			}
			out, err := fn(r.Context(), in)
			if err != nil {
				return err
			}
			return writeJSON(w, http.StatusOK, out)
		}}.serve(w, r, "")
	}))
}

// peerCreate is a create that a gateway has checked and placed.
type peerCreate struct {
	Who     auth.Caller   `json:"who"`
	Create  createRequest `json:"create"`
	Timeout time.Duration `json:"timeout"`
	Request string        `json:"request,omitempty"`
}

// start creates a sandbox on the node that suits it best.
func (a *API) start(ctx context.Context, req *createRequest, timeout time.Duration, request string) (answer Connection, err error) {
	who := visitOf(ctx).who
	if a.Cluster == nil {
		return a.startHere(ctx, who, req, timeout, request)
	}
	size, err := req.size()
	if err != nil {
		return answer, err
	}
	outline, err := a.Templates.Outline(who, req.TemplateID, size)
	if err = cmp.Or(req.apply(new(sandbox.Spec)), err); err != nil {
		return answer, err
	}
	err = a.persist(ctx, func(bool) error {
		to, err := a.Cluster.Place(cluster.Need{Load: outline.Load, Snapshot: outline.Snapshot, Template: outline.Name, AnyVMM: outline.Portable})
		if err != nil {
			return err
		}
		defer to.Done()
		if to.Self {
			answer, err = a.startHere(ctx, who, req, timeout, request)
			return err
		}
		return a.Cluster.Call(ctx, to, cluster.CallCreate, peerCreate{who, *req, timeout, request}, &answer)
	})
	return answer, err
}

// atKeeper sends all creates with one Idempotency-Key to one node, which then places the first.
func (a *API) atKeeper(next handler) handler {
	return a.routed(func(r *http.Request, _ string, _ []byte, settled bool) (cluster.Node, error) {
		if key := r.Header.Get("Idempotency-Key"); key != "" && !settled {
			return a.Cluster.KeeperOf(caller(r).Team + "/" + key)
		}
		return here, nil
	}, next)
}
