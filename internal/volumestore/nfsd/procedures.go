package nfsd

import (
	"syscall"

	nfs "github.com/willscott/go-nfs"

	"agentenv/internal/volumestore/tree"
)

// procedures are those of RFC 1813 that the library is not given. Each writes what follows the status of a success.
var procedures = map[nfs.NFSProcedure]func(*call) error{
	nfs.NFSProcedureLookup: lookup, nfs.NFSProcedureAccess: access, nfs.NFSProcedureSetAttr: setAttr,
	nfs.NFSProcedureWrite: write, nfs.NFSProcedureCommit: commit,
	nfs.NFSProcedureCreate: create, nfs.NFSProcedureMkDir: mkdir, nfs.NFSProcedureSymlink: symlink, nfs.NFSProcedureMkNod: mknod,
	nfs.NFSProcedureRemove: remove, nfs.NFSProcedureRmDir: remove, nfs.NFSProcedureRename: rename, nfs.NFSProcedureLink: link,
	nfs.NFSProcedureReadDir: readDir, nfs.NFSProcedureReadDirPlus: readDir,
}

func lookup(c *call) error {
	var at name
	if err := c.read(&at); err != nil {
		return err
	}
	i, err := c.volume.Lookup(c.number(at.Dir), at.Name)
	if err != nil {
		return err
	}
	return c.write(c.handle(i.Number), c.after(i), maybeAttrs{})
}

// access is how a guest's kernel decides whether a user may open a file or enter a folder.
func access(c *call) error {
	var handle []byte
	var asked, granted uint32
	if err := c.read(&handle, &asked); err != nil {
		return err
	}
	i, err := c.volume.Stat(c.number(handle))
	if err != nil {
		return err
	}
	const read, search, modify, extend, remove, execute = 1, 2, 4, 8, 16, 32
	needs := map[uint32]uint32{read: tree.Read, modify | extend: tree.Write, execute: tree.Execute}
	if i.Is(syscall.S_IFDIR) {
		needs = map[uint32]uint32{read: tree.Read, search: tree.Execute, modify | extend | remove: tree.Write | tree.Execute}
	}
	for bits, permissions := range needs {
		if c.who.May(i, permissions) {
			granted |= bits
		}
	}
	return c.write(c.after(i), asked&granted)
}

func setAttr(c *call) error {
	var args struct {
		Handle  []byte
		Set     settings
		IfCtime *nfs.FileTime `xdr:"optional"`
	}
	if err := c.read(&args); err != nil {
		return err
	}
	number, set := c.number(args.Handle), args.Set.parse()
	if args.IfCtime != nil {
		set.IfCtime = new(args.IfCtime.Native().UnixNano())
	}
	r, err := c.volume.Set(c.once(), number, set)
	if err != nil {
		return err
	}
	return c.write(c.change(tree.Change{Before: r.Changes[number].Before, After: r.Inode}))
}

// These say how durable a WRITE is to be, and how durable it is.
const unstable, fileSync = uint32(0), uint32(2)

func write(c *call) error {
	var args struct {
		Handle                []byte
		Offset                int64
		Count, Stable, Length uint32
	}
	if err := c.read(&args); err != nil {
		return err
	}
	if args.Count > args.Length || int64(args.Length) > int64(len(c.rest())) {
		return syscall.EINVAL
	}
	number, epoch := c.number(args.Handle), c.volume.Epoch()
	written, err := c.volume.Write(c.who, number, c.rest()[:args.Count], args.Offset)
	done := unstable
	if err == nil && args.Stable != unstable {
		// Another call's sync may have failed in between, and taken this write with it.
		if done, err = fileSync, c.volume.Sync(number); err == nil && c.volume.Epoch() != epoch {
			err = syscall.EIO
		}
	}
	if err != nil {
		return err
	}
	return c.write(c.change(written), args.Count, done, epoch)
}

// commit answers with the volume's epoch. A client that was told another for its writes sends them again.
func commit(c *call) error {
	var handle []byte
	if err := c.read(&handle); err != nil {
		return err
	}
	if err := c.volume.Sync(c.number(handle)); err != nil {
		return err
	}
	if _, err := c.volume.Stat(c.number(handle)); err != nil {
		return err
	}
	return c.write(change{}, c.volume.Epoch())
}

// make answers all the calls that add an inode.
func (c *call) make(at name, spec tree.Spec) error {
	dir := c.number(at.Dir)
	r, err := c.volume.Make(c.once(), dir, at.Name, spec)
	if err != nil {
		return err
	}
	return c.write(c.maybeHandle(r.Inode), c.after(r.Inode), c.change(r.Changes[dir]))
}

