package mirror

import (
	"context"

	"golang.org/x/sync/semaphore"

	"agentenv/internal/records"
)

// Table returns the Keeper of a table that all nodes share. Its Follow must be called before the mirror runs.
func Table[T any](m *Mirror, name string) records.Keeper[T] {
	return &table[T]{mirror: m, name: name, writing: semaphore.NewWeighted(1)}
}

type table[T any] struct {
	mirror *Mirror
	name   string
	// writing keeps this node's own changes from making each other retry.
	writing *semaphore.Weighted
}

func (t *table[T]) Follow(apply func(string, *T)) error {
	Follow(t.mirror, t.name, apply)
	return nil
}

// Change cannot use Update, because edit takes locks that followers take too.
func (t *table[T]) Change(edit func() (string, *T, error)) error {
	_ = t.writing.Acquire(context.Background(), 1) // fails only when the context ends
	defer t.writing.Release(1)
	m := t.mirror
	if err := m.Sync(); err != nil {
		return err
	}
	for range 1000 {
		m.RLock()
		before := m.tableRevisions[t.name]
		m.RUnlock()
		name, value, err := edit()
		if err != nil {
			return err
		}
		key := Key(t.name, name)
		m.RLock()
		unchanged, disturbed := m.UnchangedLocked(key), m.tableRevisions[t.name] != before
		m.RUnlock()
		if disturbed {
			continue
		}
		change := m.Delete(key)
		if value != nil {
			change = m.Put(key, value)
		}
		if made, err := m.Write(When(unchanged, change)); made || err != nil {
			return err
		}
	}
	return errContended
}
