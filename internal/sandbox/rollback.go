package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"agentenv/internal/history"
	"agentenv/internal/timing"
)

// Origin is a snapshot to start from.
type Origin struct {
	Snapshot string
	Saved
}

func (s Sandbox) lastSaved() Origin { return Origin{Snapshot: s.Snapshot, Saved: s.Saved} }

// lastAsked is the last save that is not a salvaged disk.
func (s Sandbox) lastAsked() Origin {
	if s.Saved.Salvaged {
		return s.Fallback
	}
	return s.lastSaved()
}

// RollbackTarget is the sandbox's last pause or snapshot whose guest answered, or if there is none its last one.
// A salvaged disk is neither.
func (s Sandbox) RollbackTarget() Origin {
	if s.Fallback.Snapshot != "" || s.Saved.Salvaged {
		return s.Fallback
	}
	return s.lastSaved()
}

// Snapshot captures a sandbox durably, then calls keep, which must hold the snapshot if it is to last.
func (m *Manager) Snapshot(ctx context.Context, id string, o CaptureOptions, keep func(source Sandbox, snapshot string) error) (err error) {
	defer observe("snapshot", id, time.Now(), &err)
	if err := m.Registry.begin(); err != nil {
		return err
	}
	defer m.Registry.work.Done()
	c, err := m.capture(ctx, id, o)
	if err != nil {
		return err
	}
	source, snapshot := c.source, c.snapshot
	defer snapshot.Close()
	ctx = context.WithoutCancel(ctx)
	if err := m.Launcher.Engine.Sync(ctx, snapshot.ID()); err != nil {
		return err
	}
	if err := timing.Of(ctx, timing.Fsync, func() error { return keep(source, snapshot.ID()) }); err != nil {
		return err
	}
	slog.Info("sandbox captured as a snapshot", "sandbox_id", id)
	m.Registry.setRollbackTarget(ctx, source, snapshot.ID())
	return nil
}

// setRollbackTarget makes a durable snapshot the one that its source goes back to, unless the source has moved on since the capture.
func (r *Registry) setRollbackTarget(ctx context.Context, source Sandbox, snapshot string) {
	err := r.withSandbox(ctx, source.ID, func(_ context.Context, e *entry) error {
		s := e.record
		if s.State == Paused || s.Gone() || !s.StartedAt.Equal(source.StartedAt) || s.lastAsked().At.After(source.Saved.At) {
			return nil
		}
		defer timing.Begin(ctx, timing.Fsync)()
		return r.commit(e, noteSave, e.vm, func(s *Sandbox) {
			if s.Saved.Salvaged {
				s.Fallback = Origin{Snapshot: snapshot, Saved: source.Saved}
			} else {
				s.Snapshot, s.Saved = snapshot, source.Saved
			}
		})
	})
	if err != nil && !errors.Is(err, ErrNotFound) {
		slog.Warn("a snapshot is stored, but a rollback has to name it", "sandbox_id", source.ID, "error", err)
	}
}

// RollBack makes a sandbox run on from a snapshot that the caller holds, or without one from its RollbackTarget.
// It keeps its ID, tokens and settings. Without a timeout a running one keeps its deadline, and any other
// gets defaultTimeout. If the rollback fails, the sandbox stays as it was.
func (m *Manager) RollBack(ctx context.Context, id string, to Origin, o StartOptions, defaultTimeout time.Duration) (s Sandbox, err error) {
	defer observe("rollback", id, time.Now(), &err)
	err = m.Registry.withTransition(ctx, id, rollBack, func(ctx context.Context, e *entry) error {
		if to.Snapshot == "" {
			to = e.record.RollbackTarget()
		}
		if to.Snapshot == "" {
			return NothingSaved(id)
		}
		if o.Timeout == 0 && e.record.State == Running {
			o.Timeout = time.Until(e.record.EndAt)
		}
		o.Timeout = cmp.Or(o.Timeout, defaultTimeout)
		e.vm.settle(ctx, m.History, e.record, settleLimit)
		err := m.start(ctx, e, rollBack, to, o)
		if s = e.record; err == nil {
			m.History.Log(id, s.Epoch).Begin(history.Action{Kind: history.RollBack, Args: []string{to.At.Format(time.RFC3339)}}).Finish("", nil)
		}
		return s.withRemedy(err, to, o)
	})
	return s, err
}

// NothingSaved is the error for a rollback of a sandbox that has no RollbackTarget.
func NothingSaved(id string) error {
	return fmt.Errorf("sandbox %s cannot be rolled back: %w", id, ErrNothingSaved)
}
