package ownership

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"agentenv/internal/cluster"
	"agentenv/internal/cluster/mirror"
	"agentenv/internal/sandbox"
)

// readEntry returns an entry whole, which the view does not keep, once the view has reached its revision.
func (o *Owner) readEntry(id string) (e cluster.Entry, revision int64, err error) {
	view := o.Publisher.view
	ctx, cancel := context.WithTimeout(context.Background(), mirror.CallLimit)
	defer cancel()
	found, err := view.Client.Get(ctx, view.Path(entryKey(id)))
	if err != nil {
		return e, 0, mirror.Outage(err)
	}
	if len(found.Kvs) == 0 {
		return e, 0, sandbox.ErrMoved
	}
	revision = found.Kvs[0].ModRevision
	err = errors.Join(json.Unmarshal(found.Kvs[0].Value, &e), view.Await(ctx, revision))
	return e, revision, err
}

// reassign gives a sandbox to a node, or to none, in its next epoch and with only what the bucket has.
// It fails with ErrMoved unless expected, which runs with the view locked, accepts the entry.
func (o *Owner) reassign(id, to string, expected func(*cluster.Entry) bool) (s sandbox.Sandbox, err error) {
	old, revision, err := o.readEntry(id)
	if err != nil {
		return s, err
	}
	p, view, key := o.Publisher, o.Publisher.view, entryKey(id)
	err = view.Update(func() (mirror.Txn, error) {
		if view.RevisionLocked(key) != revision || !expected(&old) {
			return mirror.Txn{}, sandbox.ErrMoved
		}
		s = old.Sandbox
		if s.State == sandbox.Running || !view.State.FullyUploaded(&s) {
			s = view.State.WithoutOwner(&old)
		}
		s.Epoch++
		s.Slot = ""
		next := p.entryLocked(s, nil)
		next.Node = to
		unchanged := view.UnchangedLocked(key, mirror.Key(cluster.PresenceTable, old.Node), mirror.Key(cluster.MembersTable, old.Node))
		if to == "" {
			return mirror.When(unchanged, view.Put(key, next)), nil
		}
		guard, err := p.session.GuardLocked()
		return mirror.When(append(unchanged, guard...), view.Put(key, next)), err
	})
	return s, err
}

// sighting is a sandbox of another node at the moment when a takeover began.
type sighting struct {
	entry       *cluster.Entry
	reported    sandbox.Sandbox
	ownerLostAt time.Time
}

// look returns nil for a sandbox that is this node's already.
func (o *Owner) look(id string) (*sighting, error) {
	record, here := o.Manager.Registry.Record(id)
	killed := o.Publisher.kills.has(id) // its entry stays until etcd hears of the kill
	view := o.Publisher.view
	view.RLock()
	defer view.RUnlock()
	switch e := view.State.Sandboxes[id]; {
	case here && view.State.Owns(record):
		return nil, nil
	case e == nil || killed:
		return nil, sandbox.NotFound(id)
	case !view.State.Movable(e):
		return nil, sandbox.ErrMoved
	default:
		return &sighting{e, view.State.Report(e), view.State.Nodes[e.Node].LostAt}, nil
	}
}

// Take makes a sandbox this node's, unless it is. It fails with ErrMoved if its owner is alive and has more of it than the bucket.
func (o *Owner) Take(ctx context.Context, id string) error {
	p, registry := o.Publisher, o.Manager.Registry
	unlock, err := p.locks.Lock(ctx, "take "+id)
	if err != nil {
		return err
	}
	defer unlock()
	seen, err := o.look(id)
	if seen == nil {
		return err
	}
	if seen.entry.Sandbox.State == sandbox.Running {
		if err := o.Fencing.AwaitFenced(ctx, seen.entry.Node); err != nil {
			return err
		}
	}
	defer o.Manager.Holds.Revive(seen.reported.Snapshots()...).Close()
	for _, snapshot := range seen.reported.Snapshots() {
		if err := o.Archive.Fetch(ctx, snapshot); err != nil {
			return err
		}
	}
	if stale, here := registry.Record(id); here { // from an earlier time on this node
		if err := registry.Forget(ctx, id, stale.Epoch); err != nil {
			return err
		}
	}
	defer p.lock(id)()
	defer p.view.Dirty.Add(id)
	state := p.view.State
	// If the old owner has been back meanwhile, even briefly, the wait for its fence no longer counts.
	s, err := o.reassign(id, state.Self, func(now *cluster.Entry) bool {
		return now.Sum == seen.entry.Sum && now.Node == seen.entry.Node && state.Report(now).Snapshot == seen.reported.Snapshot &&
			state.Nodes[now.Node].LostAt.Equal(seen.ownerLostAt) && state.Movable(now)
	})
	if err != nil {
		return err
	}
	return registry.Receive(s)
}

// Resumption asks a node to take over a paused sandbox and run it.
type Resumption struct {
	ID      string        `json:"id"`
	Timeout time.Duration `json:"timeout"`
}

// Resume carries out a Resumption on this node.
func (o *Owner) Resume(ctx context.Context, r Resumption) error {
	if err := o.Take(ctx, r.ID); err != nil {
		return err
	}
	_, _, err := o.Manager.Connect(ctx, r.ID, sandbox.StartOptions{Timeout: r.Timeout})
	return err
}

// Discard kills a sandbox whose node is lost. If that node comes back, it ends the VM before it serves anything.
func (o *Owner) Discard(id string) error {
	view := o.Publisher.view
	return view.Update(func() (mirror.Txn, error) {
		e := view.State.Sandboxes[id]
		if e == nil {
			return mirror.Txn{}, sandbox.NotFound(id)
		}
		if view.State.Nodes[e.Node].Alive() {
			return mirror.Txn{}, sandbox.ErrMoved
		}
		return mirror.When(view.UnchangedLocked(entryKey(id), mirror.Key(cluster.PresenceTable, e.Node)), view.Delete(entryKey(id))), nil
	})
}
