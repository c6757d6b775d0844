package nfsd

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/go-git/go-billy/v5"
	xdr "github.com/rasky/go-xdr/xdr2"
	nfs "github.com/willscott/go-nfs"

	"agentenv/internal/volumestore/tree"
)

// The library would log every call that fails.
func init() { nfs.Log.SetLevel(nfs.PanicLevel) }

// serveWithLibrary returns when the connection has ended.
func serveWithLibrary(c *conn) {
	server := &nfs.Server{Handler: handler{c}, Context: c.ctx, ConcurrentHandlers: maxCalls / 2, EnabledNFSVersions: []uint32{nfsVersion}}
	_ = server.Serve(&oneConn{conn: c}) // always the listener's end
}

// oneConn is a listener that has one connection.
type oneConn struct {
	conn  *conn
	taken bool
}

func (l *oneConn) Addr() net.Addr { return l.conn.LocalAddr() }
func (l *oneConn) Close() error   { return nil }

func (l *oneConn) Accept() (net.Conn, error) {
	if !l.taken {
		l.taken = true
		return l.conn, nil
	}
	<-l.conn.ctx.Done()
	return nil, net.ErrClosed
}

// lentCalls are the calls that the library has. Each goes to it with a ticket in place of its number and of its handle,
// by which both the handler and the reply are matched with the call, whatever numbers the client has chosen.
type lentCalls struct {
	mu    sync.Mutex
	last  uint32
	files map[uint32]*file
}

// attrsAt is where the attributes are in the library's replies, behind the status.
var attrsAt = map[nfs.NFSProcedure]int{
	nfs.NFSProcedureGetAttr: 4, nfs.NFSProcedureRead: 8, nfs.NFSProcedureReadlink: 8,
	nfs.NFSProcedureFSStat: 8, nfs.NFSProcedureFSInfo: 8, nfs.NFSProcedurePathConf: 8,
}

// lend returns the record for the library to read. It refuses a bad handle, which could otherwise pass for another call's ticket.
func (l *lentCalls) lend(c *call) ([]byte, error) {
	f := &file{call: c}
	tickets := [][]byte{c.record[4:]}
	if args := c.rest(); attrsAt[c.procedure] != 0 {
		var handle []byte
		if err := c.read(&handle); err != nil {
			return nil, err
		}
		if f.inode.Number = c.number(handle); f.inode.Number == 0 {
			return nil, syscall.ESTALE
		}
		tickets = append(tickets, args[4:])
	}
	// The library would read 16 MiB.
	if args := c.rest(); c.procedure == nfs.NFSProcedureRead && len(args) >= 12 {
		binary.BigEndian.PutUint32(args[8:], min(binary.BigEndian.Uint32(args[8:]), maxTransfer))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.last++
	l.files[l.last] = f
	for _, place := range tickets {
		binary.BigEndian.PutUint32(place, l.last)
	}
	return c.record, nil
}

func (l *lentCalls) find(ticket []byte) *file {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.files[binary.BigEndian.Uint32(ticket)]
}

// takeBack returns the reply for the client. The library has one time for all three, and few errors, so both are put right.
func (l *lentCalls) takeBack(reply []byte) []byte {
	f := l.find(reply[4:])
	l.mu.Lock()
	delete(l.files, binary.BigEndian.Uint32(reply[4:]))
	l.mu.Unlock()
	c, at := f.call, attrsAt[f.call.procedure]
	if at != 0 && f.err == nil && (len(reply) < statusAt+at || binary.BigEndian.Uint32(reply[statusAt:]) != uint32(nfs.NFSStatusOk)) {
		f.err = syscall.EINVAL
	}
	if f.err != nil {
		c.fail(f.err)
		return c.reply.Bytes()
	}
	binary.BigEndian.PutUint32(reply[4:], c.xid)
	if at != 0 {
		_, _ = xdr.Marshal(bytes.NewBuffer(reply[:statusAt+at]), c.attrs(f.inode)) // in place, over as many bytes
	}
	return reply
}

// handler is the library's view of the volume.
type handler struct{ *conn }

func (h handler) Mount(_ context.Context, _ net.Conn, r nfs.MountRequest) (nfs.MountStatus, billy.Filesystem, []nfs.AuthFlavor) {
	if string(r.Dirpath) != "/"+h.id.String() {
		return nfs.MountStatusErrNoEnt, nil, nil
	}
	return nfs.MountStatusOk, nil, []nfs.AuthFlavor{nfs.AuthFlavorUnix}
}

// ToHandle is called only for a mount.
func (h handler) ToHandle(billy.Filesystem, []string) []byte { return h.handle(tree.Root) }

func (h handler) FromHandle(ticket []byte) (billy.Filesystem, []string, error) {
	f := h.lent.find(ticket)
	f.inode, f.err = h.volume.Stat(f.inode.Number)
	return f, nil, f.err
}

func (h handler) FSStat(_ context.Context, _ billy.Filesystem, s *nfs.FSStat) error {
	u := h.volume.Usage()
	s.TotalSize, s.FreeSize, s.AvailableSize = uint64(u.Limit), uint64(max(0, u.Limit-u.Used)), uint64(u.Free)
	s.FreeFiles = uint64(min(u.Free/tree.Block, tree.MaxNames-u.Names))
	s.TotalFiles, s.AvailableFiles = s.FreeFiles+uint64(u.Names), s.FreeFiles
	return nil
}

// The library is given no call that changes or lists anything.
func (handler) Change(billy.Filesystem) billy.Change            { return nil }
func (handler) InvalidateHandle(billy.Filesystem, []byte) error { return nil }
func (handler) HandleLimit() int                                { return 0 }

// file is a filesystem of one inode, for one call. The methods that it leaves out are those of the calls in procedures.
type file struct {
	billy.Filesystem
	call  *call
	inode tree.Inode
	// err is why the call has failed.
	err error
}

func (f *file) Capabilities() billy.Capability         { return billy.DefaultCapabilities }
func (f *file) Join(...string) string                  { return "" }
func (f *file) Stat(string) (fs.FileInfo, error)       { return info(f.inode.Size), nil }
func (f *file) Lstat(path string) (fs.FileInfo, error) { return f.Stat(path) }

func (f *file) Readlink(string) (string, error) {
	if !f.inode.Is(syscall.S_IFLNK) {
		f.err = syscall.EINVAL
	}
	return f.inode.Target, f.err
}

func (f *file) Open(string) (billy.File, error) {
	if !f.call.who.MayUse(f.inode, tree.Read) {
		f.err = syscall.EACCES
	}
	return content{file: f}, f.err
}

type content struct {
	billy.File
	file *file
}

func (content) Close() error { return nil }

func (c content) ReadAt(p []byte, offset int64) (int, error) {
	n, err := c.file.call.volume.ReadAt(c.file.inode.Number, p, offset)
	if !errors.Is(err, io.EOF) {
		c.file.err = err
	}
	return n, err
}

// info has only the size, which guides a READ. takeBack writes the attributes.
type info int64

func (i info) Size() int64      { return int64(i) }
func (info) Name() string       { return "" }
func (info) Mode() fs.FileMode  { return 0 }
func (info) ModTime() time.Time { return time.Time{} }
func (info) IsDir() bool        { return false }
func (info) Sys() any           { return nil }
