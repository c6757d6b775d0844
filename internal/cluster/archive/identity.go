package archive

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"sync/atomic"

	"agentenv/internal/durable"
	"agentenv/internal/ids"
	"agentenv/internal/localrpc"
	"agentenv/internal/records"
)

const (
	// formatVersion covers the bucket's layout and its documents.
	formatVersion = 1
	ownerKey      = "agentenv.json"
)

// ownerFile says whose a bucket is. Two owners would each sweep away the other's data.
type ownerFile struct {
	Version int    `json:"version"`
	Owner   string `json:"owner"`
}

// bound says whether the bucket is known to be ours.
type bound struct {
	alone bool
	done  atomic.Bool
	// cluster is the owner, once a node knows that.
	cluster atomic.Pointer[string]
}

// IdentityTable has the owner under whose name the host uses its bucket.
func IdentityTable(db *records.DB) records.Table[string] {
	return records.NewTable[string](db, "bucket")
}

// BindLater names the cluster whose bucket it must be, which is checked at the first use.
func (a *Archive) BindLater(cluster string) { a.bound.cluster.Store(&cluster) }

func (a *Archive) ensureBound(ctx context.Context) error {
	cluster := a.bound.cluster.Load()
	if a.bound.done.Load() {
		return nil
	} else if !a.bound.alone && cluster == nil {
		return localrpc.Outage("this node has not entered its cluster yet")
	}
	_, err := a.Bind(ctx, *cmp.Or(cluster, new(string)), func(proposed string) (string, error) { return proposed, nil })
	return err
}

// Bind checks that the bucket belongs to an owner, or to none and then marks it. Without an owner it
// calls found, with the one that the host has or a new one, and goes by the result.
func (a *Archive) Bind(ctx context.Context, owner string, found func(proposed string) (string, error)) (string, error) {
	unlock, err := a.locks.Lock(ctx, ownerKey)
	if err != nil {
		return "", err
	}
	defer unlock()
	rows, err := a.identity.All()
	if err != nil || a.bound.done.Load() && cmp.Or(owner, rows[ownerKey]) == rows[ownerKey] {
		return rows[ownerKey], err
	}
	ours, its := rows[ownerKey], ownerFile{Version: formatVersion}
	content, err := a.Bucket.Get(ctx, ownerKey)
	if err == nil {
		err = errors.Join(json.Unmarshal(content, &its), durable.CheckVersion("the bucket", its.Version, formatVersion))
	}
	a.mu.Lock()
	depends := len(a.held) > 0
	a.mu.Unlock()
	switch {
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return "", err
	case depends && (its.Owner != ours || cmp.Or(owner, ours) != ours):
		return "", localrpc.Outage("this host's snapshots are in another bucket, or under another prefix, than the one that it is to use")
	case its.Owner != "" && its.Owner != cmp.Or(owner, ours):
		return "", localrpc.Outage("the bucket is in use by another server or cluster; give each its own s3.prefix")
	}
	if owner == "" {
		if owner, err = found(cmp.Or(its.Owner, ids.New())); err != nil {
			return "", err
		}
	}
	if err = a.identity.Put(ownerKey, owner); err == nil && its.Owner == "" {
		err = a.Bucket.Put(ctx, ownerKey, fmt.Appendf(nil, `{"version":%d,"owner":%q}`, formatVersion, owner))
	}
	a.bound.done.Store(err == nil)
	return owner, err
}

// Entries returns what the host has uploaded, for the ledger of a cluster that it founds.
func (a *Archive) Entries() (map[string]Stored, error) { return a.table.All() }
