package sandbox

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/auth"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/guest"
	"agentenv/internal/history"
	"agentenv/internal/pace"
	"agentenv/internal/records"
)

// entry is one sandbox.
type entry struct {
	// lock is held through a whole operation, I/O included. It is a channel so that a caller can stop waiting.
	lock chan struct{}
	// These two are written holding both lock and Registry.mu, so either is enough to read them.
	record Sandbox
	vm     *runningVM // nil unless running

	// These two are guarded by lock.
	snapshots *collector.Hold
	timer     *time.Timer

	pausing atomic.Bool
}

// newLockedEntry returns an entry that the caller must unlock.
func newLockedEntry(record Sandbox) *entry {
	e := &entry{lock: make(chan struct{}, 1), record: record}
	e.lock <- struct{}{}
	return e
}

func (e *entry) unlock() { <-e.lock }

// runningVM is a sandbox's VM with its share of the host.
type runningVM struct {
	*engine.VM
	grant *admission.Grant
	// usedAt is when a client's request last came for it, in Unix nanoseconds.
	usedAt atomic.Int64
}

func (vm *runningVM) end() {
	vm.Kill()
	vm.grant.Close()
}

// Registry has the sandboxes of this host. It lets one operation at a time run on each, and writes their records.
type Registry struct {
	table   records.Table[Sandbox]
	index   *Index
	holds   *collector.Holds
	peers   Peers
	history *history.Store
	quota   func(team string) auth.Quota
	bootID  string
	// onDue is called when a sandbox's deadline or retention may have run out.
	onDue func(id string)
	saves pace.Signal

	stopping chan struct{}  // closed by close
	work     sync.WaitGroup // operations, and the watchers of VMs

	mu      sync.RWMutex
	entries map[string]*entry
}

// Table is where sandboxes are stored.
func Table(db *records.DB) records.Table[Sandbox] { return records.NewTable[Sandbox](db, "sandboxes") }

// begin counts an operation, for close to wait for. The caller must call work.Done.
func (r *Registry) begin() error {
	r.mu.RLock()
	defer r.mu.RUnlock()
	select {
	case <-r.stopping:
		return fmt.Errorf("%w: it is stopping", engine.ErrUnavailable)
	default:
		r.work.Add(1)
		return nil
	}
}

func (r *Registry) close() {
	r.mu.Lock()
	close(r.stopping)
	r.mu.Unlock()
	r.work.Wait()
}

func (r *Registry) lookUp(id string) (*entry, Sandbox, *runningVM) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if e := r.entries[id]; e != nil {
		return e, e.record, e.vm
	}
	return nil, Sandbox{}, nil
}

// Get returns a running or paused sandbox. For a lost one it returns both the record and an error.
func (r *Registry) Get(id string) (Sandbox, error) {
	_, record, _ := r.lookUp(id)
	return record, record.missing(id)
}

// Record returns a sandbox in any state, and whether this host has it.
func (r *Registry) Record(id string) (Sandbox, bool) {
	e, record, _ := r.lookUp(id)
	return record, e != nil
}

// Saves receives after a sandbox has got a new snapshot.
func (r *Registry) Saves() <-chan struct{} { return r.saves }

