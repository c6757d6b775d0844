package sandbox

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxWarming bounds the pauses that wait to be warmed. The others' resumes do that work themselves.
	maxWarming = 256
	warmLimit  = time.Minute
)

// warming takes paused sandboxes one at a time, so that a wave of pauses leaves the CPUs to those that run.
type warming struct {
	turn    sync.Mutex
	pending atomic.Int32
}

// Warming counts the paused sandboxes whose working sets have yet to be put in the page cache.
func (m *Manager) Warming() int { return int(m.warming.pending.Load()) }

// warmAfter takes the filling of the page cache out of a sandbox's next resume. ended is the VM that was paused.
func (m *Manager) warmAfter(ended machine, id, snapshot string) {
	w := &m.warming
	if w.pending.Add(1) > maxWarming {
		w.pending.Add(-1)
		return
	}
	go func() {
		defer w.pending.Add(-1)
		// By then the store has passed the VM's cached pages on, if it could.
		select {
		case <-ended.Released():
		case <-m.stopping:
			return
		}
		w.turn.Lock()
		defer w.turn.Unlock()
		if _, s, _ := m.lookUp(id); s.State != Paused || s.Snapshot != snapshot || !m.HasSpareMemory() {
			return
		}
		ctx, cancel := context.WithTimeout(context.Background(), warmLimit)
		defer cancel()
		if err := m.engine.warm(ctx, snapshot); err != nil { // the resume reports it, if it lasts
			slog.Debug("cannot warm a paused sandbox", "sandbox_id", id, "error", err)
		}
	}()
}
