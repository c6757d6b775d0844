package sandbox

import (
	"context"
	"log/slog"
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// maxWarming bounds the pauses that wait to be warmed. The others' resumes do that work themselves.
	maxWarming = 1024
	warmLimit  = time.Minute
)

// warming takes a few paused sandboxes at a time, so that a wave of pauses leaves most CPUs to those that run.
type warming struct {
	turns   chan struct{}
	pending atomic.Int32
}

// backgroundWorkers is how many jobs that nobody waits for may run at once.
func backgroundWorkers() int { return max(1, runtime.NumCPU()/8) }

// pauseAndWarm is pause for a sandbox that may be resumed at any moment.
func (m *Manager) pauseAndWarm(ctx context.Context, e *entry, o PauseOptions) error {
	vm := e.vm
	err := m.pause(ctx, e, o)
	if err == nil && !o.DiskOnly && !o.interrupt {
		m.warmAfter(vm, e.record.ID, e.record.Snapshot)
	}
	return err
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
		w.turns <- struct{}{}
		defer func() { <-w.turns }()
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
