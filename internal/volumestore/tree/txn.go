package tree

import (
	"bytes"
	"errors"
	"syscall"
	"time"

	"go.etcd.io/bbolt"

	"agentenv/internal/durable"
	"agentenv/internal/fault"
)

var atCommit = fault.New("volume.commit")

// Change is an inode before and after a call. A client that had the first in its cache knows that nobody else came between.
type Change struct{ Before, After Inode }

// Result is the outcome of a change.
type Result struct {
	// Inode is what was made or changed. It is zero if a repeated request finds that gone.
	Inode Inode
	// Changes has the inodes that were touched, by number.
	Changes map[uint64]Change
}

// txn is one transaction of the database. It shows files with their unsynced writes.
type txn struct {
	*bbolt.Tx
	v *Volume
	// The rest is only for a change.
	header  header
	changes map[uint64]Change
	// growth is how much more of the limit the change takes.
	growth int64
	// afterwards has what may be done to the host's files only once the change is durable.
	afterwards []func()
}

func view[T any](v *Volume, read func(*txn) (T, error)) (out T, err error) {
	v.mu.RLock()
	defer v.mu.RUnlock()
	defer recoverDamage(&err)()
	err = v.db.View(func(tx *bbolt.Tx) (err error) {
		out, err = read(&txn{Tx: tx, v: v})
		return err
	})
	return out, err
}

// update makes one durable change, unless the caller's request has made it already.
func (v *Volume) update(who Caller, change func(*txn) (Inode, error)) (Result, error) {
	v.changing.Lock()
	defer v.changing.Unlock()
	return v.updateLocked(who, change)
}

func (v *Volume) updateLocked(who Caller, change func(*txn) (Inode, error)) (r Result, err error) {
	defer recoverDamage(&err)()
	tx, err := v.db.Begin(true)
	if err != nil {
		return r, err
	}
	defer func() { _ = tx.Rollback() }() // fails after a commit
	t := &txn{Tx: tx, v: v, changes: map[uint64]Change{}}
	// A commit that has reported a failure may stand all the same, so the copy in memory is not built on.
	if _, err := decode(headerKey, t.Bucket(metaTable).Get(headerKey), &t.header); err != nil {
		return r, err
	}
	t.header.Untidy = true
	if number, done, err := t.findReceipt(who.Request); done || err != nil {
		r.Inode, _ = t.get(number)
		return r, err
	}
	inode, err := change(t)
	if err != nil {
		return r, err
	}
	if len(t.changes) == 0 && t.header == v.header {
		return Result{Inode: inode}, nil
	}
	if err := v.admit(t.growth, 0); err != nil {
		return r, err
	}
	if err := errors.Join(t.addReceipt(who.Request, inode.Number), store(t.Bucket(metaTable), headerKey, t.header, "")); err != nil {
		return r, err
	}
	if err := durable.Step(atCommit, tx.Commit); err != nil {
		return r, hostError(err)
	}
	v.mu.Lock()
	v.header = t.header
	for number := range t.changes {
		v.forgetUnsynced(number)
	}
	v.mu.Unlock()
	for _, do := range t.afterwards {
		do()
	}
	if c, changed := t.changes[inode.Number]; changed {
		inode = c.After
	}
	return Result{inode, t.changes}, nil
}

// stored returns an inode as the database has it.
func (t *txn) stored(number uint64) (i Inode, err error) {
	k := key(number)
	value := t.Bucket(inodesTable).Get(k)
	if value == nil {
		return i, syscall.ESTALE
	}
	i.Number = number
	i.Target, err = decode(k, value, &i.Attrs)
	return i, err
}

func (t *txn) get(number uint64) (Inode, error) {
	i, err := t.stored(number)
	// A reader can see a change that has taken the writes in, a moment before they are forgotten.
	if u, ok := t.v.unsynced[number]; ok && err == nil && u.file.Ctime > i.Ctime {
		i = u.file
	}
	return i, err
}

// now returns a time after the inode's last change. Clients notice a change only by a new ctime.
func now(i Inode) int64 { return max(time.Now().UnixNano(), i.Ctime+1) }

// put stores an inode with a new ctime, or deletes it if it has no name left.
func (t *txn) put(i Inode) error {
	i.Ctime = now(i)
	return t.putAsIs(i)
}

