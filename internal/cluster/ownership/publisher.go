// Package ownership keeps the cluster's entry for each sandbox in step with the record of the node that owns it,
// and moves sandboxes between nodes.
package ownership

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"hash/fnv"

	etcd "go.etcd.io/etcd/client/v3"

	"agentenv/internal/auth"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/membership"
	"agentenv/internal/cluster/mirror"
	"agentenv/internal/keyed"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
)

// keptHistory is how many lines of its log a sandbox takes to another node.
const keptHistory = 8

func entryKey(id string) string { return mirror.Key(cluster.SandboxesTable, id) }

// Publisher writes the changes of this node's sandboxes to etcd.
type Publisher struct {
	view    *cluster.View
	session *membership.Session
	quota   func(team string) auth.Quota
	kills   *kills
	// locks has one for each sandbox, held while its entry and its record may differ, and one for each team's quota.
	locks keyed.Locks
}

// OpenPublisher loads the kills that etcd has yet to hear of.
func OpenPublisher(db *records.DB, view *cluster.View, session *membership.Session, quota func(team string) auth.Quota) (*Publisher, error) {
	k := &kills{table: KillTable(db)}
	var err error
	k.ids, err = k.table.All()
	for id := range k.ids {
		view.Dirty.Add(id)
	}
	return &Publisher{view: view, session: session, quota: quota, kills: k}, err
}

func (p *Publisher) lock(name string) (unlock func()) {
	unlock, _ = p.locks.Lock(context.Background(), name) // fails only when the context ends
	return unlock
}

// entryLocked returns the entry for a record. old is the entry before, or nil.
func (p *Publisher) entryLocked(s sandbox.Sandbox, old *cluster.Entry) cluster.Entry {
	state := p.view.State
	s.History = s.History[max(0, len(s.History)-keptHistory):]
	sum := fnv.New64a()
	_ = json.NewEncoder(sum).Encode(s) // a record always has a JSON form
	e := cluster.Entry{Node: state.Self, Sandbox: s, Sum: sum.Sum64()}
	if old == nil || state.FullyUploaded(&s) {
		return e
	}
	e.Earlier = old.Earlier
	if state.FullyUploaded(&old.Sandbox) {
		// The view does not keep the root. Only a rollback to a template changes that, and a template is always uploaded.
		shape := old.Sandbox.Shape
		shape.Root = s.Root
		e.Earlier = &sandbox.Origin{Snapshot: old.Sandbox.Snapshot, Saved: old.Sandbox.Saved}
		e.Earlier.Shape = cmp.Or(e.Earlier.Shape, &shape)
	}
	return e
}

// storeLocked returns the change that makes the entry agree with a record.
func (p *Publisher) storeLocked(s sandbox.Sandbox) etcd.Op {
	if s.Gone() {
		return p.view.Delete(entryKey(s.ID))
	}
	return p.view.Put(entryKey(s.ID), p.entryLocked(s, p.view.State.Sandboxes[s.ID]))
}

// MayStart implements sandbox.Peers.
func (p *Publisher) MayStart(s sandbox.Sandbox) error {
	p.view.RLock()
	defer p.view.RUnlock()
	if _, err := p.session.GuardLocked(); err != nil {
		return err
	}
	if err := p.view.CheckUp(); err != nil {
		return err
	}
	if !s.Gone() && !p.view.State.Owns(s) {
		return sandbox.ErrMoved
	}
	return nil
}

// Publish implements sandbox.Peers.
func (p *Publisher) Publish(before, after sandbox.Sandbox, mustReach bool) (done func(written bool), err error) {
	unlock := p.lock(after.ID)
	failure := p.write(before, after)
	done = func(written bool) {
		defer unlock()
		if !written || failure != nil {
			p.view.Dirty.Add(after.ID)
		}
	}
	switch {
	case failure == nil:
	case mustReach || errors.Is(failure, sandbox.ErrMoved):
		err = failure
	case after.Gone():
		err = p.kills.add(after.ID)
	}
	if err != nil {
		done(false)
		return nil, err
	}
	return done, nil
}

// write succeeds only under the node's lease, in the sandbox's epoch, and within its team's quota.
func (p *Publisher) write(before, after sandbox.Sandbox) error {
	view, loadKey := p.view, mirror.Key(cluster.LoadsTable, after.Team)
	var quota auth.Quota
	if after.State == sandbox.Running && (before.State != sandbox.Running || before.Load() != after.Load()) {
		quota = p.quota(after.Team)
	}
	limited := max(quota.Sandboxes, quota.VCPUs, quota.MemoryMiB) > 0
	if limited {
		defer p.lock(loadKey)()
	}
	return view.Update(func() (mirror.Txn, error) {
		guard, err := p.session.GuardLocked()
		if err != nil {
			return mirror.Txn{}, err
		}
		if !before.Gone() && !view.State.Owns(before) {
			return mirror.Txn{}, sandbox.ErrMoved
		}
		txn := mirror.When(append(guard, view.UnchangedLocked(entryKey(after.ID))...), p.storeLocked(after))
		if !limited {
			return txn, nil
		}
		load := view.State.TeamLoad(after.Team, "").Plus(after.Load())
		if before.State == sandbox.Running {
			load = load.Minus(before.Load())
		}
		txn.If = append(txn.If, view.UnchangedLocked(loadKey)...)
		txn.Then = append(txn.Then, view.Put(loadKey, true))
		return txn, load.Within(quota)
	})
}
