// Package mirror keeps a copy in memory of every key below a prefix in etcd, and writes to etcd on the condition
// that the copy was current.
package mirror

import (
	"cmp"
	"context"
	"encoding/json"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	etcd "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/semaphore"

	"agentenv/internal/localrpc"
	"agentenv/internal/pace"
)

// CallLimit bounds a call to etcd, with the wait for its result to come back through the watch.
const CallLimit = 5 * time.Second

const loadPage = 2000

// clockKey is written with every change, so that one read tells how far the mirror has to follow.
const clockKey = "meta/clock"

// Outage makes the error for etcd being unusable.
func Outage(cause any) error { return localrpc.Outage("etcd cannot be used: %v", cause) }

var errDown = Outage("it does not answer")

// Key names a value of a table.
func Key(table string, names ...string) string { return table + "/" + strings.Join(names, "/") }

// Mirror follows etcd. Its lock also guards what its followers keep: they are called with it held, and must not call the Mirror.
type Mirror struct {
	sync.RWMutex
	Client *etcd.Client
	prefix string

	followers map[string]func(name string, value []byte) error
	revision  int64
	// keyRevisions has each key's last change, and tableRevisions each table's.
	keyRevisions, tableRevisions map[string]int64
	// advanced is closed and replaced whenever revision moves.
	advanced chan struct{}

	down atomic.Bool

	// syncing guards the outcome of the last Sync.
	syncing  *semaphore.Weighted
	syncedAt time.Time
	syncErr  error
}

// New makes no call to etcd, which may be down.
func New(client *etcd.Client, prefix string) *Mirror {
	return &Mirror{
		Client: client, prefix: strings.TrimSuffix(prefix, "/") + "/", advanced: make(chan struct{}), syncing: semaphore.NewWeighted(1),
		followers: map[string]func(string, []byte) error{}, keyRevisions: map[string]int64{}, tableRevisions: map[string]int64{},
	}
}

// Follow has apply told of each change to a table, where nil is a deletion. It must be called before Run.
func Follow[T any](m *Mirror, table string, apply func(name string, value *T)) {
	m.followers[table] = func(name string, data []byte) error {
		var value *T
		if data != nil {
			if err := json.Unmarshal(data, &value); err != nil {
				return err
			}
		}
		apply(name, value)
		return nil
	}
}

// Path returns the whole key that etcd has for one of the mirror's.
func (m *Mirror) Path(key string) string { return m.prefix + key }

// SetDown says whether etcd is known not to answer, so that callers need not each wait to find that out.
func (m *Mirror) SetDown(down bool) { m.down.Store(down) }

// CheckUp fails while etcd is known not to answer.
func (m *Mirror) CheckUp() error {
	if m.down.Load() {
		return errDown
	}
	return nil
}

// LoadedLocked reports whether etcd has been read since this process started.
func (m *Mirror) LoadedLocked() bool { return m.revision != 0 }

// RevisionLocked returns the revision of a key's last change, or 0 if it does not exist.
func (m *Mirror) RevisionLocked(key string) int64 { return m.keyRevisions[key] }

// AdvancedLocked is closed at the next change.
func (m *Mirror) AdvancedLocked() <-chan struct{} { return m.advanced }

func (m *Mirror) currentRevision() int64 {
	m.RLock()
	defer m.RUnlock()
	return m.revision
}

func (m *Mirror) applyLocked(key string, value []byte, revision int64) {
	table, name, _ := strings.Cut(key, "/")
	m.tableRevisions[table] = max(m.tableRevisions[table], revision)
	m.keyRevisions[key] = revision
	if value == nil {
		delete(m.keyRevisions, key)
	}
	if apply := m.followers[table]; apply != nil {
		if err := apply(name, value); err != nil {
			slog.Error("a value in etcd cannot be read", "key", key, "error", err)
		}
	}
}

func (m *Mirror) advanceLocked(revision int64) {
	m.revision = revision
	close(m.advanced)
	m.advanced = make(chan struct{})
}

// Run follows etcd until ctx ends.
func (m *Mirror) Run(ctx context.Context) {
	for ; ctx.Err() == nil; pace.Sleep(ctx, 200*time.Millisecond) {
		if revision := m.currentRevision(); revision == 0 || m.watch(ctx, revision) {
			_ = m.load(ctx) // an outage is logged where the node's lease is renewed
		}
	}
}

// watch reports whether it has ended because etcd no longer has the changes that it needs.
func (m *Mirror) watch(ctx context.Context, after int64) (compacted bool) {
	ctx, cancel := context.WithCancel(etcd.WithRequireLeader(ctx))
	defer cancel()
	for batch := range m.Client.Watch(ctx, m.prefix, etcd.WithPrefix(), etcd.WithRev(after+1)) {
		if batch.Err() != nil {
			return batch.CompactRevision != 0
		}
		m.Lock()
		for _, event := range batch.Events {
			after = event.Kv.ModRevision
			m.applyLocked(string(event.Kv.Key[len(m.prefix):]), event.Kv.Value, after)
		}
		m.advanceLocked(after)
		m.Unlock()
	}
	return false
}

// load reads all keys as of one revision, and applies the difference at once.
func (m *Mirror) load(ctx context.Context) error {
	found, revision := map[string]*mvccpb.KeyValue{}, int64(0)
	for from, more := m.prefix, true; more; {
		paging, cancel := context.WithTimeout(ctx, 4*CallLimit)
		page, err := m.Client.Get(paging, from, etcd.WithRange(etcd.GetPrefixRangeEnd(m.prefix)), etcd.WithLimit(loadPage), etcd.WithRev(revision))
		cancel()
		if err != nil {
			return err
		}
		more = page.More
		revision = cmp.Or(revision, page.Header.Revision)
		for _, kv := range page.Kvs {
			found[string(kv.Key[len(m.prefix):])] = kv
			from = string(kv.Key) + "\x00"
		}
	}
	m.Lock()
	defer m.Unlock()
	for key := range m.keyRevisions {
		if found[key] == nil {
			m.applyLocked(key, nil, revision)
		}
	}
	for key, kv := range found {
		if m.keyRevisions[key] != kv.ModRevision {
			m.applyLocked(key, kv.Value, kv.ModRevision)
		}
	}
	m.advanceLocked(revision)
	return nil
}

// Await returns once the mirror has reached a revision.
func (m *Mirror) Await(ctx context.Context, revision int64) error {
	for {
		m.RLock()
		reached, advanced := m.revision >= max(revision, 1), m.advanced
		m.RUnlock()
		if reached {
			return nil
		}
		select {
		case <-advanced:
		case <-ctx.Done():
			return Outage("its changes are slow to arrive")
		}
	}
}
