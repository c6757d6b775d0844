package sandbox

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"agentenv/internal/engine"
)

const (
	// lostRetention is how long a lost sandbox's record explains its loss, and keeps its disk.
	lostRetention = 24 * time.Hour
	// savedRetention is how long a lost sandbox that can be rolled back is kept, unless it has a retention of its own.
	savedRetention = 30 * 24 * time.Hour
	expiryRetry    = 10 * time.Second
)

// Due returns when the sandbox next needs attention, or the zero time for never.
func (s Sandbox) Due() time.Time {
	switch s.State {
	case Running:
		return s.EndAt
	case Paused:
		return s.ExpiresAt()
	case Lost:
		if s.RollbackTarget().Snapshot != "" {
			return s.EndAt.Add(cmp.Or(s.Retention, savedRetention))
		}
		if s.Saved.Salvaged {
			return s.EndAt.Add(cmp.Or(s.Retention, lostRetention))
		}
		return s.EndAt.Add(lostRetention)
	}
	return time.Time{}
}

// ExpiresAt returns when a paused sandbox will be deleted, or the zero time if it will not.
func (s Sandbox) ExpiresAt() time.Time {
	if s.State != Paused || s.Retention == 0 {
		return time.Time{}
	}
	return s.Pause.RetainedFrom.Add(s.Retention)
}

// expire pauses or kills a sandbox whose time has come.
func (m *Manager) expire(id string) {
	err := m.Registry.withSandbox(context.Background(), id, func(ctx context.Context, e *entry) error {
		// The deadline may have moved while this waited for the sandbox's lock.
		if due := e.record.Due(); due.IsZero() || time.Now().Before(due) {
			m.Registry.schedule(e, due)
			return nil
		}
		err := m.endAtDeadline(ctx, e)
		if err != nil { // a sandbox that cannot be paused runs on, since its user asked for it to be kept
			m.Registry.schedule(e, time.Now().Add(expiryRetry))
		}
		return err
	})
	if err != nil && !errors.Is(err, ErrNotFound) && !errors.Is(err, engine.ErrUnavailable) {
		slog.Warn("cannot end a sandbox at its deadline; trying again soon", "sandbox_id", id, "error", err)
	}
}

func (m *Manager) endAtDeadline(ctx context.Context, e *entry) error {
	switch s := e.record; {
	case s.State == Lost:
		return m.Registry.remove(e, "lost, because "+s.Reason+", and then removed")
	case s.State == Paused:
		return m.Registry.remove(e, "removed at the end of its paused retention")
	case !s.AutoPause:
		return m.Registry.remove(e, "removed at its deadline")
	}
	err := m.pause(ctx, e, PauseOptions{DiskOnly: e.record.AutoPauseDiskOnly})
	if errors.Is(err, engine.ErrUnresponsive) { // it cannot flush its cache, so only its memory has all that it wrote
		return m.pause(ctx, e, PauseOptions{noWarming: true})
	}
	return err
}

// SetTimeout moves a running sandbox's deadline to timeout from now, which may be earlier than it was.
func (m *Manager) SetTimeout(ctx context.Context, id string, timeout time.Duration) error {
	return m.Registry.withTransition(ctx, id, retime, func(_ context.Context, e *entry) error {
		return m.Registry.commit(e, retime, e.vm, func(s *Sandbox) { s.EndAt = time.Now().UTC().Add(timeout) })
	})
}

// SetRetention sets how long a sandbox may stay paused, counting from now if it is paused. Zero keeps it for good.
func (m *Manager) SetRetention(ctx context.Context, id string, retention time.Duration) error {
	return m.Registry.withTransition(ctx, id, configure, func(_ context.Context, e *entry) error {
		return m.Registry.commit(e, configure, e.vm, func(s *Sandbox) {
			s.Retention = retention
			if s.State == Paused {
				s.Pause.RetainedFrom = time.Now().UTC()
			}
		})
	})
}
