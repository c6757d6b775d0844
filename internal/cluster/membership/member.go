package membership

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	etcd "go.etcd.io/etcd/client/v3"

	"agentenv/internal/admission"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/archive"
	"agentenv/internal/cluster/mirror"
	"agentenv/internal/durable"
	"agentenv/internal/pace"
)

// memorySteps is how finely a node's available memory is announced, in parts of its whole memory.
const memorySteps = 32

var errRemoved = errors.New("this node has been removed from the cluster; it can join again with an empty data folder")

// Owner makes the cluster's entries agree with the node's sandboxes.
type Owner interface {
	// ReconcileAll goes over all that the node has, and all that the cluster takes it to have.
	ReconcileAll(ctx context.Context, lease int64) error
	// ReconcileDirty goes over those that may have changed since.
	ReconcileDirty(ctx context.Context, lease int64) error
	// DropAll forgets every sandbox.
	DropAll(ctx context.Context) error
}

// Member enters the cluster under each new lease, and then keeps etcd up to date with the node.
type Member struct {
	Name string
	// Address is where the other nodes reach this one.
	Address string
	Session *Session
	Fencing *Fencing
	Owner   Owner
	Archive *archive.Archive
	Room    func() admission.Room
	// VMM returns what the node runs, or why it can start nothing.
	VMM func(context.Context) (string, error)
	// MergeOwn moves to the cluster what the host had on its own, besides its sandboxes.
	MergeOwn func(context.Context) error
	// Entered is called each time that the node has entered the cluster.
	Entered func(context.Context)
}

// Run takes part in the cluster until ctx ends. It leaves its lease to run out, so that a restart is no loss.
func (m *Member) Run(ctx context.Context) {
	var wg sync.WaitGroup
	defer wg.Wait()
	s := m.Session
	wg.Go(func() { s.view.Run(ctx) })
	wg.Go(func() { s.keepLease(ctx) })
	wg.Go(func() { m.Fencing.keepConfirmed(ctx) })
	wg.Go(func() { NewNodes(s.view).keepTidy(ctx, s) })
	for announcedAt := (time.Time{}); ctx.Err() == nil; {
		var err error
		switch lease, entered := s.leases(); {
		case lease == 0 || s.view.CheckUp() != nil:
		case lease != entered:
			err = m.enter(ctx, lease)
			s.setTrouble(err)
		default:
			err = m.Owner.ReconcileDirty(ctx, lease)
			if err == nil && time.Since(announcedAt) >= time.Second {
				err = errors.Join(m.Fencing.chooseWitnesses(lease), m.announce(ctx, lease, true))
				announcedAt = time.Now()
			}
			s.setTrouble(err)
		}
		if err != nil {
			pace.Sleep(ctx, 500*time.Millisecond)
		}
		select {
		case <-s.view.Dirty.Added():
		case <-s.leaseChanged:
		case <-time.After(time.Second):
		case <-ctx.Done():
		}
	}
}

// enter makes the node known, and before it serves anything finds out which of its sandboxes it still has.
func (m *Member) enter(ctx context.Context, lease int64) error {
	clusterID, err := m.findOrFound(ctx)
	if err != nil {
		return err
	}
	if err := m.announce(ctx, lease, false); errors.Is(err, errRemoved) {
		return errors.Join(err, m.Owner.DropAll(ctx))
	} else if err != nil {
		return err
	}
	if err := m.MergeOwn(ctx); err != nil {
		return err
	}
	if err := m.Owner.ReconcileAll(ctx, lease); err != nil {
		return err
	}
	s := m.Session
	if err := s.Identity.save(func(r *Record) { r.Cluster, r.Session, r.Witnesses = clusterID, lease, nil }); err != nil {
		return err
	}
	if err := m.Fencing.chooseWitnesses(lease); err != nil {
		return err
	}
	s.startServing(lease)
	err = m.announce(ctx, lease, true)
	if s.Ready() != nil {
		close(s.entered)
	}
	slog.Info("entered the cluster", "node", m.Name, "node_id", s.view.State.Self)
	go m.Entered(ctx)
	return err
}

