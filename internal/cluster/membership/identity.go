// Package membership makes a host a node of a cluster. It keeps the node's lease in etcd, and decides when the
// node must stop serving because others may take its sandboxes.
package membership

import (
	"errors"
	"sync"
	"sync/atomic"

	"agentenv/internal/cluster"
	"agentenv/internal/ids"
	"agentenv/internal/records"
)

// Record is what a node keeps on its own disk.
type Record struct {
	// Node is the ID of this data folder. A node's name, by contrast, can pass to another.
	Node string `json:"node"`
	// Cluster is set once all the node's sandboxes have been published. From then on, one that etcd lacks has been killed.
	Cluster string `json:"cluster,omitempty"`
	// Session is the lease under which the node last entered the cluster, and Witnesses are the nodes that can confirm it.
	Session   int64             `json:"session,omitempty"`
	Witnesses []cluster.Witness `json:"jury"`
}

const recordKey = "self"

// Table is where the Record is stored.
func Table(db *records.DB) records.Table[Record] { return records.NewTable[Record](db, "membership") }

// CheckStandalone refuses to run a node's data folder on its own, which would serve sandboxes that may have moved and sweep the cluster's bucket.
func CheckStandalone(db *records.DB) error {
	rows, err := Table(db).All()
	if rows[recordKey].Session != 0 || rows[recordKey].Cluster != "" {
		return errors.New("this data folder is a node of a cluster, so the settings need their [cluster] section back")
	}
	return err
}

// Identity has a node's Record.
type Identity struct {
	table  records.Table[Record]
	saving sync.Mutex
	saved  atomic.Pointer[Record]
}

// OpenIdentity loads the record, and gives the data folder an ID if it has none.
func OpenIdentity(db *records.DB) (*Identity, error) {
	i := &Identity{table: Table(db)}
	rows, err := i.table.All()
	if err != nil {
		return nil, err
	}
	i.saved.Store(new(rows[recordKey]))
	if i.Record().Node != "" {
		return i, nil
	}
	return i, i.save(func(r *Record) { r.Node = ids.New() })
}

// Record returns what is on disk.
func (i *Identity) Record() Record { return *i.saved.Load() }

func (i *Identity) save(edit func(*Record)) error {
	i.saving.Lock()
	defer i.saving.Unlock()
	record := i.Record()
	edit(&record)
	if err := i.table.Put(recordKey, record); err != nil {
		return err
	}
	i.saved.Store(&record)
	return nil
}
