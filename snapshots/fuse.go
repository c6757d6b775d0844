package snapshots

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

const (
	maxTransfer = 1 << 20
	// cacheForever lets the kernel cache names indefinitely, since unlink notifies it.
	cacheForever = 365 * 24 * time.Hour
)

// file is the behaviour behind one FUSE inode. A nil function refuses that operation.
type file struct {
	size     func() int64
	read     func(cancel <-chan struct{}, p []byte, off int64) error // p lies within size
	write    func(p []byte, off int64) error
	truncate func(size int64) error
	// cached files never change, and share their pages through the kernel's cache. Others use direct I/O.
	cached bool
	// writeOpens lets a file without write be opened for writing all the same, as QEMU insists.
	// Such a descriptor could alter the shared cache, so it is for emulation only.
	writeOpens bool
	reads      *atomic.Int64
}

func ignoreCancel(read func([]byte, int64) error) func(<-chan struct{}, []byte, int64) error {
	return func(_ <-chan struct{}, p []byte, off int64) error { return read(p, off) }
}

// node is a folder or a file. A file can be linked into many folders.
type node struct {
	id       uint64
	file     *file
	children map[string]*node // guarded by mount.mu
	lookups  uint64           // the kernel's references; guarded by mount.mu
}

// mount is one FUSE connection that shows a tree which only the store changes.
type mount struct {
	fuse.RawFileSystem
	dir    string
	server *fuse.Server
	root   *node
	lastID atomic.Uint64
	busy   atomic.Int64 // nanoseconds in reads and writes

	mu    sync.RWMutex
	known map[uint64]*node // what the kernel refers to
}

func newMount(dir string) (*mount, error) {
	m := &mount{RawFileSystem: fuse.NewDefaultRawFileSystem(), dir: dir}
	m.root = m.newDir() // the first ID is FUSE's root
	m.known = map[uint64]*node{m.root.id: m.root}

	m.abort() // a store that died leaves its mount behind
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	server, err := fuse.NewServer(m, dir, &fuse.MountOptions{
		Name: "agentenv", FsName: "agentenv",
		AllowOther:               true, // each VMM has its own user, and sees only its own folder
		DirectMountStrict:        true,
		MaxBackground:            1024,
		MaxWrite:                 maxTransfer,
		DisableXAttrs:            true,
		DisableReadDirPlus:       true,
		DisableSplice:            true,
		ExplicitDataCacheControl: true,
	})
	if err != nil {
		return nil, fmt.Errorf("mount FUSE at %s: %w", dir, err)
	}
	m.server = server
	go server.Serve()
	return m, nil
}

// abort ends the connection even while VMs use it.
func (m *mount) abort() {
	_ = unix.Unmount(m.dir, unix.MNT_FORCE|unix.MNT_DETACH) // fails when nothing is mounted
}

func (m *mount) newDir() *node {
	return &node{id: m.lastID.Add(1), children: map[string]*node{}}
}

func (m *mount) newFile(f *file) *node {
	return &node{id: m.lastID.Add(1), file: f}
}

func (m *mount) link(dir *node, name string, n *node) {
	m.mu.Lock()
	defer m.mu.Unlock()
	dir.children[name] = n
}

// unlink removes a file, or a folder and its files. It notifies the kernel of each name. Otherwise the kernel
// would keep a file that is still open, with its cached pages and our node, until memory runs short.
func (m *mount) unlink(dir *node, name string) {
	m.mu.Lock()
	n := dir.children[name]
	delete(dir.children, name)
	var inside []string
	if n != nil {
		inside = slices.Collect(maps.Keys(n.children))
	}
	m.mu.Unlock()
	for _, child := range inside {
		m.unlink(n, child)
	}
	m.server.EntryNotify(dir.id, name) // fails only if the kernel never knew the name
}

// push puts data into the kernel's cache of n, and reports whether the kernel took it.
func (m *mount) push(n *node, off int64, data []byte) bool {
	return m.server.InodeNotifyStoreCache(n.id, off, data).Ok()
}

// has reports whether the kernel's cache of n has a page.
func (m *mount) has(n *node, off int64) bool {
	got, status := m.server.InodeRetrieveCache(n.id, off, make([]byte, 1))
	return status.Ok() && got == 1
}

// timeRequest starts to time a request. Calling end adds its duration to busy.
func (m *mount) timeRequest() (end func()) {
	began := time.Now()
	return func() { m.busy.Add(int64(time.Since(began))) }
}

func (m *mount) node(id uint64) *node {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.known[id]
}

