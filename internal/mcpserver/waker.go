package mcpserver

import (
	"context"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/sandbox"
)

// waker keeps sandboxes running while tools use them.
type waker struct {
	scope scope
	idle  time.Duration
	uses  sync.Map // *use by ID
}

// use counts the tools that are in one sandbox.
type use struct {
	sync.Mutex
	count int
	// pauseAfter is set for a sandbox that was paused and is killed at its deadline, which would lose what its user had stored.
	pauseAfter bool
}

// during calls fn, which may start the sandbox.
func (w *waker) during(ctx context.Context, id string, fn func(found) error) error {
	entry, _ := w.uses.LoadOrStore(id, new(use))
	u := entry.(*use)
	u.Lock()
	f, err := w.scope.find(ctx, id)
	u.count++
	u.pauseAfter = u.pauseAfter || err == nil && f.State == sandbox.Paused && !f.pausesWhenIdle()
	u.Unlock()
	defer w.leave(context.WithoutCancel(ctx), id, u)
	if err != nil {
		return err
	}
	return fn(f)
}

func (w *waker) leave(ctx context.Context, id string, u *use) {
	u.Lock()
	defer u.Unlock()
	if u.count--; u.count > 0 || !u.pauseAfter {
		return
	}
	err := w.scope.api.do(ctx, http.MethodPost, sandboxPath(id, "/pause"), nil, nil)
	if status := statusOf(err); err != nil && status != http.StatusConflict && status != http.StatusNotFound {
		slog.Warn("cannot pause a sandbox again, so it will be killed at its deadline", "sandbox_id", id, "error", err)
		return
	}
	u.pauseAfter = false
}

// inside calls fn with a sandbox that has been resumed if need be, and that has time for work of a length.
func (w *waker) inside(ctx context.Context, id string, length time.Duration, fn func(httpapi.Connection) error) error {
	return w.during(ctx, id, func(f found) error {
		if f.gone != nil {
			return f.gone
		}
		var connection httpapi.Connection
		if err := w.scope.api.do(ctx, http.MethodPost, "/v2"+sandboxPath(id, "/connect"), map[string]any{"timeout": seconds(length + w.idle)}, &connection); err != nil {
			return err
		}
		return fn(connection)
	})
}

func (f found) pausesWhenIdle() bool { return f.Lifecycle.OnTimeout == "pause" }
