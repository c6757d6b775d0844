package archive

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	etcd "go.etcd.io/etcd/client/v3"

	"agentenv/internal/bucket"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/mirror"
	"agentenv/internal/ids"
	"agentenv/internal/pace"
)

// ClusterLedger returns the Ledger that the nodes of a cluster share in etcd. ready fails until the view
// can be trusted, and templates visits the snapshots of the cluster's templates.
func ClusterLedger(view *cluster.View, ready func() error, templates func(visit func(snapshot string))) Ledger {
	return clusterLedger{view, ready, templates}
}

// clusterLedger keeps an entry while a node holds it, or a sandbox or a template names it. Only a node that holds a snapshot
// can write such a name, and taking a hold rewrites the entry. So an entry that is unchanged since it was seen unneeded can go.
type clusterLedger struct {
	view      *cluster.View
	ready     func() error
	templates func(visit func(string))
}

func uploadKey(snapshot string) string { return mirror.Key(cluster.SnapshotsTable, snapshot) }

// HoldChanges are the changes that list a snapshot as uploaded, and as held by this node.
func HoldChanges(view *cluster.View, snapshot string, u cluster.Upload) []etcd.Op {
	return []etcd.Op{view.Put(uploadKey(snapshot), u), view.Put(mirror.Key(cluster.HoldsTable, snapshot, view.State.Self), true)}
}

func (l clusterLedger) WaitForSweep(ctx context.Context) (token int64, err error) {
	view := l.view
	for err = view.Sync(); err == nil; err = context.Cause(ctx) {
		view.RLock()
		token, sweeping, advanced := view.RevisionLocked(cluster.SweptKey), view.RevisionLocked(cluster.SweepingKey) != 0, view.AdvancedLocked()
		view.RUnlock()
		if !sweeping {
			return token, nil
		}
		if err := view.CheckUp(); err != nil {
			return 0, err
		}
		select {
		case <-advanced:
		case <-time.After(time.Second):
		case <-ctx.Done():
		}
	}
	return 0, err
}

func (l clusterLedger) Add(_ context.Context, snapshot string, u cluster.Upload, token int64) error {
	view := l.view
	return view.Update(func() (mirror.Txn, error) {
		if view.RevisionLocked(cluster.SweptKey) != token || view.State.Uploaded(snapshot) {
			return mirror.Txn{}, ErrSwept
		}
		return mirror.When(view.UnchangedLocked(cluster.SweptKey, uploadKey(snapshot)), HoldChanges(view, snapshot, u)...), nil
	})
}

func (l clusterLedger) BlockSweeps(ctx context.Context) (end func(), err error) {
	view := l.view
	lease, err := l.grant(ctx)
	if err != nil {
		return nil, err
	}
	renewing, stop := context.WithCancel(ctx)
	renewals, err := view.Client.KeepAlive(renewing, lease)
	if err != nil {
		stop()
		return nil, err
	}
	go func() {
		for range renewals { // the client needs them to be read
		}
	}()
	key := mirror.Key(cluster.SweepBlocksTable, ids.New())
	if _, err := view.Write(mirror.Always(view.Put(key, view.State.Self, etcd.WithLease(lease)))); err != nil {
		stop()
		return nil, err
	}
	return func() {
		stop()
		_, _ = view.Write(mirror.Always(view.Delete(key))) // if this fails, the lease runs out
	}, nil
}

func (l clusterLedger) grant(ctx context.Context) (etcd.LeaseID, error) {
	ctx, cancel := context.WithTimeout(ctx, mirror.CallLimit)
	defer cancel()
	lease, err := l.view.Client.Grant(ctx, int64(SweepTime.Seconds()))
	if err != nil {
		return 0, mirror.Outage(err)
	}
	return lease.ID, nil
}

