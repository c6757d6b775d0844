package sandbox

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/pace"
)

// interrupted reports whether the sandbox is paused only for a restart of the store, for lack of memory or for a move.
// After a restart of the host it counts as an ordinary pause, since its user may be long gone.
func (s *Sandbox) interrupted(bootID string) bool {
	return s.State == Paused && s.Pause.Remaining != 0 && (s.Boot == bootID || s.Pause.Moving)
}

// Bulk pauses and resumes all the sandboxes of the host.
type Bulk struct {
	manager  *Manager
	progress func()
}

// NewBulk returns a Bulk that calls progress after each sandbox.
func NewBulk(m *Manager, progress func()) *Bulk { return &Bulk{m, progress} }

// PauseAll pauses every running sandbox.
func (b *Bulk) PauseAll(ctx context.Context) error {
	return b.pauseAll(ctx, PauseOptions{noWarming: true})
}

// Interrupt pauses every running sandbox until ResumeInterrupted, or traffic for it.
func (b *Bulk) Interrupt(ctx context.Context) error {
	return b.pauseAll(ctx, PauseOptions{interrupt: true})
}

func (b *Bulk) pauseAll(ctx context.Context, o PauseOptions) error {
	running := func(s *Sandbox) bool { return s.State == Running }
	return b.each(ctx, "pause", running, func(ctx context.Context, e *entry) error { return b.manager.pause(ctx, e, o) })
}

// ResumeInterrupted resumes what Interrupt has paused since the host booted, each with the time that it had left.
func (b *Bulk) ResumeInterrupted(ctx context.Context) error {
	waiting := func(s *Sandbox) bool { return s.interrupted(b.manager.BootID) && !s.Pause.Pressure }
	return b.each(ctx, "resume", waiting, func(ctx context.Context, e *entry) error {
		return b.manager.resume(ctx, e, StartOptions{Timeout: e.record.Pause.Remaining})
	})
}

// each calls fn, several at a time, on the sandboxes that match and still do once they are locked.
func (b *Bulk) each(ctx context.Context, verb string, match func(*Sandbox) bool, fn func(context.Context, *entry) error) error {
	found := b.manager.Index.List(Query{States: Existing}, match)
	errs := make([]error, len(found))
	var g errgroup.Group
	g.SetLimit(pace.BulkWorkers())
	for i, s := range found {
		g.Go(func() error {
			defer b.progress()
			err := b.manager.Registry.withSandbox(ctx, s.ID, func(ctx context.Context, e *entry) error {
				if !match(&e.record) {
					return nil
				}
				return fn(ctx, e)
			})
			if err != nil && !errors.Is(err, ErrNotFound) {
				errs[i] = fmt.Errorf("%s sandbox %s: %w", verb, s.ID, err)
			}
			return nil
		})
	}
	return errors.Join(g.Wait(), errors.Join(errs...))
}
