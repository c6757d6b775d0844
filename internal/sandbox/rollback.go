package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"agentenv/internal/timing"
)

// RollBack makes a sandbox run on from a snapshot that the caller holds, or without one from its RollbackTarget.
// It keeps its ID, tokens and settings, and without a timeout the deadline that it has. If that fails it stays as it was.
func (m *Manager) RollBack(ctx context.Context, id string, to Origin, o ConnectOptions, fallback time.Duration) (s Sandbox, err error) {
	defer observe("rollback", id, time.Now(), &err)
	err = m.on(ctx, id, rollBack, func(ctx context.Context, e *entry) error {
		if to.Snapshot == "" {
			to = e.record.RollbackTarget()
		}
		if to.Snapshot == "" {
			return fmt.Errorf("sandbox %s cannot be rolled back: %w", id, ErrNothingSaved)
		}
		if o.Timeout == 0 && e.record.State == Running {
			o.Timeout = time.Until(e.record.EndAt)
		}
		o.Timeout = cmp.Or(o.Timeout, fallback)
		err := m.startAgain(ctx, e, rollBack, to, o)
		s = e.record
		return err
	})
	return s, err
}

// noteSaved makes a durable snapshot the one that a sandbox goes back to, unless it has been paused or rolled back since that was taken.
func (m *Manager) noteSaved(ctx context.Context, source Sandbox, snapshot string) {
	if err := m.during(ctx, source.ID, func(_ context.Context, e *entry) error {
		if s := e.record; s.State == Paused || s.State == absent || !s.StartedAt.Equal(source.StartedAt) || s.Saved.At.After(source.Saved.At) {
			return nil
		}
		defer timing.Begin(ctx, timing.Fsync)()
		return m.commit(e, noteSave, e.vm, func(s *Sandbox) { s.Snapshot, s.Saved = snapshot, source.Saved })
	}); err != nil && !errors.Is(err, ErrNotFound) {
		slog.Warn("a snapshot is stored, but a rollback has to name it", "sandbox_id", source.ID, "error", err)
	}
}
