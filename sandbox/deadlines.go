package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"time"
)

const (
	// lostRetention is how long a lost sandbox's record explains its loss.
	lostRetention = 24 * time.Hour
	expiryRetry   = 10 * time.Second
)

// due returns when the sandbox next needs attention, or the zero time for never.
func (s Sandbox) due() time.Time {
	switch s.State {
	case Running:
		return s.EndAt
	case Lost:
		return s.EndAt.Add(lostRetention)
	}
	return time.Time{}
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
		if due := e.record.due(); due.IsZero() || time.Now().Before(due) {
			m.schedule(e, due)
			return nil
		}
		if e.record.State == Running && e.record.AutoPause {
			err = m.pause(ctx, e)
		} else {
			err = m.commit(e, kill, nil, nil)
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
