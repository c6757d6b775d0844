package httpapi

import (
	"net/http"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/sandbox"
)

// MaxFork is the most children that one fork can have.
const MaxFork = 256

// sandboxRoutes are the routes on existing sandboxes.
type sandboxRoutes struct{ *Config }

func (h sandboxRoutes) get(w http.ResponseWriter, r *http.Request, id string) error {
	s, err := h.Directory.Get(id)
	if err != nil {
		return err
	}
	if !caller(r).Is(auth.Member) {
		s.AccessToken = "" // with it, anyone can run commands
		s.Egress.Rules = withoutValues(s.Egress.Rules)
	}
	return writeJSON(w, http.StatusOK, h.detail(s))
}

func (h sandboxRoutes) kill(w http.ResponseWriter, r *http.Request, id string) error {
	if h.Cluster != nil {
		return noContent(w, h.Cluster.Router.Kill(r.Context(), id))
	}
	return noContent(w, h.Manager.Kill(r.Context(), id))
}

func (h sandboxRoutes) connect(w http.ResponseWriter, r *http.Request, id string) error {
	req, err := readJSON[struct {
		Timeout *int64 `json:"timeout"`
		Memory  *bool  `json:"memory"`
		sizes
	}](w, r)
	if err != nil {
		return err
	}
	timeout, err := h.timeout(r, req.Timeout, v2Timeout)
	if err != nil {
		return err
	}
	size, err := req.size(nil)
	if err != nil {
		return err
	}
	s, resumed, err := h.Sandboxes.Connect(r.Context(), id, size, sandbox.StartOptions{Timeout: timeout, FromDisk: isFalse(req.Memory)})
	if err != nil {
		return err
	}
	if resumed {
		return writeJSON(w, http.StatusCreated, connection(s))
	}
	return writeJSON(w, http.StatusOK, connection(s))
}

func (h sandboxRoutes) rollBack(w http.ResponseWriter, r *http.Request, id string) error {
	req, err := readJSON[struct {
		SnapshotID string `json:"snapshotID"`
		Timeout    *int64 `json:"timeout"`
		Memory     *bool  `json:"memory"`
	}](w, r)
	if err != nil {
		return err
	}
	timeout, err := h.timeout(r, req.Timeout, 0)
	if err != nil {
		return err
	}
	s, err := h.Sandboxes.RollBack(r.Context(), id, req.SnapshotID, sandbox.StartOptions{Timeout: timeout, FromDisk: isFalse(req.Memory)}, min(v2Timeout, h.MaxTimeout))
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, connection(s))
}

func (h sandboxRoutes) setTimeout(w http.ResponseWriter, r *http.Request, id string) error {
	req, err := readJSON[struct {
		Timeout *int64 `json:"timeout"`
	}](w, r)
	if err != nil {
		return err
	}
	if req.Timeout == nil {
		return badRequest("timeout is required, in seconds from now")
	}
	// Zero means now. A team's lifetime is not checked, since a client that keeps a sandbox alive cannot know how much of that is left.
	var timeout time.Duration
	if *req.Timeout != 0 {
		if timeout, err = timeoutWithin(*req.Timeout, h.MaxTimeout); err != nil {
			return err
		}
	}
	return noContent(w, notFoundIfPaused(h.Manager.SetTimeout(r.Context(), id, timeout)))
}

func (h sandboxRoutes) pause(w http.ResponseWriter, r *http.Request, id string) error {
	req, err := readJSON[struct {
		Memory              *bool `json:"memory"`
		RequireHealthyGuest bool  `json:"requireHealthyGuest"`
	}](w, r)
	if err != nil {
		return err
	}
	return noContent(w, h.Manager.Pause(r.Context(), id, sandbox.PauseOptions{DiskOnly: isFalse(req.Memory), RequireAnswer: req.RequireHealthyGuest}))
}

// retention is the option that bounds how long a sandbox stays paused. Null means no bound.
type retention struct {
	Seconds *int64 `json:"pausedRetentionSeconds"`
}

func (r retention) duration() (time.Duration, error) {
	const hour, century = 3600, 100 * 365.25 * 24 * 3600
	if r.Seconds == nil {
		return 0, nil
	}
	if *r.Seconds < hour || *r.Seconds > century {
		return 0, badRequest("pausedRetentionSeconds must be from 1 hour to 100 years, or null, not %d", *r.Seconds)
	}
	return time.Duration(*r.Seconds) * time.Second, nil
}

func (h sandboxRoutes) setRetention(w http.ResponseWriter, r *http.Request, id string) error {
	req, err := readJSON[retention](w, r)
	if err != nil {
		return err
	}
	duration, err := req.duration()
	if err != nil {
		return err
	}
	return noContent(w, h.Manager.SetRetention(r.Context(), id, duration))
}

// copyOptions are our extensions to a fork and a snapshot.
type copyOptions struct {
	Metadata sandbox.Labels `json:"metadata"`
	// AllowPaused has to be asked for, since E2B refuses a paused sandbox.
	AllowPaused bool `json:"allowPaused"`
}

func (h sandboxRoutes) fork(w http.ResponseWriter, r *http.Request, id string) error {
	req, err := readJSON[struct {
		Timeout *int64 `json:"timeout"`
		Count   *int   `json:"count"`
		copyOptions
	}](w, r)
	if err == nil {
		err = checkLabels(req.Metadata)
	}
	if err != nil {
		return err
	}
	timeout, err := h.timeout(r, req.Timeout, v2Timeout)
	if err != nil {
		return err
	}
	count := 1
	if req.Count != nil {
		count = *req.Count
	}
	if count < 1 || count > MaxFork {
		return badRequest("count must be from 1 to %d, not %d", MaxFork, count)
	}
	children, err := h.Manager.Fork(r.Context(), id, sandbox.ForkOptions{Count: count, Timeout: timeout, AllowPaused: req.AllowPaused, Labels: req.Metadata})
	if err != nil {
		return err
	}
	results := make([]Forked, len(children))
	for i, child := range children {
		if child.Err != nil {
			results[i].Error = toError(child.Err)
		} else {
			noteCreated(r, child.Sandbox.ID)
			results[i].Sandbox = new(connection(child.Sandbox))
		}
	}
	return writeJSON(w, http.StatusCreated, results)
}
