package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"hash/fnv"
	"maps"
	"slices"
	"sync"

	etcd "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"agentenv/internal/auth"
	"agentenv/internal/sandbox"
)

// keptHistory is how many lines of its log a sandbox takes to another node.
const keptHistory = 8

// pending has the sandboxes whose entries may differ from this node's records.
type pending struct {
	mu   sync.Mutex
	ids  map[string]bool
	wake chan struct{}
}

func (p *pending) nudge() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

func (p *pending) add(id string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ids[id] = true
	p.nudge()
}

func (c *Cluster) ownsLocked(s sandbox.Sandbox) bool {
	e := c.state.sandboxes[s.ID]
	return e != nil && e.Node == c.id && e.Sandbox.Epoch == s.Epoch
}

// entryOf returns the entry that follows old, which may be nil. The caller has locked the mirror.
func (c *Cluster) entryOf(s sandbox.Sandbox, old *entry) entry {
	s.History = s.History[max(0, len(s.History)-keptHistory):]
	sum := fnv.New64a()
	_ = json.NewEncoder(sum).Encode(s) // it is stored as JSON
	e := entry{Node: c.id, Sandbox: s, Sum: sum.Sum64()}
	if old == nil || c.state.whole(&s) {
		return e
	}
	if e.Earlier = old.Earlier; c.state.whole(&old.Sandbox) {
		// The mirror lacks the root, which only a rollback changes, and that goes to what is uploaded.
		shape := old.Sandbox.Shape
		shape.Root = s.Root
		e.Earlier = &sandbox.Origin{Snapshot: old.Sandbox.Snapshot, Saved: old.Sandbox.Saved, Shape: &shape}
	}
	return e
}

func (c *Cluster) storeLocked(s sandbox.Sandbox) etcd.Op {
	if s.Gone() {
		return c.remove(key(sandboxesTable, s.ID))
	}
	return c.put(key(sandboxesTable, s.ID), c.entryOf(s, c.state.sandboxes[s.ID]))
}

// MayStart is that of sandbox.Peers.
func (c *Cluster) MayStart(s sandbox.Sandbox) error {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if _, err := c.agreedLocked(); err != nil {
		return err
	} else if c.down.Load() {
		return errDown
	} else if !s.Gone() && !c.ownsLocked(s) {
		return sandbox.ErrMoved
	}
	return nil
}

// Publish is that of sandbox.Peers. It succeeds only under the node's lease and the sandbox's epoch.
func (c *Cluster) Publish(before, after sandbox.Sandbox, firm bool) (func(bool), error) {
	unlock, _ := c.owning.Lock(context.Background(), after.ID) // fails only with its context
	keys, quota := []string{key(sandboxesTable, after.ID)}, auth.Quota{}
	if after.State == sandbox.Running && (before.State != sandbox.Running || before.Load() != after.Load()) {
		quota = c.Quota(after.Team)
	}
	if max(quota.Sandboxes, quota.VCPUs, quota.MemoryMiB) > 0 {
		keys = append(keys, key(loadsTable, after.Team))
		unlockTeam, _ := c.owning.Lock(context.Background(), keys[1])
		defer unlockTeam()
	}
	err := c.change(func() ([]etcd.Cmp, []etcd.Op, error) {
		conditions, err := c.agreedLocked()
		if err == nil && !before.Gone() && !c.ownsLocked(before) {
			err = sandbox.ErrMoved
		}
		changes := []etcd.Op{c.storeLocked(after)}
		if err == nil && len(keys) > 1 {
			load := c.loadLocked(after.Team, "").Plus(1, after.Load())
			if before.State == sandbox.Running {
				load = load.Plus(-1, before.Load())
			}
			changes, err = append(changes, c.put(keys[1], true)), load.Within(quota)
		}
		return append(conditions, c.unchanged(keys...)...), changes, err
	})
	done := func(written bool) {
		if !written || err != nil {
			c.pending.add(after.ID)
		}
		unlock()
	}
	if err != nil && (firm || errors.Is(err, sandbox.ErrMoved)) {
		done(false)
		return nil, err
	}
	if err != nil && after.Gone() {
		if err := c.kills.add(after.ID); err != nil {
			done(false)
			return nil, err
		}
	}
	return done, nil
}

// settleAll goes over all that the node has, and all that the cluster takes it to have.
func (c *Cluster) settleAll(ctx context.Context, lease int64) error {
	for _, s := range c.Sandboxes.ListWithLost(func(*sandbox.Sandbox) bool { return true }) {
		c.pending.add(s.ID)
	}
	c.mu.RLock()
	for id, e := range c.state.sandboxes {
		if e.Node == c.id {
			c.pending.add(id)
		}
	}
	c.mu.RUnlock()
	return c.settlePending(ctx, lease)
}

func (c *Cluster) settlePending(ctx context.Context, lease int64) error {
	c.pending.mu.Lock()
	ids := slices.Collect(maps.Keys(c.pending.ids))
	clear(c.pending.ids)
	c.pending.mu.Unlock()
	var g errgroup.Group
	g.SetLimit(16)
	for _, id := range ids {
		g.Go(func() error {
			err := c.settle(ctx, id, lease)
			if err != nil {
				c.pending.add(id)
			}
			return err
		})
	}
	return g.Wait()
}

// settle makes a sandbox's entry agree with its record, or drops the record if the sandbox is no longer this node's.
func (c *Cluster) settle(ctx context.Context, id string, lease int64) error {
	unlock, err := c.owning.Lock(ctx, id)
	if err != nil {
		return err
	}
	s, here := c.Sandboxes.Record(id)
	joining, killed := c.membership().Cluster == "", c.kills.has(id)
	var unclaimed bool
	err = c.change(func() ([]etcd.Cmp, []etcd.Op, error) {
		e, self := c.state.sandboxes[id], c.state.nodes[c.id]
		conditions := append(c.under(lease), c.unchanged(key(sandboxesTable, id))...)
		switch {
		case !self.alive() || self.presence.Session != lease:
			return nil, nil, outage("this node's lease has run out")
		case here && c.ownsLocked(s) && c.entryOf(s, e).Sum == e.Sum, !here && (e == nil || e.Node != c.id):
			return nil, nil, nil
		case here && (c.ownsLocked(s) || e == nil && joining):
			return conditions, []etcd.Op{c.storeLocked(s)}, nil
		case here:
			return nil, nil, sandbox.ErrMoved
		case killed || c.state.orphaned(e, "").Snapshot == "":
			return conditions, []etcd.Op{c.remove(key(sandboxesTable, id))}, nil
		}
		unclaimed = true
		return nil, nil, nil
	})
	if unclaimed { // a takeover that failed half way, or a data folder from a backup
		_, err = c.reassign(id, "", func(e *entry) error {
			if e.Node != c.id {
				return sandbox.ErrMoved
			}
			return nil
		})
	}
	if err == nil {
		c.kills.forget(id)
	}
	if unlock(); here && errors.Is(err, sandbox.ErrMoved) {
		return c.dropStale(ctx, s)
	}
	return err
}

// dropStale does not wait for an operation on a sandbox without a VM, which can start none and may be the very one that is moving it.
func (c *Cluster) dropStale(ctx context.Context, s sandbox.Sandbox) error {
	if s.State == sandbox.Running {
		return c.Sandboxes.Forget(ctx, s.ID, s.Epoch)
	}
	go func() {
		if c.Sandboxes.Forget(ctx, s.ID, s.Epoch) != nil && sleep(ctx, callLimit) {
			c.pending.add(s.ID)
		}
	}()
	return nil
}
