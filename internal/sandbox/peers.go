package sandbox

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/engine"
)

// ErrMoved refuses an operation on a sandbox that another node has taken or killed.
var ErrMoved = fmt.Errorf("%w: the sandbox has just left this node; try again", engine.ErrUnavailable)

// Peers is the rest of a cluster, as a Manager needs it.
type Peers interface {
	// MayStart refuses a VM for a sandbox while Publish would refuse the change.
	MayStart(s Sandbox) error
	// Publish tells the cluster of a change before its record is written, and done must be called after the write.
	// Unless mustReach is set it succeeds while the cluster cannot be reached, which then hears of the change later.
	Publish(before, after Sandbox, mustReach bool) (done func(written bool), err error)
	// StartElsewhere starts the child of a fork on another node, or fails with admission.ErrFull.
	StartElsewhere(ctx context.Context, snapshot string, child Sandbox, timeout time.Duration) (Sandbox, error)
	KillElsewhere(ctx context.Context, id string) error
}

// NoPeers is the Peers of a host that is not in a cluster.
var NoPeers Peers = noPeers{}

type noPeers struct{}

func (noPeers) MayStart(Sandbox) error                             { return nil }
func (noPeers) Publish(Sandbox, Sandbox, bool) (func(bool), error) { return func(bool) {}, nil }
func (noPeers) KillElsewhere(_ context.Context, id string) error   { return NotFound(id) }
func (noPeers) StartElsewhere(context.Context, string, Sandbox, time.Duration) (Sandbox, error) {
	return Sandbox{}, admission.ErrFull
}

// Receive records a paused or lost sandbox from another node. Its snapshots must be in the store, and held.
func (r *Registry) Receive(s Sandbox) error {
	if err := r.begin(); err != nil {
		return err
	}
	defer r.work.Done()
	e := newLockedEntry(s)
	defer e.unlock()
	if err := r.write(s); err != nil {
		return err
	}
	r.apply(e, s, nil)
	slog.Info("sandbox taken over by this node", "sandbox_id", s.ID, "state", s.State)
	return nil
}

// Forget drops a sandbox that is no longer this node's, with any VM that it has, unless it has come back in a later epoch.
func (r *Registry) Forget(ctx context.Context, id string, epoch int64) error {
	if _, s, vm := r.lookUp(id); vm != nil && s.Epoch == epoch {
		vm.Kill() // at once, whatever operation is under way
	}
	err := r.withSandbox(ctx, id, func(_ context.Context, e *entry) error {
		if e.record.Epoch != epoch {
			return nil
		}
		return r.forget(e)
	})
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	return err
}

// forget is a kill that the cluster is not told of.
func (r *Registry) forget(e *entry) error {
	s := e.record
	if s.Gone() {
		return nil
	}
	s.State = absent
	if err := r.write(s); err != nil {
		return err
	}
	r.apply(e, s, nil)
	slog.Info("sandbox is no longer on this node", "sandbox_id", s.ID)
	return nil
}

// MoveOut pauses a sandbox that runs, and forgets it once move has resumed it on another node. Its traffic waits meanwhile.
// If move fails it stays paused, with the time that it had left.
func (m *Manager) MoveOut(ctx context.Context, id string, move func(context.Context, Sandbox) error) error {
	return m.Registry.withSandbox(ctx, id, func(ctx context.Context, e *entry) error {
		if e.record.State != Running {
			return nil
		}
		if err := m.pause(ctx, e, PauseOptions{RequireAnswer: true, interrupt: true, moving: true}); err != nil {
			return err
		}
		if err := move(ctx, e.record); err != nil {
			return err
		}
		return m.Registry.forget(e)
	})
}
