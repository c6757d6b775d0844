package cluster

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	etcd "go.etcd.io/etcd/client/v3"

	"agentenv/internal/bucket"
	"agentenv/internal/cluster/archive"
	"agentenv/internal/ids"
)

// Ledger returns the cluster's list of what the bucket has. named visits the snapshots of the templates.
func (c *Cluster) Ledger(named func(visit func(snapshot string))) archive.Ledger {
	return ledger{c, named}
}

// ledger keeps an entry while a node holds it, or a sandbox or a template names it. Only a holder can
// write such a name, and taking a hold rewrites the entry, so one that is unchanged since nothing needed it can go.
type ledger struct {
	*Cluster
	named func(func(string))
}

func (l ledger) Calm(ctx context.Context) (token int64, err error) {
	for err = l.Sync(); err == nil; err = context.Cause(ctx) {
		l.mu.RLock()
		token, sweeping, advanced := l.revisions[sweptKey], l.revisions[sweepingKey] != 0, l.advanced
		l.mu.RUnlock()
		if !sweeping {
			return token, nil
		} else if l.down.Load() {
			return 0, errDown
		}
		select {
		case <-advanced:
		case <-time.After(time.Second):
		case <-ctx.Done():
		}
	}
	return 0, err
}

func (l ledger) Add(_ context.Context, snapshot string, e archive.Entry, token int64) error {
	return l.change(func() ([]etcd.Cmp, []etcd.Op, error) {
		if l.revisions[sweptKey] != token || l.state.uploaded(snapshot) {
			return nil, nil, archive.ErrSwept
		}
		return l.unchanged(sweptKey, key(snapshotsTable, snapshot)), l.holding(snapshot, e), nil
	})
}

func (l ledger) Insist(ctx context.Context) (func(), error) {
	lease, err := l.grant(ctx)
	if err != nil {
		return nil, err
	}
	name := key(insistingTable, ids.New())
	renewing, stop := context.WithCancel(ctx)
	renewals, err := l.client.KeepAlive(renewing, lease)
	if err == nil {
		go func() {
			for range renewals { // they only have to be taken
			}
		}()
		_, err = l.write(nil, l.put(name, l.id, etcd.WithLease(lease)))
	}
	if err != nil {
		stop()
		return nil, err
	}
	return func() {
		stop()
		_, _ = l.write(nil, l.remove(name)) // or else the lease runs out
	}, nil
}

func (l ledger) grant(ctx context.Context) (etcd.LeaseID, error) {
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	lease, err := l.client.Grant(ctx, int64(archive.SweepTime.Seconds()))
	if err != nil {
		return 0, outage(err)
	}
	return lease.ID, nil
}

func (l ledger) holding(snapshot string, e archive.Entry) []etcd.Op {
	return []etcd.Op{l.put(key(snapshotsTable, snapshot), e), l.put(key(holdsTable, snapshot, l.id), true)}
}

func (l ledger) Hold(_ context.Context, snapshot string) (e archive.Entry, err error) {
	if err := l.Sync(); err != nil {
		return e, err
	}
	err = l.change(func() ([]etcd.Cmp, []etcd.Op, error) {
		if e = l.state.snapshots[snapshot]; !l.state.uploaded(snapshot) {
			return nil, nil, archive.NotUploaded(snapshot)
		}
		// Not by its revision, or a thousand nodes that want one template would all get in each other's way.
		value := string(l.holding(snapshot, e)[0].ValueBytes())
		return []etcd.Cmp{etcd.Compare(etcd.Value(l.Prefix+key(snapshotsTable, snapshot)), "=", value)}, l.holding(snapshot, e), nil
	})
	return e, err
}

func (l ledger) Release(_ context.Context, snapshot string) error {
	_, err := l.write(nil, l.remove(key(holdsTable, snapshot, l.id)))
	return err
}

func (l ledger) Has(snapshot string) bool {
	l.mu.RLock()
	defer l.mu.RUnlock()
	return l.state.uploaded(snapshot)
}

func (l ledger) Held() []string {
	l.mu.RLock()
	defer l.mu.RUnlock()
	return slices.Collect(maps.Keys(l.state.nodes[l.id].held))
}

func (l ledger) Leads() bool { return l.leads() }

func (l ledger) Documents(context.Context) (documents []bucket.File, err error) {
	if err := cmp.Or(l.Ready(), l.Sync()); err != nil {
		return nil, err
	}
	var drops []etcd.Op
	l.mu.RLock()
	for snapshot := range l.unneededLocked() {
		name := key(snapshotsTable, snapshot)
		drops = append(drops, etcd.OpTxn(l.unchanged(name), []etcd.Op{l.remove(name)}, nil))
	}
	l.mu.RUnlock()
	for some := range slices.Chunk(drops, maxOps) {
		if _, err := l.write(nil, some...); err != nil {
			return nil, err
		}
	}
	l.mu.RLock()
	defer l.mu.RUnlock()
	for _, e := range l.state.snapshots {
		documents = append(documents, e.Document)
	}
	return documents, nil
}

// maxOps is well below the 128 that etcd allows a transaction.
const maxOps = 32

func (l ledger) unneededLocked() map[string]archive.Entry {
	unneeded := maps.Clone(l.state.snapshots)
	l.named(func(snapshot string) { delete(unneeded, snapshot) })
	for _, n := range l.state.nodes {
		for snapshot := range n.held {
			if !n.Removed {
				delete(unneeded, snapshot)
			}
		}
	}
	for _, e := range l.state.sandboxes {
		delete(unneeded, e.Sandbox.Fallback.Snapshot)
		if delete(unneeded, e.Sandbox.Snapshot); e.Earlier != nil && !l.state.whole(&e.Sandbox) {
			delete(unneeded, e.Earlier.Snapshot)
		}
	}
	return unneeded
}

func (l ledger) Exclude(ctx context.Context) (began time.Time, end func(), err error) {
	for {
		if _, err := l.Calm(ctx); err != nil {
			return began, nil, err
		}
		l.mu.RLock()
		wanted := len(l.state.insisting) > 0
		l.mu.RUnlock()
		if wanted && sleep(ctx, 250*time.Millisecond) {
			continue
		}
		began = time.Now()
		lease, err := l.grant(ctx)
		if err != nil {
			return began, nil, err
		}
		made, err := l.write([]etcd.Cmp{etcd.Compare(etcd.ModRevision(l.Prefix+sweepingKey), "=", 0)},
			l.put(sweepingKey, l.id, etcd.WithLease(lease)), l.put(sweptKey, true))
		if made || err != nil {
			return began, func() { // if this fails, the lease runs out
				_, _ = l.write([]etcd.Cmp{etcd.Compare(etcd.LeaseValue(l.Prefix+sweepingKey), "=", lease)}, l.remove(sweepingKey))
			}, err
		}
	}
}
