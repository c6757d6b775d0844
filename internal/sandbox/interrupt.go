package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"
)

// bootID tells this boot of the host from every other.
var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
})

// interrupted reports whether the sandbox is paused only for a restart of the store, for lack of memory or for a move.
// After a restart of the host it stays paused, since its owner may be long gone.
func (s *Sandbox) interrupted() bool {
	return s.State == Paused && s.Pause.Remaining != 0 && (s.Boot == bootID() || s.Pause.Moving)
}

// bulkWorkers is how many sandboxes are paused or resumed at once. It is more than the CPUs, since each also waits for its guest and the disk.
func bulkWorkers() int { return max(4, 2*runtime.NumCPU()) }

// each calls fn, several at a time, on the sandboxes that match and still do when their turn comes.
func (m *Manager) each(ctx context.Context, verb string, match func(*Sandbox) bool, fn func(context.Context, *entry) error) error {
	found := m.List(match)
	errs := make([]error, len(found))
	var g errgroup.Group
	g.SetLimit(bulkWorkers())
	for i, s := range found {
		g.Go(func() error {
			if err := m.during(ctx, s.ID, func(ctx context.Context, e *entry) error {
				if !match(&e.record) {
					return nil
				}
				return fn(ctx, e)
			}); err != nil && !errors.Is(err, ErrNotFound) {
				errs[i] = fmt.Errorf("%s sandbox %s: %w", verb, s.ID, err)
			}
			if m.Progress != nil {
				m.Progress()
			}
			return nil
		})
	}
	return errors.Join(g.Wait(), errors.Join(errs...))
}

func (m *Manager) pauseAll(ctx context.Context, o PauseOptions) error {
	return m.each(ctx, "pause", func(s *Sandbox) bool { return s.State == Running }, func(ctx context.Context, e *entry) error {
		return m.pause(ctx, e, o)
	})
}

// PauseAll pauses every running sandbox.
func (m *Manager) PauseAll(ctx context.Context) error { return m.pauseAll(ctx, PauseOptions{}) }

// Interrupt pauses every running sandbox until ResumeInterrupted, or traffic for it.
func (m *Manager) Interrupt(ctx context.Context) error {
	return m.pauseAll(ctx, PauseOptions{interrupt: true})
}

// ResumeInterrupted resumes what Interrupt has paused since the host booted, each with the time that it had left.
func (m *Manager) ResumeInterrupted(ctx context.Context) error {
	return m.each(ctx, "resume", func(s *Sandbox) bool { return s.interrupted() && !s.Pause.Pressure }, func(ctx context.Context, e *entry) error {
		return m.resume(ctx, e, ConnectOptions{Timeout: e.record.Pause.Remaining})
	})
}
