package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	etcd "go.etcd.io/etcd/client/v3"

	"agentenv/internal/durable"
	"agentenv/internal/localrpc"
	"agentenv/internal/sandbox"
)

// session is the node's standing in the cluster.
type session struct {
	saving sync.Mutex

	mu    sync.Mutex
	saved Membership
	// lease is the one that is being renewed, and agreed the last under which this process has checked what it owns.
	lease, agreed int64
	renewedAt     time.Time
	// The node may serve until then. serving ends with that time.
	until   time.Time
	serving context.Context
	fence   context.CancelFunc
	timer   *time.Timer
	trouble error
	// entered is closed once the node has first agreed with the cluster.
	entered chan struct{}
}

var errRemoved = errors.New("this node has been removed from the cluster; it can join again with an empty data folder")

func (c *Cluster) membership() Membership {
	c.session.mu.Lock()
	defer c.session.mu.Unlock()
	return c.session.saved
}

func (c *Cluster) save(edit func(*Membership)) error {
	s := &c.session
	s.saving.Lock()
	defer s.saving.Unlock()
	m := c.membership()
	edit(&m)
	err := c.table.Put(membershipKey, m)
	if err == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.saved = m
	}
	return err
}

// serveUntilLocked moves the fence, which is never closer than it was.
func (s *session) serveUntilLocked(until time.Time) {
	if !until.After(s.until) || !until.After(time.Now()) {
		return
	}
	if s.until = until; s.timer == nil || !s.timer.Stop() {
		s.serving, s.fence = context.WithCancel(context.Background())
	}
	fence := s.fence
	s.timer = time.AfterFunc(time.Until(until), func() {
		fence()
		slog.Warn("this node serves no sandbox until it reaches etcd, or other nodes that cannot either")
	})
}

// Serving returns a context that lasts while this node may serve its sandboxes. No other node takes one that runs until it has ended.
func (c *Cluster) Serving() (context.Context, error) {
	s := &c.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Now().Before(s.until) {
		return s.serving, nil
	}
	return nil, s.notInLocked()
}

func (s *session) notInLocked() error {
	if s.trouble != nil {
		return localrpc.Outage("this node is out of its cluster: %v", s.trouble)
	}
	return localrpc.Outage("this node is entering its cluster")
}

// Ready reports whether the node has ever learned what the cluster holds.
func (c *Cluster) Ready() error {
	select {
	case <-c.session.entered:
		return nil
	default:
		c.session.mu.Lock()
		defer c.session.mu.Unlock()
		return c.session.notInLocked()
	}
}

// AwaitEntry waits a while for that.
func (c *Cluster) AwaitEntry(ctx context.Context) {
	select {
	case <-c.session.entered:
	case <-time.After(2 * callLimit):
	case <-ctx.Done():
	}
}

// Current must come before a request is answered. While etcd is down the node goes by what it last heard.
func (c *Cluster) Current() error {
	if _, err := c.Serving(); err != nil {
		return err
	}
	if err := c.Ready(); err != nil {
		return err
	}
	_ = c.Sync()
	return nil
}

// agreedLocked returns the condition that etcd still has the session in which the node has agreed with the cluster. The caller has locked the mirror.
func (c *Cluster) agreedLocked() ([]etcd.Cmp, error) {
	s := &c.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := c.state.nodes[c.id].presence; p == nil || p.Session != s.agreed {
		return nil, s.notInLocked()
	}
	return c.under(s.agreed), nil
}

func (c *Cluster) under(lease int64) []etcd.Cmp {
	return []etcd.Cmp{etcd.Compare(etcd.LeaseValue(c.Prefix+key(presenceTable, c.id)), "=", lease)}
}

// report logs only a change of what stands in the node's way.
func (c *Cluster) report(err error) {
	s := &c.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil && (s.trouble == nil || s.trouble.Error() != err.Error()) {
		slog.Warn("cannot take part in the cluster", "error", err)
	} else if err == nil && s.trouble != nil {
		slog.Info("taking part in the cluster again")
	}
	s.trouble = err
}

func (c *Cluster) keepLease(ctx context.Context) {
	for lease := c.membership().Session; ctx.Err() == nil; {
		began := time.Now()
		calling, cancel := context.WithTimeout(etcd.WithRequireLeader(ctx), min(callLimit, c.Lease/3))
		var seconds int64
		var err error
		if lease == 0 {
			var granted *etcd.LeaseGrantResponse
			if granted, err = c.client.Grant(calling, int64(c.Lease.Seconds())); err == nil {
				lease, seconds = int64(granted.ID), granted.TTL
			}
		} else {
			var renewed *etcd.LeaseKeepAliveResponse
			if renewed, err = c.client.KeepAliveOnce(calling, etcd.LeaseID(lease)); err == nil {
				seconds = renewed.TTL
			}
		}
		if cancel(); errors.Is(err, rpctypes.ErrLeaseNotFound) {
			lease = 0
			continue
		}
		if c.down.Store(err != nil); err != nil {
			if ctx.Err() == nil {
				c.report(outage(err))
			}
			sleep(ctx, 200*time.Millisecond)
			continue
		}
		s := &c.session
		s.mu.Lock()
		if s.lease != lease {
			c.pending.nudge()
		}
		if s.lease, s.renewedAt = lease, began; s.agreed == lease {
			s.serveUntilLocked(began.Add(time.Duration(seconds) * time.Second))
		}
		s.mu.Unlock()
		sleep(ctx, min(c.Lease, time.Duration(seconds)*time.Second)/5)
	}
}