func (t *txn) putAsIs(i Inode) error {
	c, again := t.changes[i.Number]
	stored, err := t.stored(i.Number)
	if err != nil && !errors.Is(err, syscall.ESTALE) {
		return err
	}
	if !again {
		c.Before, _ = t.get(i.Number) // zero for a new one
		c.After = c.Before
	}
	if i.Links == 0 {
		i.Size = 0
	}
	t.header.Used += i.Cost() - stored.Cost()
	t.growth += i.Cost() - c.After.Cost()
	if old := c.After; old.Is(syscall.S_IFREG) && old.Size > 0 {
		if err := t.leaveContent(old, i); err != nil {
			return err
		}
	}
	t.changes[i.Number] = Change{c.Before, i}
	if i.Links == 0 {
		return t.Bucket(inodesTable).Delete(key(i.Number))
	}
	return store(t.Bucket(inodesTable), key(i.Number), i.Attrs, i.Target)
}

// find returns what a name in a folder stands for.
func (t *txn) find(dir uint64, name string) (p place, err error) {
	if len(name) > MaxName {
		return p, syscall.ENAMETOOLONG
	}
	k := nameKey(dir, name)
	value := t.Bucket(namesTable).Get(k)
	if value == nil {
		return p, syscall.ENOENT
	}
	_, err = decode(k, value, &p)
	return p, err
}

// child returns the inode of a name, which may be . or .. too.
func (t *txn) child(dir Inode, name string) (Inode, error) {
	switch {
	case !dir.Is(syscall.S_IFDIR):
		return Inode{}, syscall.ENOTDIR
	case name == ".":
		return dir, nil
	case name == "..":
		return t.get(dir.Parent)
	}
	p, err := t.find(dir.Number, name)
	if err != nil {
		return Inode{}, err
	}
	return t.get(p.Number)
}

// Entry is a name in a folder.
type Entry struct {
	Name string
	// Cookie lets a listing go on after this entry.
	Cookie uint64
	Inode
}

// list returns up to limit entries whose cookies are above after.
func (t *txn) list(dir, after uint64, limit int) (entries []Entry, err error) {
	cursor := t.Bucket(listingsTable).Cursor()
	for k, value := cursor.Seek(append(key(dir, after), 0)); bytes.HasPrefix(k, key(dir)) && len(entries) < limit; k, value = cursor.Next() {
		var e Entry
		var p place
		if e.Name, err = decode(k, value, &p); err != nil {
			return nil, err
		}
		if e.Inode, err = t.get(p.Number); err != nil {
			return nil, err
		}
		e.Cookie = p.Cookie
		entries = append(entries, e)
	}
	return entries, nil
}

func (t *txn) nextNumber() uint64 {
	t.header.Next++
	return t.header.Next - 1
}

// attach gives an inode a name, and detach takes one away. Both leave the inode's own count of links to their caller.
func (t *txn) attach(dir uint64, name string, i Inode, cookie uint64) error {
	if t.header.Names >= MaxNames {
		return errFull
	}
	p := place{i.Number, cookie}
	return errors.Join(store(t.Bucket(namesTable), nameKey(dir, name), p, ""), store(t.Bucket(listingsTable), key(dir, cookie), p, name), t.count(dir, i, 1))
}

func (t *txn) detach(dir uint64, name string, i Inode) (cookie uint64, err error) {
	p, err := t.find(dir, name)
	if err != nil {
		return 0, err
	}
	return p.Cookie, errors.Join(t.Bucket(namesTable).Delete(nameKey(dir, name)), t.Bucket(listingsTable).Delete(key(dir, p.Cookie)), t.count(dir, i, -1))
}

// count notes that a folder has gained or lost a name for member.
func (t *txn) count(number uint64, member Inode, names int64) error {
	dir, err := t.get(number)
	if err != nil {
		return err
	}
	t.header.Names += names
	t.header.Used += names * Block
	t.growth += names * Block
	if member.Is(syscall.S_IFDIR) {
		dir.Links += uint32(names)
	}
	dir.Mtime = now(dir)
	dir.Ctime = dir.Mtime
	return t.putAsIs(dir)
}
