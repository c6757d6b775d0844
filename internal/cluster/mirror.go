package cluster

import (
	"context"
	"encoding/json"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	etcd "go.etcd.io/etcd/client/v3"

	"agentenv/internal/localrpc"
)

const (
	// callLimit bounds a call to etcd, with the wait for its result to come back through the watch.
	callLimit = 5 * time.Second
	loadPage  = 2000
)

// mirror follows every key below the prefix.
type mirror struct {
	// mu guards the state too. Followers run with it held, and must not call the Cluster.
	mu        sync.RWMutex
	followers map[string]func(name string, value []byte) error
	revision  int64
	// revisions has each key's last change, and changes each table's.
	revisions, changes map[string]int64
	advanced           chan struct{}

	// down is set while the lease cannot be renewed, so that callers need not each wait to find that out.
	down atomic.Bool

	syncing  sync.Mutex
	syncedAt time.Time
	syncErr  error
}

// follow has apply told of each change to a table. Nil is a deletion.
func follow[T any](m *mirror, table string, apply func(name string, value *T)) {
	if m.followers == nil {
		m.followers, m.revisions, m.changes = map[string]func(string, []byte) error{}, map[string]int64{}, map[string]int64{}
		m.advanced = make(chan struct{})
	}
	m.followers[table] = func(name string, data []byte) (err error) {
		var value *T
		if data != nil {
			err = json.Unmarshal(data, &value)
		}
		if err == nil {
			apply(name, value)
		}
		return err
	}
}

func (m *mirror) applyLocked(key string, value []byte, revision int64) {
	table, name, _ := strings.Cut(key, "/")
	if m.changes[table], m.revisions[key] = max(m.changes[table], revision), revision; value == nil {
		delete(m.revisions, key)
	}
	if apply := m.followers[table]; apply != nil {
		if err := apply(name, value); err != nil {
			slog.Error("a value in etcd cannot be read", "key", key, "error", err)
		}
	}
}

func (m *mirror) advanceLocked(revision int64) {
	m.revision = revision
	close(m.advanced)
	m.advanced = make(chan struct{})
}

func (c *Cluster) follow(ctx context.Context) {
	for ; ctx.Err() == nil; sleep(ctx, 200*time.Millisecond) {
		c.mu.RLock()
		revision := c.revision
		c.mu.RUnlock()
		if revision == 0 || c.watch(ctx, revision) {
			_ = c.load(ctx) // the lease's failure is what gets logged
		}
	}
}

// watch reports whether it has ended because etcd no longer has the changes that it needs.
func (c *Cluster) watch(ctx context.Context, after int64) (compacted bool) {
	ctx, cancel := context.WithCancel(etcd.WithRequireLeader(ctx))
	defer cancel()
	for batch := range c.client.Watch(ctx, c.Prefix, etcd.WithPrefix(), etcd.WithRev(after+1)) {
		if batch.Err() != nil {
			return batch.CompactRevision != 0
		}
		c.mu.Lock()
		for _, event := range batch.Events {
			after = event.Kv.ModRevision
			c.applyLocked(string(event.Kv.Key[len(c.Prefix):]), event.Kv.Value, after)
		}
		c.advanceLocked(after)
		c.mu.Unlock()
	}
	return false
}

