package httpapi

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/cluster"
	"agentenv/internal/sandbox"
	"agentenv/internal/service"
)

// createRoutes are the routes that make sandboxes.
type createRoutes struct{ *Config }

func (h createRoutes) create(defaultTimeout time.Duration) handler {
	return func(w http.ResponseWriter, r *http.Request, _ string) error {
		req, err := readJSON[createRequest](w, r)
		if err != nil {
			return err
		}
		if err := req.check(); err != nil {
			return err
		}
		timeout, err := h.timeout(r, req.Timeout, defaultTimeout)
		if err != nil {
			return err
		}
		var answer Connection
		if key := r.Header.Get("Idempotency-Key"); key != "" {
			answer, err = h.createOnce(r.Context(), key, &req, timeout)
		} else {
			answer, err = h.start(r.Context(), &req, timeout, "")
		}
		if err != nil {
			return err
		}
		noteCreated(r, answer.SandboxID)
		return writeJSON(w, http.StatusCreated, answer)
	}
}

func (h createRoutes) createOnce(ctx context.Context, key string, req *createRequest, timeout time.Duration) (Connection, error) {
	if !validIdempotencyKey.MatchString(key) {
		return Connection{}, badRequest("Idempotency-Key must be 1 to 255 lower-case letters, digits and hyphens")
	}
	key = infoOf(ctx).who.Team + "/" + key
	request := fingerprint(key, req)
	return h.Replays.once(key, request, func() (Connection, error) {
		// The server may have died between making the sandbox and storing the answer.
		// In a cluster, the key may also have fallen to another node before.
		var taken bool
		for s := range h.Directory.Select(sandbox.Query{RequestKey: key}) {
			if s.Request == request {
				return connection(*s), nil
			}
			taken = taken || time.Since(s.StartedAt) < replayLife
		}
		if taken && h.Cluster != nil {
			return Connection{}, errOtherRequest
		}
		// A client that leaves can come back for this one, so it is not killed.
		return h.start(context.WithoutCancel(ctx), req, timeout, request)
	})
}

// start creates a sandbox on the node that suits it best. request identifies a create that has an Idempotency-Key.
func (h createRoutes) start(ctx context.Context, req *createRequest, timeout time.Duration, request string) (answer Connection, err error) {
	who := infoOf(ctx).who
	if h.Cluster == nil {
		return h.startHere(ctx, who, req, timeout, request)
	}
	size, err := req.size(req.Metadata)
	if err := cmp.Or(err, req.apply(new(sandbox.Spec))); err != nil {
		return answer, err
	}
	err = h.Cluster.Router.Create(ctx, who, req.TemplateID, size, service.Request{
		Here: func(ctx context.Context) (err error) {
			answer, err = h.startHere(ctx, who, req, timeout, request)
			return err
		},
		There: func(to cluster.Peer) error {
			return h.Cluster.Peers.Call(ctx, to, cluster.CallCreate, peerCreate{who, *req, timeout, request}, &answer)
		},
	})
	return answer, err
}

func (h createRoutes) startHere(ctx context.Context, who auth.Caller, req *createRequest, timeout time.Duration, request string) (Connection, error) {
	want, err := req.want()
	if err != nil {
		return Connection{}, err
	}
	var asked sandbox.Spec
	if err := req.apply(&asked); err != nil {
		return Connection{}, err
	}
	if err := h.Exits.Prepare(ctx, who.Team, &asked.Egress, req.Network.proxyPassword()); err != nil {
		return Connection{}, err
	}
	mounts, err := findMounts(h.Volumes, who.Team, req.VolumeMounts)
	if err != nil {
		return Connection{}, err
	}
	s, err := h.Sandboxes.Create(ctx, who, req.TemplateID, want, timeout, func(spec *sandbox.Spec) error {
		spec.Request = request
		if req.AutoResume.Enabled {
			spec.AutoResume = min(max(timeout, v2Timeout), h.MaxTimeout)
		}
		err := req.apply(spec)
		spec.Egress, spec.Mounts = asked.Egress, mounts
		return err
	})
	return connection(s), err
}
