package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	etcd "go.etcd.io/etcd/client/v3"

	"agentenv/internal/sandbox"
)

// reassign gives a sandbox to a node, or to none, in the next epoch and as its owner's loss has left it. check sees the entry with the mirror locked.
func (c *Cluster) reassign(id, to string, check func(*entry) error) (sandbox.Sandbox, error) {
	ctx, cancel := context.WithTimeout(context.Background(), callLimit)
	defer cancel()
	name := key(sandboxesTable, id)
	found, err := c.client.Get(ctx, c.Prefix+name)
	if err != nil {
		return sandbox.Sandbox{}, outage(err)
	} else if len(found.Kvs) == 0 {
		return sandbox.Sandbox{}, sandbox.ErrMoved
	}
	var old entry
	if err := errors.Join(json.Unmarshal(found.Kvs[0].Value, &old), c.await(ctx, found.Kvs[0].ModRevision)); err != nil {
		return sandbox.Sandbox{}, err
	}
	var s sandbox.Sandbox
	err = c.change(func() ([]etcd.Cmp, []etcd.Op, error) {
		if c.revisions[name] != found.Kvs[0].ModRevision {
			return nil, nil, sandbox.ErrMoved
		}
		if s = old.Sandbox; s.State == sandbox.Running || !c.state.whole(&s) {
			s = c.state.orphaned(&old, c.state.nameOf(old.Node))
		}
		s.Epoch, s.Slot = s.Epoch+1, ""
		next := c.entryOf(s, nil)
		next.Node = to
		conditions, err := c.unchanged(name, key(presenceTable, old.Node), key(membersTable, old.Node)), check(&old)
		if to != "" && err == nil {
			var agreed []etcd.Cmp
			agreed, err = c.agreedLocked()
			conditions = append(conditions, agreed...)
		}
		return conditions, []etcd.Op{c.put(name, next)}, err
	})
	return s, err
}

// Take makes a sandbox this node's, unless it is. It fails with ErrMoved if its owner is alive and has more of it than the bucket.
func (c *Cluster) Take(ctx context.Context, id string) error {
	unlockTaking, err := c.owning.Lock(ctx, "take "+id)
	if err != nil {
		return err
	}
	defer unlockTaking()
	stale, here := c.Sandboxes.Record(id)
	c.mu.RLock()
	e, mine := c.state.sandboxes[id], here && c.ownsLocked(stale)
	var seen sandbox.Sandbox
	var lostAt time.Time
	if e != nil {
		seen, lostAt, err = c.state.view(e), c.state.nodes[e.Node].lostAt, c.takeableLocked(e)
	}
	c.mu.RUnlock()
	switch {
	case mine:
		return nil
	case e == nil:
		return sandbox.NoSandbox(id)
	case err != nil:
		return err
	}
	if e.Sandbox.State == sandbox.Running {
		if err := c.awaitFenced(ctx, e.Node); err != nil {
			return err
		}
	}
	defer c.Collector.Release(seen.Snapshots()...)
	for _, snapshot := range seen.Snapshots() {
		if c.Collector.Revive(snapshot); err == nil {
			err = c.Archive.Adopt(ctx, snapshot)
		}
	}
	if err == nil && here {
		err = c.Sandboxes.Forget(ctx, id, stale.Epoch)
	}
	if err != nil {
		return err
	}
	unlock, _ := c.owning.Lock(context.Background(), id)
	defer unlock()
	defer c.pending.add(id)
	s, err := c.reassign(id, c.id, func(now *entry) error {
		if now.Sum != e.Sum || now.Node != e.Node || c.state.view(now).Snapshot != seen.Snapshot || !c.state.nodes[e.Node].lostAt.Equal(lostAt) {
			return sandbox.ErrMoved
		}
		return c.takeableLocked(now)
	})
	if err != nil {
		return err
	}
	return c.Sandboxes.Receive(s)
}

// takeableLocked allows a live owner to lose only what it has wholly uploaded. It finds out when it next writes, which is before any VM serves.
func (c *Cluster) takeableLocked(e *entry) error {
	if s := &e.Sandbox; c.state.nodes[e.Node].alive() && (s.State == sandbox.Running || s.Snapshot != "" && !c.state.whole(s)) {
		return sandbox.ErrMoved
	}
	return nil
}

// Discard kills a sandbox whose node is lost. If that comes back, it ends the VM before it serves anything.
func (c *Cluster) Discard(id string) error {
	return c.change(func() ([]etcd.Cmp, []etcd.Op, error) {
		e := c.state.sandboxes[id]
		if e == nil {
			return nil, nil, sandbox.NoSandbox(id)
		} else if c.state.nodes[e.Node].alive() {
			return nil, nil, sandbox.ErrMoved
		}
		return c.unchanged(key(sandboxesTable, id), key(presenceTable, e.Node)), []etcd.Op{c.remove(key(sandboxesTable, id))}, nil
	})
}
