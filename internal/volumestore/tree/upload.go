package tree

import (
	"crypto/rand"
	"errors"
	"io"
	"os"
	"syscall"

	"agentenv/internal/durable"
	"agentenv/internal/fault"
)

var atUpload = fault.New("volume.upload")

// Upload says where and how a whole file is stored.
type Upload struct {
	Path string
	// Given is set in any case, and Defaults before that if the file is new.
	Given, Defaults Settings
	// Parents, if set, allows a file to be replaced, and describes the folders to make on the way.
	Parents *Settings
}

// Put stores content in one step, once all of it has arrived. A file that it replaces keeps its inode, and so stays open in sandboxes.
func (p Paths) Put(u Upload, content io.Reader) (Inode, error) {
	// What is sure to be refused is so before its content is read.
	_, err := view(p.v, func(t *txn) (spot, error) { return u.find(t, nil) })
	if err != nil && (u.Parents == nil || !errors.Is(err, syscall.ENOENT)) {
		return Inode{}, err
	}
	d := &draft{v: p.v, name: "upload." + rand.Text()}
	defer d.discard()
	if err := d.fill(content); err != nil {
		return Inode{}, err
	}

	p.v.changing.Lock()
	defer p.v.changing.Unlock()
	d.setPromise(0) // the change takes it over
	var placed Inode
	r, err := p.v.updateLocked(Caller{}, func(t *txn) (Inode, error) {
		i, err := u.prepare(t)
		if err != nil {
			return i, err
		}
		i.Generation, i.Size, i.Mtime = i.Generation+1, d.size, now(i)
		if err := t.put(i); err != nil || d.size == 0 {
			return i, err
		}
		// The host has given the room already, and must not be asked for it again.
		if t.growth > 0 && t.growth > t.header.Limit-p.v.header.Used-p.v.promised {
			return i, errFull
		}
		t.growth, placed = 0, i
		if err := durable.Step(atUpload, func() error { return p.v.files.Rename(d.name, i.file()) }); err != nil {
			return i, hostError(err)
		}
		return i, p.v.syncFolder()
	})
	if err != nil && placed.Number != 0 {
		_ = tidyFile(p.v, placed.file())
	}
	return r.Inode, err
}

func (u Upload) find(t *txn, parents *Settings) (spot, error) {
	at, err := t.walk(u.Path, true, parents)
	if err == nil && at.Number != 0 && (u.Parents == nil || !at.Is(syscall.S_IFREG)) {
		err = syscall.EEXIST
	}
	return at, err
}

// prepare returns the inode that is to get the content.
func (u Upload) prepare(t *txn) (Inode, error) {
	at, err := u.find(t, u.Parents)
	if err == nil && at.Number == 0 {
		at.Inode, err = t.make(Caller{}, at.dir, at.name, Spec{Type: syscall.S_IFREG, Settings: u.Defaults})
	}
	if err != nil {
		return at.Inode, err
	}
	return u.Given.apply(Caller{}, at.Inode)
}

// draft is content that no inode has yet. It counts against the limit as it grows.
type draft struct {
	v              *Volume
	name           string
	file           *os.File
	size, promised int64
}

func (d *draft) fill(content io.Reader) (err error) {
	d.v.changing.Lock()
	err = d.v.prepareWrite(Caller{}, Inode{})
	d.v.changing.Unlock()
	if err != nil {
		return err
	}
	if d.file, err = d.v.files.OpenFile(d.name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
		return hostError(err)
	}
	if _, err := io.CopyBuffer(d, content, make([]byte, 256<<10)); err != nil {
		return err
	}
	return hostError(durable.Sync(atSync, d.file))
}

func (d *draft) Write(p []byte) (int, error) {
	cost := blocks(d.size + int64(len(p)))
	d.v.changing.Lock()
	err := d.v.admit(cost-d.promised, 0)
	if err == nil {
		d.setPromise(cost)
	}
	d.v.changing.Unlock()
	if err != nil {
		return 0, err
	}
	n, err := d.file.Write(p)
	d.size += int64(n)
	return n, hostError(err)
}

// setPromise needs changing.
func (d *draft) setPromise(bytes int64) {
	d.v.mu.Lock()
	defer d.v.mu.Unlock()
	d.v.promised += bytes - d.promised
	d.promised = bytes
}

// discard removes the draft unless it has been placed.
func (d *draft) discard() {
	if d.file != nil {
		_ = d.file.Close()
		_ = d.v.files.Remove(d.name)
	}
	d.v.changing.Lock()
	defer d.v.changing.Unlock()
	d.setPromise(0)
}
