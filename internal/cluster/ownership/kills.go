package ownership

import (
	"log/slog"
	"sync"

	"agentenv/internal/records"
)

// kills has the sandboxes whose kill etcd has not heard of. They are on disk, since an entry without
// a record would otherwise look, after a restart, like a sandbox that the node has mislaid, and be given to another node.
type kills struct {
	table records.Table[bool]
	mu    sync.Mutex
	ids   map[string]bool
}

// KillTable is where those are recorded.
func KillTable(db *records.DB) records.Table[bool] { return records.NewTable[bool](db, "kills") }

func (k *kills) has(id string) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.ids[id]
}

func (k *kills) add(id string) error {
	if err := k.table.Put(id, true); err != nil {
		return err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.ids[id] = true
	return nil
}

func (k *kills) forget(id string) {
	if !k.has(id) {
		return
	}
	if err := k.table.Delete(id); err != nil {
		slog.Warn("the note of a kill stays until the next start", "sandbox_id", id, "error", err)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.ids, id)
}
