package cluster

import (
	"sync"

	"agentenv/internal/records"
)

// Table returns the Keeper of a table that all nodes share. Its Follow must be called before Run.
func Table[T any](c *Cluster, name string) records.Keeper[T] { return &table[T]{c: c, name: name} }

type table[T any] struct {
	c    *Cluster
	name string
	// writing saves this node's own changes from getting in each other's way.
	writing sync.Mutex
}

func (t *table[T]) Follow(apply func(string, *T)) error {
	follow(&t.c.mirror, t.name, apply)
	return nil
}

func (t *table[T]) Change(edit func() (string, *T, error)) error {
	t.writing.Lock()
	defer t.writing.Unlock()
	c := t.c
	if err := c.Sync(); err != nil {
		return err
	}
	for range 1000 {
		c.mu.RLock()
		before := c.changes[t.name]
		c.mu.RUnlock()
		name, value, err := edit()
		if err != nil {
			return err
		}
		c.mu.RLock()
		conditions, undisturbed := c.unchanged(key(t.name, name)), c.changes[t.name] == before
		c.mu.RUnlock()
		if !undisturbed {
			continue
		}
		op := c.remove(key(t.name, name))
		if value != nil {
			op = c.put(key(t.name, name), value)
		}
		if made, err := c.write(conditions, op); made || err != nil {
			return err
		}
	}
	return outage("what was to be changed keeps changing")
}