func (l clusterLedger) Hold(_ context.Context, snapshot string) (u cluster.Upload, err error) {
	view := l.view
	if err := view.Sync(); err != nil {
		return u, err
	}
	err = view.Update(func() (mirror.Txn, error) {
		if !view.State.Uploaded(snapshot) {
			return mirror.Txn{}, notUploaded(snapshot)
		}
		u = view.State.Uploads[snapshot]
		changes := HoldChanges(view, snapshot, u)
		// The condition is on the value. On the revision, a thousand nodes that want one template would make each other retry.
		same := etcd.Compare(etcd.Value(view.Path(uploadKey(snapshot))), "=", string(changes[0].ValueBytes()))
		return mirror.When([]etcd.Cmp{same}, changes...), nil
	})
	return u, err
}

func (l clusterLedger) Release(_ context.Context, snapshot string) error {
	_, err := l.view.Write(mirror.Always(l.view.Delete(mirror.Key(cluster.HoldsTable, snapshot, l.view.State.Self))))
	return err
}

func (l clusterLedger) Has(snapshot string) bool {
	l.view.RLock()
	defer l.view.RUnlock()
	return l.view.State.Uploaded(snapshot)
}

func (l clusterLedger) Held() []string {
	l.view.RLock()
	defer l.view.RUnlock()
	return slices.Collect(maps.Keys(l.view.State.Nodes[l.view.State.Self].Held))
}

func (l clusterLedger) Leads() bool { return l.view.Leads() }

func (l clusterLedger) Documents(context.Context) (documents []bucket.File, err error) {
	view := l.view
	if err := cmp.Or(l.ready(), view.Sync()); err != nil {
		return nil, err
	}
	var drops []mirror.Txn
	view.RLock()
	for snapshot := range l.unneededLocked() {
		drops = append(drops, mirror.When(view.UnchangedLocked(uploadKey(snapshot)), view.Delete(uploadKey(snapshot))))
	}
	view.RUnlock()
	if err := view.WriteEach(drops); err != nil {
		return nil, err
	}
	view.RLock()
	defer view.RUnlock()
	for _, u := range view.State.Uploads {
		documents = append(documents, u.Document)
	}
	return documents, nil
}

func (l clusterLedger) unneededLocked() map[string]cluster.Upload {
	state := l.view.State
	unneeded := maps.Clone(state.Uploads)
	l.templates(func(snapshot string) { delete(unneeded, snapshot) })
	for _, n := range state.Nodes {
		for snapshot := range n.Held {
			if !n.Removed {
				delete(unneeded, snapshot)
			}
		}
	}
	for _, e := range state.Sandboxes {
		delete(unneeded, e.Sandbox.Snapshot)
		delete(unneeded, e.Sandbox.Fallback.Snapshot)
		delete(unneeded, e.Sandbox.Start)
		if e.Earlier != nil && !state.FullyUploaded(&e.Sandbox) {
			delete(unneeded, e.Earlier.Snapshot)
		}
	}
	return unneeded
}

func (l clusterLedger) BlockUploads(ctx context.Context) (began time.Time, end func(), err error) {
	view := l.view
	for {
		if _, err := l.WaitForSweep(ctx); err != nil {
			return began, nil, err
		}
		view.RLock()
		blocked := len(view.State.SweepBlocks) > 0
		view.RUnlock()
		if blocked && pace.Sleep(ctx, 250*time.Millisecond) {
			continue
		}
		began = time.Now()
		lease, err := l.grant(ctx)
		if err != nil {
			return began, nil, err
		}
		made, err := view.Write(mirror.When(view.Absent(cluster.SweepingKey),
			view.Put(cluster.SweepingKey, view.State.Self, etcd.WithLease(lease)), view.Put(cluster.SweptKey, true)))
		if made || err != nil {
			return began, func() { // if this fails, the lease runs out
				_, _ = view.Write(mirror.When(view.OnLease(cluster.SweepingKey, int64(lease)), view.Delete(cluster.SweepingKey)))
			}, err
		}
	}
}
