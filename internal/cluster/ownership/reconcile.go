package ownership

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/cluster"
	"agentenv/internal/cluster/archive"
	"agentenv/internal/cluster/membership"
	"agentenv/internal/cluster/mirror"
	"agentenv/internal/pace"
	"agentenv/internal/sandbox"
)

// Owner repairs the entries that a Publisher could not write, and takes sandboxes over from other nodes.
type Owner struct {
	Publisher *Publisher
	Manager   *sandbox.Manager
	Fencing   *membership.Fencing
	Archive   *archive.Archive
}

// DropAll implements membership.Owner.
func (o *Owner) DropAll(ctx context.Context) (err error) {
	for s := range o.Manager.Index.Select(sandbox.Query{}) {
		err = errors.Join(err, o.Manager.Registry.Forget(ctx, s.ID, s.Epoch))
	}
	return err
}

// ReconcileAll implements membership.Owner.
func (o *Owner) ReconcileAll(ctx context.Context, lease int64) error {
	view := o.Publisher.view
	for s := range o.Manager.Index.Select(sandbox.Query{}) {
		view.Dirty.Add(s.ID)
	}
	view.RLock()
	for id, e := range view.State.Sandboxes {
		if e.Node == view.State.Self {
			view.Dirty.Add(id)
		}
	}
	view.RUnlock()
	return o.ReconcileDirty(ctx, lease)
}

// ReconcileDirty implements membership.Owner.
func (o *Owner) ReconcileDirty(ctx context.Context, lease int64) error {
	dirty := o.Publisher.view.Dirty
	var g errgroup.Group
	g.SetLimit(16)
	for _, id := range dirty.Take() {
		g.Go(func() error {
			err := o.reconcile(ctx, id, lease)
			if err != nil {
				dirty.Add(id)
			}
			return err
		})
	}
	return g.Wait()
}

// reconcile makes a sandbox's entry agree with its record, or drops the record if the sandbox is no longer this node's.
func (o *Owner) reconcile(ctx context.Context, id string, lease int64) error {
	unlock, err := o.Publisher.locks.Lock(ctx, id)
	if err != nil {
		return err
	}
	s, here := o.Manager.Registry.Record(id)
	if here {
		err = o.publishRecord(s, lease)
	} else {
		err = o.releaseEntry(id, lease)
	}
	if err == nil {
		o.Publisher.kills.forget(id)
	}
	unlock()
	if here && errors.Is(err, sandbox.ErrMoved) {
		return o.dropStale(ctx, s)
	}
	return err
}

// publishRecord fails with ErrMoved if another node has taken or killed the sandbox.
func (o *Owner) publishRecord(s sandbox.Sandbox, lease int64) error {
	p, view := o.Publisher, o.Publisher.view
	joining := p.session.Identity.Record().Cluster == ""
	return view.Update(func() (mirror.Txn, error) {
		guard, err := membership.LeaseGuardLocked(view, lease)
		switch e, owned := view.State.Sandboxes[s.ID], view.State.Owns(s); {
		case err != nil:
			return mirror.Txn{}, err
		case owned && p.entryLocked(s, e).Sum == e.Sum:
			return mirror.Txn{}, nil
		case owned || e == nil && joining:
			return mirror.When(append(guard, view.UnchangedLocked(entryKey(s.ID))...), p.storeLocked(s)), nil
		}
		return mirror.Txn{}, sandbox.ErrMoved
	})
}

// releaseEntry handles an entry that may name this node, which has no record of it. That follows a kill during an outage,
// a takeover that failed half way, or a data folder from a backup. What can still be resumed is left for any node to take.
func (o *Owner) releaseEntry(id string, lease int64) error {
	view, killed := o.Publisher.view, o.Publisher.kills.has(id)
	var resumable bool
	err := view.Update(func() (mirror.Txn, error) {
		guard, err := membership.LeaseGuardLocked(view, lease)
		e := view.State.Sandboxes[id]
		if err != nil || e == nil || e.Node != view.State.Self {
			return mirror.Txn{}, err
		}
		resumable = !killed && view.State.WithoutOwner(e).Snapshot != ""
		if resumable {
			return mirror.Txn{}, nil
		}
		return mirror.When(append(guard, view.UnchangedLocked(entryKey(id))...), view.Delete(entryKey(id))), nil
	})
	if resumable {
		_, err = o.reassign(id, "", func(e *cluster.Entry) bool { return e.Node == view.State.Self })
	}
	return err
}

// dropStale forgets a sandbox that another node has taken. If it has no VM, this does not wait
// for an operation on it: that can start no VM, and may be the very move that made it stale.
func (o *Owner) dropStale(ctx context.Context, s sandbox.Sandbox) error {
	registry := o.Manager.Registry
	if s.State == sandbox.Running {
		return registry.Forget(ctx, s.ID, s.Epoch)
	}
	go func() {
		if registry.Forget(ctx, s.ID, s.Epoch) != nil && pace.Sleep(ctx, mirror.CallLimit) {
			o.Publisher.view.Dirty.Add(s.ID)
		}
	}()
	return nil
}
