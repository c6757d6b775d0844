package sandbox

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"
)

const (
	// lostRetention is how long a lost sandbox's record explains its loss.
	lostRetention = 24 * time.Hour
	// savedRetention is that for one that can be rolled back, unless it has a retention of its own.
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
		if s.Snapshot != "" {
			return s.EndAt.Add(cmp.Or(s.Retention, savedRetention))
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

func (m *Manager) schedule(e *entry, at time.Time) {
	if e.timer != nil {
		e.timer.Stop()
	}
	if id := e.record.ID; !at.IsZero() {
		e.timer = time.AfterFunc(time.Until(at), func() { m.expire(id) })
	}
}

func (m *Manager) expire(id string) {
	err := m.during(context.Background(), id, func(ctx context.Context, e *entry) (err error) {
		// The deadline may have moved while this waited for its turn.
		if due := e.record.Due(); due.IsZero() || time.Now().Before(due) {
			m.schedule(e, due)
			return nil
		}
		if e.record.State == Running && e.record.AutoPause {
			// A guest that is silent cannot flush, and then only its memory holds all that it wrote.
			if err = m.pauseAndWarm(ctx, e, PauseOptions{DiskOnly: e.record.AutoPauseDiskOnly}); errors.Is(err, ErrUnresponsive) {
				err = m.pause(ctx, e, PauseOptions{})
			}
		} else {
			err = m.kill(e, "removed at its deadline")
		}
		if err != nil {
			// Its owner asked for it to be kept, so a sandbox that cannot be paused runs on.
			m.schedule(e, time.Now().Add(expiryRetry))
		}
		return err
	})
	if err != nil && !errors.Is(err, ErrNotFound) && !errors.Is(err, ErrUnavailable) {
		slog.Warn("cannot end a sandbox at its deadline; trying again soon", "sandbox_id", id, "error", err)
	}
}

// SetTimeout moves a running sandbox's deadline to timeout from now, which may be earlier than it was.
func (m *Manager) SetTimeout(ctx context.Context, id string, timeout time.Duration) error {
	return m.on(ctx, id, retime, func(_ context.Context, e *entry) error {
		return m.commit(e, retime, e.vm, func(s *Sandbox) { s.EndAt = time.Now().UTC().Add(timeout) })
	})
}

// SetRetention sets how long a sandbox may stay paused, counting from now if it is paused. Zero keeps it for good.
func (m *Manager) SetRetention(ctx context.Context, id string, retention time.Duration) error {
	return m.on(ctx, id, configure, func(_ context.Context, e *entry) error {
		return m.commit(e, configure, e.vm, func(s *Sandbox) {
			if s.Retention = retention; s.State == Paused {
				s.Pause.RetainedFrom = time.Now().UTC()
			}
		})
	})
}
