package sandbox

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"agentenv/internal/auth"
)

// ErrMoved refuses an operation on a sandbox that another node has taken or killed.
var ErrMoved = fmt.Errorf("%w: the sandbox has just left this node; try again", ErrUnavailable)

// Peers is the rest of a cluster, as a Manager needs it.
type Peers interface {
	// MayStart refuses a VM for a sandbox while Publish would refuse the change.
	MayStart(s Sandbox) error
	// Publish comes before each write of a record, and done after it. A change that is not firm is one that
	// stays safe if the cluster hears of it only later.
	Publish(before, after Sandbox, firm bool) (done func(written bool), err error)
	// LoadElsewhere returns what a team runs on the other nodes.
	LoadElsewhere(team string) Load
	// Spill starts the child of a fork on another node, or fails with ErrFull. Recall kills such a one.
	Spill(ctx context.Context, snapshot string, child Sandbox, timeout time.Duration) (Sandbox, error)
	Recall(ctx context.Context, id string) error
}

// alone is the Peers of a host that has none.
type alone struct{}

func (alone) MayStart(Sandbox) error                             { return nil }
func (alone) Publish(Sandbox, Sandbox, bool) (func(bool), error) { return func(bool) {}, nil }
func (alone) LoadElsewhere(string) Load                          { return Load{} }
func (alone) Recall(_ context.Context, id string) error          { return NoSandbox(id) }
func (alone) Spill(context.Context, string, Sandbox, time.Duration) (Sandbox, error) {
	return Sandbox{}, ErrFull
}

// Record returns a sandbox in any state, and whether this host has it.
func (m *Manager) Record(id string) (Sandbox, bool) {
	e, record, _ := m.lookUp(id)
	return record, e != nil
}

// Gone reports whether the sandbox has been killed.
func (s Sandbox) Gone() bool { return s.State == absent }

// Missing explains why a sandbox that is lost or gone is not there, and is nil for any other.
func (s Sandbox) Missing() error { return s.missing(s.ID) }

// Saves receives after a sandbox has got a new snapshot.
func (m *Manager) Saves() <-chan struct{} { return m.saves }

// Receive records a paused or lost sandbox from another node, whose snapshot is in the store and held.
func (m *Manager) Receive(s Sandbox) error {
	if err := m.begin(); err != nil {
		return err
	}
	defer m.work.Done()
	e := newEntry(s)
	defer func() { <-e.turn }()
	if err := m.table.Put(s.ID, s); err != nil {
		return err
	}
	m.collector.Hold(s.Snapshots()...)
	m.apply(e, s, nil)
	slog.Info("sandbox taken over by this node", "sandbox_id", s.ID, "state", s.State)
	return nil
}

// Forget drops a sandbox that is no longer this node's, with any VM that it has, unless it has come back in a later epoch.
func (m *Manager) Forget(ctx context.Context, id string, epoch int64) error {
	if _, s, vm := m.lookUp(id); vm != nil && s.Epoch == epoch {
		vm.Kill() // at once, whatever operation is under way
	}
	err := m.during(ctx, id, func(_ context.Context, e *entry) error {
		if e.record.Epoch != epoch {
			return nil
		}
		return m.forget(e)
	})
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	return err
}

func (m *Manager) forget(e *entry) error {
	before, after := e.record, e.record
	if before.Gone() {
		return nil
	}
	if err := m.table.Delete(before.ID); err != nil {
		return err
	}
	after.State, after.Snapshot = absent, ""
	m.apply(e, after, nil)
	m.collector.Release(before.Snapshots()...)
	slog.Info("sandbox is no longer on this node", "sandbox_id", before.ID)
	return nil
}

// MoveOut pauses a sandbox that runs, and forgets it once move has resumed it on another node. Its traffic waits meanwhile.
// If move fails it stays paused, with the time that it had left.
func (m *Manager) MoveOut(ctx context.Context, id string, move func(context.Context, Sandbox) error) error {
	return m.during(ctx, id, func(ctx context.Context, e *entry) error {
		if e.record.State != Running {
			return nil
		}
		if err := m.pause(ctx, e, PauseOptions{RequireAnswer: true, interrupt: true, moving: true}); err != nil {
			return err
		}
		if err := move(ctx, e.record); err != nil {
			return err
		}
		return m.forget(e)
	})
}

// CreateChild starts the child of a fork whose source is on another node.
func (m *Manager) CreateChild(ctx context.Context, snapshot string, child Sandbox, timeout time.Duration) (_ Sandbox, err error) {
	defer observe("fork_child", child.ParentID, time.Now(), &err)
	m.collector.Revive(snapshot)
	defer m.collector.Release(snapshot)
	return m.create(ctx, snapshot, Sandbox{Spec: child.Spec, ParentID: child.ParentID}, ConnectOptions{Timeout: timeout})
}

// forkChild starts a child beside its source if there is room now, or else on another node, or else after waiting here.
func (m *Manager) forkChild(ctx context.Context, snapshot string, child Sandbox, timeout time.Duration) (Sandbox, error) {
	s, err := m.create(ctx, snapshot, child, ConnectOptions{Timeout: timeout, impatient: true})
	if errors.Is(err, ErrFull) {
		s, err = m.admission.Peers.Spill(ctx, snapshot, child, timeout)
	}
	if errors.Is(err, ErrFull) {
		return m.create(ctx, snapshot, child, ConnectOptions{Timeout: timeout})
	}
	return s, err
}

// Room is what a host can take.
type Room struct {
	// Capacity has zeros where there is no limit.
	Capacity Load `json:"capacity"`
	Memory
	// Full says why nothing can start, whatever the counts.
	Full string `json:"full,omitempty"`
}

// Room returns the present figures.
func (m *Manager) Room() Room {
	a := &m.admission
	r := Room{Memory: a.memory()}
	if r.Capacity = (Load{a.MaxRunning, a.MaxVCPUs, int(a.MemoryOvercommit * float64(r.TotalMiB))}); a.diskShortage(0) != "" {
		r.Full = "its disk is full"
	} else if r.AvailableMiB < a.floorMiB(r.Memory) {
		r.Full = "its memory is full"
	}
	return r
}

// Within refuses a team's load that is over its quota.
func (l Load) Within(q auth.Quota) error {
	if over := l.exceeds(q); over != "" {
		return fmt.Errorf("%w: %s for the team's quota of %s; pause or kill some", ErrFull, fullWords, over)
	}
	return nil
}
