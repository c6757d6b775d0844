package sandbox

import (
	"context"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/guest"
	"agentenv/internal/records"
	"agentenv/vmunit/network"
)

// engine and machine are the boundary that tests of the lifecycle cross without VMs. Launcher and VM implement them.
type engine interface {
	launch(context.Context, launch) (machine, error)
	// adopt returns the VM that an earlier process left in a slot, or why it is gone.
	adopt(slot string) (machine, error)
	Sync(ctx context.Context, snapshot string) error
	warm(ctx context.Context, snapshot string) error
}

type machine interface {
	Name() string
	Life() context.Context
	PrivateBytes() int64
	Released() <-chan struct{}
	Dial(ctx context.Context, port int) (net.Conn, error)
	SetEgress(network.Egress) error
	Activity(context.Context, guest.ActivityQuery) (guest.Activity, error)
	Console(context.Context) []guest.LogLine
	Capture(context.Context, Capture) (silent bool, err error)
	Continue(context.Context) error
	Kill()
}

// entry is one sandbox.
type entry struct {
	// turn is held through a whole operation, I/O included. It is a channel so that a caller can stop waiting.
	turn chan struct{}
	// These are written holding both turn and Manager.mu, so either is enough to read them.
	record Sandbox
	vm     machine // nil unless running

	timer   *time.Timer // guarded by turn
	pausing atomic.Bool
}

// Manager runs the sandboxes of this host. Once an operation has begun it finishes or rolls back, whatever its caller does.
type Manager struct {
	// Progress, if set before any operation, is called after each sandbox when all are paused or resumed.
	Progress func()

	engine    engine
	table     records.Table[Sandbox]
	collector *Collector
	admission admission
	saves     chan struct{}
	warming   warming

	stopping chan struct{}  // closed by Close
	work     sync.WaitGroup // operations, and the watchers of VMs

	mu      sync.RWMutex
	entries map[string]*entry
	running map[*entry]bool
	index   Index
}

// Table is where sandboxes are stored.
func Table(db *records.DB) records.Table[Sandbox] { return records.NewTable[Sandbox](db, "sandboxes") }

// begin counts an operation, for Close to wait for.
func (m *Manager) begin() error {
	m.mu.RLock()
	defer m.mu.RUnlock()
	select {
	case <-m.stopping:
		return fmt.Errorf("%w: it is stopping", ErrUnavailable)
	default:
		m.work.Add(1)
		return nil
	}
}

// Close waits for the operations under way. Running VMs are left for the next process to adopt.
func (m *Manager) Close() {
	m.mu.Lock()
	close(m.stopping)
	m.mu.Unlock()
	m.work.Wait()
}

func (m *Manager) lookUp(id string) (*entry, Sandbox, machine) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	if e := m.entries[id]; e != nil {
		return e, e.record, e.vm
	}
	return nil, Sandbox{}, nil
}

// during runs fn as the only operation on a sandbox. Only the wait for its turn can be cancelled.
func (m *Manager) during(ctx context.Context, id string, fn func(context.Context, *entry) error) error {
	if err := m.begin(); err != nil {
		return err
	}
	defer m.work.Done()
	e, _, _ := m.lookUp(id)
	if e == nil {
		return Sandbox{}.missing(id)
	}
	select {
	case e.turn <- struct{}{}:
		defer func() { <-e.turn }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	m.noticeLoss(e)
	err := fn(context.WithoutCancel(ctx), e)
	if err != nil && m.noticeLoss(e) {
		return e.record.missing(id)
	}
	return err
}

// on is during for an event that the sandbox's state must allow.
func (m *Manager) on(ctx context.Context, id string, ev event, fn func(context.Context, *entry) error) error {
	return m.during(ctx, id, func(ctx context.Context, e *entry) error {
		if _, err := e.record.next(ev); err != nil {
			return err
		}
		return fn(ctx, e)
	})
}

// commit is the one function that changes a sandbox. It writes the record first, so nothing is
// visible that a crash would take back. vm is the VM of a sandbox that runs afterwards.
func (m *Manager) commit(e *entry, ev event, vm machine, edit func(*Sandbox)) error {
	before, after := e.record, e.record
	var err error
	if after.State, err = before.next(ev); err != nil {
		return err
	}
	if after.Slot = ""; vm != nil {
		after.Slot, after.Boot = vm.Name(), bootID()
	}
	if edit != nil {
		edit(&after)
	}
	if !after.Saved.Silent {
		after.Fallback = Origin{}
	}
	if lifetime := m.admission.quota(after.Team).Lifetime(); after.State == Running && lifetime > 0 && after.EndAt.Sub(after.StartedAt) > lifetime && !after.EndAt.Equal(before.EndAt) {
		after.EndAt = after.StartedAt.Add(lifetime)
	}
	var change string
	if after.State != before.State || ev == rollBack {
		change = "sandbox " + after.describeChange(ev, before.State)
		after.remember(guest.LogLine{Time: time.Now().UTC(), Message: change})
	}
	// No other node starts a sandbox that the cluster takes for running, so what happens to such a one can be told later.
	done, err := m.admission.Peers.Publish(before, after, before.State != Running || ev == rollBack)
	if err == nil {
		defer func() { done(err == nil) }()
		if after.State == absent {
			err = m.table.Delete(after.ID)
			after.Snapshot = ""
		} else {
			err = m.table.Put(after.ID, after)
		}
	}
	// A loss is a fact, and the next start would find it again.
	if err != nil && ev != lose {
		return err
	}
	if after.Snapshot != before.Snapshot {
		defer m.announceSave()
	}
	m.collector.Hold(after.Snapshots()...)
	m.apply(e, after, vm)
	m.collector.Release(before.Snapshots()...)
	if change != "" {
		logChange(before, after, change)
	}
	return nil
}

func (m *Manager) announceSave() {
	select {
	case m.saves <- struct{}{}:
	default:
	}
}

// apply makes memory, the VM and the timer agree with a record.
func (m *Manager) apply(e *entry, record Sandbox, vm machine) {
	old, oldLoad := e.vm, e.record.Load()
	m.mu.Lock()
	m.reindex(record)
	e.record, e.vm = record, vm
	if m.entries[record.ID] = e; record.State == absent {
		delete(m.entries, record.ID)
	}
	if m.running[e] = true; vm == nil {
		delete(m.running, e)
	}
	m.mu.Unlock()
	if old != vm && old != nil {
		old.Kill()
		m.admission.add(-1, record.Team, oldLoad)
	}
	if old != vm && vm != nil {
		m.work.Go(func() { m.watch(record.ID, vm) })
	}
	m.schedule(e, record.Due())
}