// load reads all keys as of one revision, and applies the difference at once.
func (c *Cluster) load(ctx context.Context) error {
	found, revision := map[string]*mvccpb.KeyValue{}, int64(0)
	for from, more := c.Prefix, true; more; {
		paging, cancel := context.WithTimeout(ctx, 4*callLimit)
		page, err := c.client.Get(paging, from, etcd.WithRange(etcd.GetPrefixRangeEnd(c.Prefix)), etcd.WithLimit(loadPage), etcd.WithRev(revision))
		if cancel(); err != nil {
			return err
		}
		if more = page.More; revision == 0 {
			revision = page.Header.Revision
		}
		for _, kv := range page.Kvs {
			found[string(kv.Key[len(c.Prefix):])], from = kv, string(kv.Key)+"\x00"
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for key := range c.revisions {
		if found[key] == nil {
			c.applyLocked(key, nil, revision)
		}
	}
	for key, kv := range found {
		if c.revisions[key] != kv.ModRevision {
			c.applyLocked(key, kv.Value, kv.ModRevision)
		}
	}
	c.advanceLocked(revision)
	return nil
}

func outage(cause any) error { return localrpc.Outage("etcd cannot be used: %v", cause) }

var errDown = outage("it does not answer")

func (c *Cluster) await(ctx context.Context, revision int64) error {
	for {
		c.mu.RLock()
		reached, advanced := c.revision >= max(revision, 1), c.advanced
		c.mu.RUnlock()
		if reached {
			return nil
		}
		select {
		case <-advanced:
		case <-ctx.Done():
			return outage("its changes are slow to arrive")
		}
	}
}

// Sync returns once the node knows of every change that was made before the call. Callers share a read.
func (c *Cluster) Sync() error {
	asked := time.Now()
	if c.down.Load() {
		return errDown
	}
	c.syncing.Lock()
	defer c.syncing.Unlock()
	if c.syncedAt.After(asked) {
		return c.syncErr
	}
	c.syncedAt = time.Now()
	_, c.syncErr = c.write(nil)
	if c.syncErr != nil {
		c.syncedAt = time.Now() // those who have waited through this need not wait again
	}
	return c.syncErr
}

// write makes changes if all conditions hold, and returns once the mirror has them. After an outage they may yet be made.
func (c *Cluster) write(conditions []etcd.Cmp, changes ...etcd.Op) (made bool, err error) {
	if c.down.Load() {
		return false, errDown
	}
	ctx, cancel := context.WithTimeout(etcd.WithRequireLeader(context.Background()), callLimit)
	defer cancel()
	readClock := etcd.OpGet(c.Prefix + clockKey)
	if changes != nil {
		changes = append(changes, c.put(clockKey, true))
	}
	result, err := c.client.Txn(ctx).If(conditions...).Then(append(changes, readClock)...).Else(readClock).Commit()
	if err != nil {
		return false, outage(err)
	}
	var clock int64
	for _, kv := range result.Responses[len(result.Responses)-1].GetResponseRange().Kvs {
		clock = kv.ModRevision
	}
	return result.Succeeded, c.await(ctx, clock)
}

// change repeats plan and its write until nothing has come between. plan runs with the mirror locked for reading, and may return no changes.
func (c *Cluster) change(plan func() (conditions []etcd.Cmp, changes []etcd.Op, err error)) error {
	for deadline := time.Now().Add(2 * callLimit); time.Now().Before(deadline); {
		c.mu.RLock()
		conditions, changes, err := plan()
		seen := c.revision
		c.mu.RUnlock()
		if err != nil || changes == nil {
			return err
		}
		if made, err := c.write(conditions, changes...); made || err != nil {
			return err
		}
		c.mu.RLock()
		unchanged := c.revision == seen
		c.mu.RUnlock()
		if unchanged { // the end of a lease does not move the clock
			time.Sleep(20 * time.Millisecond)
		}
	}
	return outage("what was to be changed keeps changing")
}

// put takes a value that has a JSON form.
func (c *Cluster) put(key string, value any, options ...etcd.OpOption) etcd.Op {
	data, _ := json.Marshal(value)
	return etcd.OpPut(c.Prefix+key, string(data), options...)
}

func (c *Cluster) remove(key string) etcd.Op { return etcd.OpDelete(c.Prefix + key) }

// unchanged is the condition that keys are as the mirror, which the caller has locked, has them.
func (c *Cluster) unchanged(keys ...string) (conditions []etcd.Cmp) {
	for _, key := range keys {
		conditions = append(conditions, etcd.Compare(etcd.ModRevision(c.Prefix+key), "=", c.revisions[key]))
	}
	return conditions
}

func key(table string, names ...string) string { return table + "/" + strings.Join(names, "/") }
