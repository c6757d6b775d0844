package records

import "sync"

// Keeper stores values that others may be changing too. A host on its own keeps them in a table, and a cluster in etcd.
type Keeper[T any] interface {
	// Follow calls apply with each stored value, and later with each change, in which nil is a deletion. Call it once, before Change.
	Follow(apply func(key string, value *T)) error
	// Change stores what edit returns, and returns once apply has seen it. edit runs after apply has seen all
	// earlier changes, and runs again if another writer gets in first.
	Change(edit func() (key string, value *T, err error)) error
}

// Keep returns the Keeper of a table that nothing else writes to.
func Keep[T any](table Table[T]) Keeper[T] { return &tableKeeper[T]{table: table} }

type tableKeeper[T any] struct {
	table   Table[T]
	apply   func(string, *T)
	writing sync.Mutex
}

func (k *tableKeeper[T]) Follow(apply func(string, *T)) error {
	k.apply = apply
	all, err := k.table.All()
	for key, value := range all {
		apply(key, &value)
	}
	return err
}

func (k *tableKeeper[T]) Change(edit func() (string, *T, error)) error {
	k.writing.Lock()
	defer k.writing.Unlock()
	key, value, err := edit()
	if err != nil {
		return err
	}
	if value == nil {
		err = k.table.Delete(key)
	} else {
		err = k.table.Put(key, *value)
	}
	if err != nil {
		return err
	}
	k.apply(key, value)
	return nil
}

// Drain hands each value of a table to move, and deletes it once that has succeeded.
func Drain[T any](table Table[T], move func(key string, value T) error) error {
	all, err := table.All()
	if err != nil {
		return err
	}
	for key, value := range all {
		if err := move(key, value); err != nil {
			return err
		}
		if err := table.Delete(key); err != nil {
			return err
		}
	}
	return nil
}
