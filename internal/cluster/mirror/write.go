package mirror

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	etcd "go.etcd.io/etcd/client/v3"
)

// maxOps is well below the 128 operations that etcd allows a transaction.
const maxOps = 32

var errContended = Outage("what was to be changed keeps changing")

// Txn is a write. Its changes are made only if all its conditions hold.
type Txn struct {
	If   []etcd.Cmp
	Then []etcd.Op
}

// Always is a Txn without conditions.
func Always(changes ...etcd.Op) Txn { return Txn{Then: changes} }

// When is a Txn with conditions.
func When(conditions []etcd.Cmp, changes ...etcd.Op) Txn { return Txn{conditions, changes} }

// Put is the change that stores a value as JSON.
func (m *Mirror) Put(key string, value any, options ...etcd.OpOption) etcd.Op {
	data, _ := json.Marshal(value) // all the tables' types have a JSON form
	return etcd.OpPut(m.Path(key), string(data), options...)
}

// Delete is the change that removes a key.
func (m *Mirror) Delete(key string) etcd.Op { return etcd.OpDelete(m.Path(key)) }

// UnchangedLocked is the condition that keys are still as the mirror has them.
func (m *Mirror) UnchangedLocked(keys ...string) (conditions []etcd.Cmp) {
	for _, key := range keys {
		conditions = append(conditions, etcd.Compare(etcd.ModRevision(m.Path(key)), "=", m.keyRevisions[key]))
	}
	return conditions
}

// Absent is the condition that a key does not exist.
func (m *Mirror) Absent(key string) []etcd.Cmp {
	return []etcd.Cmp{etcd.Compare(etcd.ModRevision(m.Path(key)), "=", 0)}
}

// OnLease is the condition that a key exists under a lease.
func (m *Mirror) OnLease(key string, lease int64) []etcd.Cmp {
	return []etcd.Cmp{etcd.Compare(etcd.LeaseValue(m.Path(key)), "=", lease)}
}

// Sync returns once the mirror has every change that was made before the call. Callers share a read.
func (m *Mirror) Sync() error {
	asked := time.Now()
	if err := m.CheckUp(); err != nil {
		return err
	}
	_ = m.syncing.Acquire(context.Background(), 1) // fails only when the context ends
	defer m.syncing.Release(1)
	if m.syncedAt.After(asked) {
		return m.syncErr
	}
	m.syncedAt = time.Now()
	_, m.syncErr = m.Write(Txn{})
	if m.syncErr != nil {
		m.syncedAt = time.Now() // those who have waited through this failure share it
	}
	return m.syncErr
}

// Write returns once the mirror has the outcome. After an error the changes may yet be made.
func (m *Mirror) Write(txn Txn) (made bool, err error) {
	if err := m.CheckUp(); err != nil {
		return false, err
	}
	ctx, cancel := context.WithTimeout(etcd.WithRequireLeader(context.Background()), CallLimit)
	defer cancel()
	readClock, changes := etcd.OpGet(m.Path(clockKey)), slices.Clone(txn.Then)
	if len(changes) > 0 {
		changes = append(changes, m.Put(clockKey, true))
	}
	result, err := m.Client.Txn(ctx).If(txn.If...).Then(append(changes, readClock)...).Else(readClock).Commit()
	if err != nil {
		return false, Outage(err)
	}
	var clock int64
	for _, kv := range result.Responses[len(result.Responses)-1].GetResponseRange().Kvs {
		clock = kv.ModRevision
	}
	return result.Succeeded, m.Await(ctx, clock)
}

// WriteEach makes those of many independent writes whose conditions hold.
func (m *Mirror) WriteEach(txns []Txn) error {
	for some := range slices.Chunk(txns, maxOps) {
		var nested []etcd.Op
		for _, txn := range some {
			nested = append(nested, etcd.OpTxn(txn.If, txn.Then, nil))
		}
		if _, err := m.Write(Always(nested...)); err != nil {
			return err
		}
	}
	return nil
}

// Update repeats plan and its write until the conditions hold. plan runs with the mirror locked for reading, and may return no changes.
func (m *Mirror) Update(plan func() (Txn, error)) error {
	for deadline := time.Now().Add(2 * CallLimit); time.Now().Before(deadline); {
		m.RLock()
		txn, err := plan()
		seen := m.revision
		m.RUnlock()
		if err != nil || len(txn.Then) == 0 {
			return err
		}
		if made, err := m.Write(txn); made || err != nil {
			return err
		}
		if m.currentRevision() == seen { // a lease has ended, which does not move the clock, so Write did not wait for that news
			time.Sleep(20 * time.Millisecond)
		}
	}
	return errContended
}
