package httpapi

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/membership"
	"agentenv/internal/cluster/ownership"
	"agentenv/internal/cluster/placement"
	"agentenv/internal/history"
	"agentenv/internal/pipe"
	"agentenv/internal/sandbox"
	"agentenv/internal/service"
)

// Peers returns the handler for the other nodes, whose certificates stand in for a key: their own calls, and the requests that they pass on.
func (a *API) Peers() http.Handler {
	calls := http.NewServeMux()
	serveCall(a, calls, cluster.CallCreate, func(ctx context.Context, c peerCreate) (Connection, error) {
		return a.creates.startHere(ctx, c.Who, &c.Create, c.Timeout, c.Request)
	})
	serveCall(a, calls, cluster.CallChild, func(ctx context.Context, c placement.Child) (sandbox.Sandbox, error) {
		return a.Manager.CreateChild(ctx, c.Snapshot, c.Sandbox, c.Timeout)
	})
	serveCall(a, calls, cluster.CallKill, func(ctx context.Context, id string) (any, error) { return nil, a.Manager.Kill(ctx, id) })
	serveCall(a, calls, cluster.CallResume, func(ctx context.Context, r ownership.Resumption) (any, error) {
		return nil, a.Cluster.Router.Owner.Resume(context.WithoutCancel(ctx), r)
	})
	serveCall(a, calls, cluster.CallDrain, func(ctx context.Context, _ any) (any, error) { return nil, a.Cluster.Drainer.Drain(ctx) })
	serveCall(a, calls, cluster.CallVolumeUsage, func(ctx context.Context, _ any) (map[string]int64, error) { return a.VolumeFiles.List(ctx) })
	calls.Handle("POST "+cluster.CallVolume, pipe.Serve(func(ctx context.Context, id string) (func(net.Conn), error) {
		server, err := a.VolumeFiles.DialNFS(ctx, id)
		return func(peer net.Conn) { pipe.Join(context.Background(), peer, server) }, err
	}))
	serveCall(a, calls, cluster.CallEnding, func(_ context.Context, id string) (*history.Ending, error) { return a.Histories.Store.Ending(id), nil })
	serveCall(a, calls, cluster.CallEndings, func(_ context.Context, team string) ([]history.Ending, error) {
		return a.Histories.Store.Recent(team), nil
	})
	serveCall(a, calls, cluster.CallJobs, func(_ context.Context, team string) ([]build.Job, error) { return a.Builder.Jobs.Of(team), nil })
	serveCall(a, calls, cluster.CallHistory, func(_ context.Context, q service.HistoryQuery) (map[int64][]byte, error) {
		return a.Histories.Store.Read(q.Part, q.Whole)
	})
	serveCall(a, calls, cluster.CallImage, func(ctx context.Context, id string) (string, error) { return a.Inspector.ImageOf(ctx, id) })
	calls.Handle("POST "+cluster.CallFiles, pipe.Serve(a.lendFiles))
	calls.HandleFunc("POST "+cluster.CallAnswer, func(w http.ResponseWriter, r *http.Request) { // it must not wait for etcd
		q, _ := readJSON[membership.Question](w, r)
		_ = writeJSON(w, http.StatusOK, a.Cluster.Fencing.Answer(q))
	})

	router := newRouter(a.routes())
	forwarded := a.front(func(w http.ResponseWriter, r *http.Request, info *requestInfo) error {
		if info.who == (auth.Caller{}) {
			return refuse(http.StatusUnauthorized, "the gateway has named no caller")
		}
		if err := a.gateway.refresh(); err != nil {
			return err
		}
		a.answer(router, w, r)
		return nil
	})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer keepOpen(r.Context(), true)()
		var known via
		switch {
		case r.Header.Get(cluster.NodeHeader) != a.Cluster.Router.View.State.Self:
			writeError(w, r, refuse(http.StatusServiceUnavailable, "the node that this was for has been replaced by another at its address"))
		case json.Unmarshal([]byte(r.Header.Get(viaHeader)), &known) != nil:
			calls.ServeHTTP(w, r)
		default:
			r = r.WithContext(context.WithValue(r.Context(), viaKey{}, known))
			r.RemoteAddr = known.Remote
			if !known.TLS {
				r.TLS = nil
			}
			r.Header.Del(viaHeader)
			r.Header.Del(cluster.NodeHeader)
			forwarded.ServeHTTP(w, r)
		}
	})
}

// lendFiles lets another node read the files of one of this node's sandboxes, for as long as its connection lasts.
func (a *API) lendFiles(ctx context.Context, id string) (func(net.Conn), error) {
	files, err := a.Inspector.OfSandbox(ctx, id)
	if err != nil {
		return nil, err
	}
	agent, err := files.DialControl(ctx)
	if err != nil {
		files.Close()
		return nil, err
	}
	return func(peer net.Conn) {
		defer files.Close()
		ctx, cancel := context.WithTimeout(context.Background(), diffLimit)
		defer cancel()
		pipe.Join(ctx, peer, agent)
	}, nil
}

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
			if err := a.gateway.refresh(); err != nil {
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
