package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"time"

	"agentenv/internal/records"
	"agentenv/vmunit"
)

var (
	errEndedUnseen   = errors.New("its VM ended while the server was not running")
	errHostRestarted = errors.New("the host went down while it was running")
)

// AnyOnRecord reports whether there are sandboxes, whose deadlines need a server.
func AnyOnRecord(db *records.DB) (bool, error) {
	all, err := Table(db).All()
	return len(all) > 0, err
}

// RunningSlots returns the slots that the records say are in use, which a new pool must keep.
func RunningSlots(db *records.DB) ([]string, error) {
	all, err := Table(db).All()
	var slots []string
	for _, s := range all {
		if s.State == Running {
			slots = append(slots, s.Slot)
		}
	}
	return slots, err
}

// Open loads the sandboxes and reconciles them with the VMs that an earlier process left. What runs is the truth.
func Open(db *records.DB, launcher *Launcher, limits Limits) (*Manager, error) {
	return open(db, launcher, launcher.Collector, limits)
}

func open(db *records.DB, engine engine, collector *Collector, limits Limits) (*Manager, error) {
	if limits.Peers == nil {
		limits.Peers = alone{}
	}
	m := &Manager{
		engine: engine, table: Table(db), collector: collector, admission: admission{Limits: limits, memory: HostMemory, byTeam: map[string]Load{}},
		saves: make(chan struct{}, 1), stopping: make(chan struct{}), entries: map[string]*entry{}, running: map[*entry]bool{},
	}
	m.warming.turns, m.admission.queue.changed = make(chan struct{}, backgroundWorkers()), make(chan struct{}, 1)
	all, err := m.table.All()
	if err != nil {
		return nil, err
	}
	for _, record := range all {
		collector.Hold(record.Snapshots()...)
		e := newEntry(record)
		var vm machine
		gone := errHostRestarted
		if record.State == Running && record.Boot == bootID() {
			vm, gone = engine.adopt(record.Slot)
		}
		m.apply(e, record, vm)
		if vm == nil {
			if record.State == Running {
				m.markLost(e, gone)
			}
			<-e.turn
			continue
		}
		m.admission.add(1, record.Team, record.Load())
		// The earlier process may have died in a capture or a change of rules. Operations wait for this; traffic does not.
		m.work.Go(func() {
			defer func() { <-e.turn }()
			if err := errors.Join(vm.SetEgress(record.Egress), vm.Continue(context.Background())); err != nil {
				slog.Warn("cannot adopt a VM", "sandbox_id", record.ID, "error", err)
				return
			}
			slog.Info("sandbox adopted by a new server process", "sandbox_id", record.ID)
		})
	}
	return m, nil
}

// newEntry returns an entry whose turn is taken.
func newEntry(record Sandbox) *entry {
	e := &entry{turn: make(chan struct{}, 1), record: record}
	e.turn <- struct{}{}
	return e
}

// watch records the loss of a VM that ends unasked, and collects after any that ends.
func (m *Manager) watch(id string, vm machine) {
	select {
	case <-vm.Life().Done():
	case <-m.stopping:
		return
	}
	if _, _, current := m.lookUp(id); current == vm {
		// Taking a turn is what notices the loss. It fails only if the sandbox or the server is going anyway.
		_ = m.during(context.Background(), id, func(context.Context, *entry) error { return nil })
	}
	select {
	case <-vm.Released():
		m.collector.Wake()
	case <-m.stopping:
	}
}

// noticeLoss reports whether the sandbox's VM has just turned out to be dead.
func (m *Manager) noticeLoss(e *entry) bool {
	if e.vm == nil || e.vm.Life().Err() == nil {
		return false
	}
	m.markLost(e, context.Cause(e.vm.Life()))
	return true
}

func (m *Manager) markLost(e *entry, cause error) {
	reason := strings.TrimPrefix(cause.Error(), vmunit.ErrStopped.Error()+": ")
	_ = m.commit(e, lose, nil, func(s *Sandbox) { s.Reason, s.EndAt = reason, time.Now().UTC() }) // a loss always commits
}