// findOrFound returns the cluster's ID, after founding a cluster if etcd has none, and checking that the bucket is that cluster's.
func (m *Member) findOrFound(ctx context.Context) (string, error) {
	view := m.Session.view
	if err := view.Sync(); err != nil {
		return "", err
	}
	view.RLock()
	format, founded := view.State.Format, view.RevisionLocked(cluster.FormatKey) != 0
	view.RUnlock()
	if founded {
		if err := durable.CheckVersion("the cluster", format.Version, cluster.FormatVersion); err != nil {
			return "", err
		}
	}
	switch ours := m.Session.Identity.Record().Cluster; ours {
	case "":
		return m.Archive.Bind(ctx, format.ID, m.found)
	case format.ID:
		m.Archive.BindLater(ours) // a node must be able to come back while the bucket is down
		return ours, nil
	}
	return "", fmt.Errorf("etcd does not have this node's cluster below %s; restore etcd from a snapshot", view.Path(""))
}

// found makes a new cluster with an ID.
func (m *Member) found(id string) (string, error) {
	view := m.Session.view
	// What the host has uploaded on its own must be in the ledger before any node can sweep the bucket.
	stored, err := m.Archive.Entries()
	if err != nil {
		return "", err
	}
	for snapshot, s := range stored {
		if _, err := view.Write(mirror.Always(archive.HoldChanges(view, snapshot, s.Upload)...)); err != nil {
			return "", err
		}
	}
	made, err := view.Write(mirror.When(view.Absent(cluster.FormatKey), view.Put(cluster.FormatKey, cluster.Format{Version: cluster.FormatVersion, ID: id})))
	if err == nil && !made {
		return "", errors.New("another node has just founded the cluster")
	}
	return id, err
}

// announce writes the node's presence if that has changed enough to matter. Until it is ready, others place nothing on it.
func (m *Member) announce(ctx context.Context, lease int64, ready bool) error {
	view, ttl := m.Session.view, m.Session.ttl
	now := cluster.Presence{Session: lease, Room: m.Room()}
	if vmm, err := m.VMM(ctx); err != nil {
		now.Full = err.Error()
	} else if ready {
		now.VMM = vmm
	}
	return view.Update(func() (mirror.Txn, error) {
		self := view.State.Nodes[view.State.Self]
		memberKey, presenceKey := mirror.Key(cluster.MembersTable, self.ID), mirror.Key(cluster.PresenceTable, self.ID)
		txn := mirror.Txn{If: view.UnchangedLocked(memberKey, presenceKey)}
		switch old := self.Presence; {
		case self.Removed:
			return txn, errRemoved
		case old != nil && (old.Session != lease || self.Address != m.Address):
			return txn, fmt.Errorf("etcd still has a lease of this data folder, from %s; if it stays, two hosts have copies of one folder", self.Address)
		case old == nil && ready:
			return txn, ErrLeaseLost
		case old == nil || worthAnnouncing(*old, now):
			txn.Then = append(txn.Then, view.Put(presenceKey, now, etcd.WithLease(etcd.LeaseID(lease))))
		}
		if self.Name != m.Name || self.Address != m.Address || self.Lease != ttl {
			txn.Then = append(txn.Then, view.Put(memberKey, cluster.Member{Name: m.Name, Address: m.Address, Lease: ttl, Witnesses: self.Witnesses}))
		}
		return txn, nil
	})
}

func worthAnnouncing(old, now cluster.Presence) bool {
	moved := old.AvailableMiB - now.AvailableMiB
	return old.VMM != now.VMM || old.Full != now.Full || old.Capacity != now.Capacity || max(moved, -moved) > now.TotalMiB/memorySteps
}