// keepInOrder enters the cluster under each new lease, and then keeps etcd up to date with the node.
func (c *Cluster) keepInOrder(ctx context.Context) {
	for announced := (time.Time{}); ctx.Err() == nil; {
		s := &c.session
		s.mu.Lock()
		lease, agreed := s.lease, s.agreed
		s.mu.Unlock()
		var err error
		switch {
		case lease == 0 || c.down.Load():
		case lease != agreed:
			err = c.enter(ctx, lease)
			c.report(err)
		default:
			if err = c.settlePending(ctx, lease); err == nil && time.Since(announced) >= time.Second {
				err, announced = errors.Join(c.chooseJury(lease), c.announce(ctx, lease, true)), time.Now()
			}
			c.report(err)
		}
		if err != nil {
			sleep(ctx, 500*time.Millisecond)
		}
		select {
		case <-c.pending.wake:
		case <-time.After(time.Second):
		case <-ctx.Done():
		}
	}
}

// enter makes the node known, and before it serves anything finds out which of its sandboxes it still has.
func (c *Cluster) enter(ctx context.Context, lease int64) error {
	cluster, err := c.bind(ctx)
	if err == nil {
		err = c.announce(ctx, lease, false)
	}
	if errors.Is(err, errRemoved) {
		for _, s := range c.Sandboxes.ListWithLost(func(*sandbox.Sandbox) bool { return true }) {
			err = errors.Join(err, c.Sandboxes.Forget(ctx, s.ID, s.Epoch))
		}
	}
	if err == nil {
		err = c.Absorb(ctx)
	}
	if err == nil {
		err = c.settleAll(ctx, lease)
	}
	if err == nil {
		err = c.save(func(m *Membership) { m.Cluster, m.Session, m.Jury = cluster, lease, nil })
	}
	if err == nil {
		err = c.chooseJury(lease)
	}
	if err != nil {
		return err
	}
	s := &c.session
	s.mu.Lock()
	if s.agreed = lease; s.lease == lease {
		s.serveUntilLocked(s.renewedAt.Add(c.Lease / 2))
	}
	s.mu.Unlock()
	err = c.announce(ctx, lease, true)
	if c.Ready() != nil {
		close(s.entered)
	}
	slog.Info("entered the cluster", "node", c.Name, "node_id", c.id)
	go c.Entered(ctx)
	return err
}

// bind returns the cluster's ID, after founding one if etcd has none, and checking that the bucket is that cluster's.
func (c *Cluster) bind(ctx context.Context) (string, error) {
	if err := c.Sync(); err != nil {
		return "", err
	}
	c.mu.RLock()
	found, founded := c.state.format, c.revisions[formatKey] != 0
	c.mu.RUnlock()
	if founded {
		if err := durable.CheckVersion("the cluster", found.Version, formatVersion); err != nil {
			return "", err
		}
	}
	if ours := c.membership().Cluster; ours != "" && ours != found.ID {
		return "", fmt.Errorf("etcd does not have this node's cluster below %s; restore etcd from a snapshot", c.Prefix)
	} else if ours != "" {
		c.Archive.BindLater(ours) // a node must be able to come back while the bucket is down
		return ours, nil
	}
	return c.Archive.Bind(ctx, found.ID, func(id string) (string, error) {
		// What the node has uploaded on its own must be in the ledger before any node can sweep.
		entries, err := c.Archive.Entries()
		for snapshot, stored := range entries {
			if err == nil {
				_, err = c.write(nil, c.put(key(snapshotsTable, snapshot), stored.Entry), c.put(key(holdsTable, snapshot, c.id), true))
			}
		}
		if err != nil {
			return "", err
		}
		made, err := c.write([]etcd.Cmp{etcd.Compare(etcd.ModRevision(c.Prefix+formatKey), "=", 0)}, c.put(formatKey, format{formatVersion, id}))
		if err == nil && !made {
			err = errors.New("another node has just founded the cluster")
		}
		return id, err
	})
}

// announce writes the node's presence if that has changed enough to matter.
func (c *Cluster) announce(ctx context.Context, lease int64, ready bool) error {
	now := presence{Session: lease, Room: c.Sandboxes.Room()}
	if vmm, err := c.VMM(ctx); err != nil {
		now.Full = err.Error()
	} else if ready {
		now.VMM = vmm
	}
	return c.change(func() ([]etcd.Cmp, []etcd.Op, error) {
		self, keys := c.state.nodes[c.id], []string{key(membersTable, c.id), key(presenceTable, c.id)}
		var changes []etcd.Op
		switch old := self.presence; {
		case self.Removed:
			return nil, nil, errRemoved
		case old != nil && (old.Session != lease || self.Address != c.Address):
			return nil, nil, fmt.Errorf("etcd still has a lease of this data folder, from %s; if it stays, two hosts have copies of one folder", self.Address)
		case old == nil && ready:
			return nil, nil, outage("this node's lease has run out")
		case old == nil || old.VMM != now.VMM || old.Full != now.Full || old.Capacity != now.Capacity || abs(old.AvailableMiB-now.AvailableMiB) > now.TotalMiB/tiers:
			changes = append(changes, c.put(keys[1], now, etcd.WithLease(etcd.LeaseID(lease))))
		}
		if self.Name != c.Name || self.Address != c.Address || self.Lease != c.Lease {
			changes = append(changes, c.put(keys[0], member{Name: c.Name, Address: c.Address, Lease: c.Lease, Jury: slices.Clone(self.Jury)}))
		}
		return c.unchanged(keys...), changes, nil
	})
}

func abs(n int) int { return max(n, -n) }