func (n *node) fillAttr(a *fuse.Attr) {
	*a = fuse.Attr{Ino: n.id, Mode: syscall.S_IFDIR | 0o555, Nlink: 1, Blksize: BlockSize}
	if f := n.file; f != nil {
		a.Mode = syscall.S_IFREG | 0o444
		a.Size = uint64(f.size())
		if f.write != nil {
			a.Mode |= 0o222
		}
	}
}

// attrTimeout is zero for the files whose size can change behind the kernel's back.
func (n *node) attrTimeout() time.Duration {
	if n.file != nil && n.file.truncate != nil {
		return 0
	}
	return cacheForever
}

// status is the one place where errors become errno values.
func status(err error) fuse.Status {
	if err == nil {
		return fuse.OK
	}
	for _, errno := range []syscall.Errno{syscall.ENOSPC, syscall.EFBIG, syscall.ESTALE, syscall.EINTR, syscall.EPERM} {
		if errors.Is(err, errno) {
			return fuse.Status(errno)
		}
	}
	slog.Error("a VM's read or write failed", "error", err)
	return fuse.EIO
}

func (m *mount) Lookup(_ <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	m.mu.Lock()
	n := m.known[in.NodeId].children[name]
	if n != nil {
		n.lookups++
		m.known[n.id] = n
	}
	m.mu.Unlock()
	if n == nil {
		return fuse.ENOENT
	}
	out.NodeId = n.id
	out.SetEntryTimeout(cacheForever)
	out.SetAttrTimeout(n.attrTimeout())
	n.fillAttr(&out.Attr)
	return fuse.OK
}

func (m *mount) Forget(id, lookups uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if n := m.known[id]; n != nil && n != m.root {
		n.lookups -= lookups
		if n.lookups == 0 {
			delete(m.known, id)
		}
	}
}

func (m *mount) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	n := m.node(in.NodeId)
	out.SetTimeout(n.attrTimeout())
	n.fillAttr(&out.Attr)
	return fuse.OK
}

func (m *mount) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	n := m.node(in.NodeId)
	size, ok := in.GetSize()
	if !ok || n.file == nil || n.file.truncate == nil {
		return fuse.EPERM
	}
	if err := n.file.truncate(int64(size)); err != nil {
		return status(err)
	}
	n.fillAttr(&out.Attr)
	return fuse.OK
}

func (m *mount) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	f := m.node(in.NodeId).file
	if in.Flags&syscall.O_ACCMODE != syscall.O_RDONLY && f.write == nil && !f.writeOpens {
		return fuse.EACCES
	}
	out.OpenFlags = fuse.FOPEN_DIRECT_IO
	if f.cached {
		out.OpenFlags = fuse.FOPEN_KEEP_CACHE
	}
	return fuse.OK
}

func (m *mount) Read(cancel <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	defer m.timeRequest()()
	f := m.node(in.NodeId).file
	if f.read == nil {
		return nil, fuse.EPERM
	}
	if f.reads != nil {
		f.reads.Add(1)
	}
	off := int64(in.Offset)
	buf = buf[:max(0, min(int64(in.Size), f.size()-off))]
	if len(buf) > 0 {
		if err := f.read(cancel, buf, off); err != nil {
			return nil, status(err)
		}
	}
	return fuse.ReadResultData(buf), fuse.OK
}

func (m *mount) Write(_ <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	defer m.timeRequest()()
	f := m.node(in.NodeId).file
	if f.write == nil {
		return 0, fuse.EPERM
	}
	if err := f.write(data, int64(in.Offset)); err != nil {
		return 0, status(err)
	}
	return uint32(len(data)), fuse.OK
}

// Flush and Fsync answer ENOSYS, which the kernel takes as success and never asks again.
// Nothing of a running VM outlives the host; durability comes with a snapshot's Sync.
func (m *mount) Flush(<-chan struct{}, *fuse.FlushIn) fuse.Status { return fuse.ENOSYS }
func (m *mount) Fsync(<-chan struct{}, *fuse.FsyncIn) fuse.Status { return fuse.ENOSYS }

func (m *mount) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	*out = fuse.StatfsOut{Bsize: BlockSize, Frsize: BlockSize, NameLen: 255}
	return fuse.OK
}

func (m *mount) OpenDir(<-chan struct{}, *fuse.OpenIn, *fuse.OpenOut) fuse.Status { return fuse.OK }

func (m *mount) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	m.mu.RLock()
	defer m.mu.RUnlock()
	children := m.known[in.NodeId].children
	names := slices.Sorted(maps.Keys(children))
	for _, name := range names[min(in.Offset, uint64(len(names))):] {
		entry := fuse.DirEntry{Name: name, Ino: children[name].id, Mode: syscall.S_IFDIR}
		if children[name].file != nil {
			entry.Mode = syscall.S_IFREG
		}
		if !out.AddDirEntry(entry) {
			break
		}
	}
	return fuse.OK
}