func create(c *call) error {
	const unchecked, exclusive = 0, 2
	var at name
	var how uint32
	var set settings
	err := c.read(&at, &how)
	// An exclusive call has a verifier instead, by which a repeat is to be known. Its receipt does that.
	if err == nil && how != exclusive {
		err = c.read(&set)
	}
	if err != nil {
		return err
	}
	return c.make(at, tree.Spec{Type: syscall.S_IFREG, Settings: set.parse(), Reuse: how == unchecked})
}

func mkdir(c *call) error {
	var at name
	var set settings
	if err := c.read(&at, &set); err != nil {
		return err
	}
	return c.make(at, tree.Spec{Type: syscall.S_IFDIR, Settings: set.parse()})
}

func symlink(c *call) error {
	var at name
	var set settings
	var target string
	if err := c.read(&at, &set, &target); err != nil {
		return err
	}
	return c.make(at, tree.Spec{Type: syscall.S_IFLNK, Settings: set.parse(), Target: target})
}

var nodeTypes = map[nfs.FileType]uint32{
	nfs.FileTypeBlock: syscall.S_IFBLK, nfs.FileTypeCharacter: syscall.S_IFCHR, nfs.FileTypeSocket: syscall.S_IFSOCK, nfs.FileTypeFIFO: syscall.S_IFIFO,
}

func mknod(c *call) error {
	var at name
	var kind nfs.FileType
	var set settings
	err := c.read(&at, &kind, &set)
	spec := tree.Spec{Type: nodeTypes[kind], Settings: set.parse()}
	if err == nil && (kind == nfs.FileTypeBlock || kind == nfs.FileTypeCharacter) {
		err = c.read(&spec.Device)
	}
	if err != nil || spec.Type == 0 {
		return syscall.EINVAL
	}
	return c.make(at, spec)
}

func remove(c *call) error {
	var at name
	if err := c.read(&at); err != nil {
		return err
	}
	dir := c.number(at.Dir)
	r, err := c.volume.Remove(c.once(), dir, at.Name, c.procedure == nfs.NFSProcedureRmDir)
	if err != nil {
		return err
	}
	return c.write(c.change(r.Changes[dir]))
}

func rename(c *call) error {
	var from, to name
	if err := c.read(&from, &to); err != nil {
		return err
	}
	fromDir, toDir := c.number(from.Dir), c.number(to.Dir)
	r, err := c.volume.Rename(c.once(), fromDir, from.Name, toDir, to.Name)
	if err != nil {
		return err
	}
	return c.write(c.change(r.Changes[fromDir]), c.change(r.Changes[toDir]))
}

func link(c *call) error {
	var handle []byte
	var at name
	if err := c.read(&handle, &at); err != nil {
		return err
	}
	dir := c.number(at.Dir)
	r, err := c.volume.Link(c.once(), c.number(handle), dir, at.Name)
	if err != nil {
		return err
	}
	return c.write(c.after(r.Inode), c.change(r.Changes[dir]))
}

// maxPage bounds the memory of one listing, whose entries come with their links' targets.
const maxPage = 256

func readDir(c *call) error {
	var args struct {
		Handle           []byte
		Cookie, Verifier uint64
		Room             uint32
	}
	plus := c.procedure == nfs.NFSProcedureReadDirPlus
	err := c.read(&args)
	least := 28 // the bytes of the shortest entry
	if err == nil && plus {
		least += 120
		err = c.read(&args.Room) // the first was only for the names
	}
	if err != nil {
		return err
	}
	room := int(min(args.Room, maxTransfer))
	limit := min(room/least+1, maxPage)
	dir, entries, err := c.volume.List(c.number(args.Handle), args.Cookie, limit)
	if err == nil {
		// A cookie never goes out of date, so there is nothing to verify.
		err = c.write(c.after(dir), uint64(0))
	}
	for n := 0; err == nil && n < len(entries); n++ {
		e, before := entries[n], c.reply.Len()
		if err = c.write(true, e.Number, e.Name, e.Cookie); err == nil && plus {
			err = c.write(c.after(e.Inode), c.maybeHandle(e.Inode))
		}
		if err == nil && c.reply.Len()-statusAt+8 > room {
			if n == 0 {
				return syscall.EMSGSIZE
			}
			c.reply.Truncate(before)
			return c.write(false, false)
		}
	}
	if err != nil {
		return err
	}
	return c.write(false, len(entries) < limit)
}
