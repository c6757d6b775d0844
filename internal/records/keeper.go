package records

import "sync"

// Keeper stores values that others may be changing too. A host on its own keeps them in a table, and a cluster in etcd.
type Keeper[T any] interface {
	// Follow, which is called once and first, has apply told of each value and then of each change. Nil is a deletion.
	Follow(apply func(key string, value *T)) error
	// Change stores what edit returns, and returns once that has been applied. edit runs after all earlier
	// changes have been applied, and again if another comes between.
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
	if err == nil && value == nil {
		err = k.table.Delete(key)
	} else if err == nil {
		err = k.table.Put(key, *value)
	}
	if err == nil {
		k.apply(key, value)
	}
	return err
}

// Drain hands each value of a table to move, and deletes it once that has succeeded.
func Drain[T any](table Table[T], move func(key string, value T) error) error {
	all, err := table.All()
	for key, value := range all {
		if err == nil {
			err = move(key, value)
		}
		if err == nil {
			err = table.Delete(key)
		}
	}
	return err
}
