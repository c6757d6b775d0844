package sandbox

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/engine"
	"agentenv/internal/pace"
)

const (
	// maxWarming bounds the pauses that wait to be warmed. The others' resumes do that work themselves.
	maxWarming = 1024
	warmLimit  = time.Minute
)

// Warmer puts the working sets of paused sandboxes in the page cache, so that their resumes need not.
// It takes a few at a time, so that a wave of pauses leaves most CPUs to the sandboxes that run.
type Warmer struct {
	registry  *Registry
	engine    *engine.Engine
	admission *admission.Controller
	workers   chan struct{}
	pending   atomic.Int32
}

func newWarmer(r *Registry, e *engine.Engine, a *admission.Controller) *Warmer {
	return &Warmer{registry: r, engine: e, admission: a, workers: make(chan struct{}, pace.BackgroundWorkers())}
}

// Pending counts the paused sandboxes that have yet to be warmed.
func (w *Warmer) Pending() int { return int(w.pending.Load()) }

// warmAfter waits for the release of the VM that was paused, since the store may then reuse its cached pages.
func (w *Warmer) warmAfter(released <-chan struct{}, paused Sandbox) {
	if w.pending.Add(1) > maxWarming {
		w.pending.Add(-1)
		return
	}
	go func() {
		defer w.pending.Add(-1)
		select {
		case <-released:
			w.warm(paused.ID, paused.Snapshot)
		case <-w.registry.stopping:
		}
	}()
}

func (w *Warmer) warm(id, snapshot string) {
	w.workers <- struct{}{}
	defer func() { <-w.workers }()
	if s, _ := w.registry.Record(id); s.State != Paused || s.Snapshot != snapshot || !w.admission.HasSpareMemory() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), warmLimit)
	defer cancel()
	if err := w.engine.Warm(ctx, snapshot); err != nil { // if it lasts, the resume reports it
		slog.Debug("cannot warm a paused sandbox", "sandbox_id", id, "error", err)
	}
}