// withSandbox runs fn as the only operation on a sandbox. Only the wait for earlier operations can be cancelled.
func (r *Registry) withSandbox(ctx context.Context, id string, fn func(context.Context, *entry) error) error {
	if err := r.begin(); err != nil {
		return err
	}
	defer r.work.Done()
	e, _, _ := r.lookUp(id)
	if e == nil {
		return NotFound(id)
	}
	select {
	case e.lock <- struct{}{}:
		defer e.unlock()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	r.noticeLoss(e)
	err := fn(context.WithoutCancel(ctx), e)
	if err != nil && r.noticeLoss(e) {
		return e.record.missing(id)
	}
	return err
}

// withTransition is like withSandbox, but fails unless the current state allows ev.
func (r *Registry) withTransition(ctx context.Context, id string, ev event, fn func(context.Context, *entry) error) error {
	return r.withSandbox(ctx, id, func(ctx context.Context, e *entry) error {
		if _, err := e.record.next(ev); err != nil {
			return err
		}
		return fn(ctx, e)
	})
}

// commit is the one function that changes a sandbox. It writes the record first, so nothing is
// visible that a crash would take back. vm is the VM of a sandbox that runs afterwards.
func (r *Registry) commit(e *entry, ev event, vm *runningVM, edit func(*Sandbox)) error {
	before := e.record
	after, err := r.successor(before, ev, vm, edit)
	if err != nil {
		return err
	}
	var change string
	if after.State != before.State || ev == rollBack {
		change = "sandbox " + after.describeChange(ev, before.State)
		after.remember(guest.LogLine{Time: time.Now().UTC(), Message: change})
	}
	// No other node starts a sandbox that the cluster takes for running, so the cluster may hear late of what happens to one.
	mustReach := before.State != Running || ev == rollBack
	done, err := r.peers.Publish(before, after, mustReach)
	if err == nil {
		err = r.write(after)
		defer done(err == nil)
	}
	// A loss takes effect even if it cannot be written: it is a fact, and the next start would find it again.
	if err != nil && ev != lose {
		return err
	}
	if after.Gone() { // first, so that whoever misses the sandbox finds the reason
		r.history.End(after.Ending(after.Reason))
	}
	r.apply(e, after, vm)
	if after.Snapshot != before.Snapshot {
		r.saves.Notify()
	}
	if change != "" {
		logChange(before, after, change)
	}
	return nil
}

// successor returns the record that follows an event.
func (r *Registry) successor(before Sandbox, ev event, vm *runningVM, edit func(*Sandbox)) (after Sandbox, err error) {
	after = before
	after.State, err = before.next(ev)
	if err != nil {
		return after, err
	}
	after.Slot = ""
	if vm != nil {
		after.Slot, after.Boot = vm.Name(), r.bootID
	}
	edit(&after)
	if !after.Saved.Unresponsive && !after.Saved.Salvaged {
		after.Fallback = Origin{}
	}
	lifetime := r.quota(after.Team).Lifetime()
	if after.State == Running && lifetime > 0 && after.EndAt.Sub(after.StartedAt) > lifetime && !after.EndAt.Equal(before.EndAt) {
		after.EndAt = after.StartedAt.Add(lifetime)
	}
	return after, nil
}

func (r *Registry) write(s Sandbox) error {
	if s.Gone() {
		return r.table.Delete(s.ID)
	}
	return r.table.Put(s.ID, s)
}

// apply makes the index, the holds, the VM and the timer agree with a record.
func (r *Registry) apply(e *entry, record Sandbox, vm *runningVM) {
	if record.Gone() {
		record.Snapshot, record.Start = "", ""
		r.history.Release(record.ID)
	}
	oldVM, oldSnapshots := e.vm, e.snapshots
	defer oldSnapshots.Close()
	e.snapshots = r.holds.Hold(append(record.Snapshots(), record.Start)...)

	r.mu.Lock()
	e.record, e.vm = record, vm
	if record.Gone() {
		delete(r.entries, record.ID)
		r.index.Remove(record.ID)
	} else {
		r.entries[record.ID] = e
		r.index.Put(&record)
	}
	r.mu.Unlock()

	if oldVM != vm && oldVM != nil {
		oldVM.end()
	}
	if oldVM != vm && vm != nil {
		vm.Linger()
		r.work.Go(func() { r.watch(record.ID, vm) })
	}
	r.schedule(e, record.Due())
}

// schedule replaces a sandbox's timer. The zero time means never.
func (r *Registry) schedule(e *entry, at time.Time) {
	if e.timer != nil {
		e.timer.Stop()
	}
	if id := e.record.ID; !at.IsZero() {
		e.timer = time.AfterFunc(time.Until(at), func() { r.onDue(id) })
	}
}
