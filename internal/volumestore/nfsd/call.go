package nfsd

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"syscall"
	"time"

	xdr "github.com/rasky/go-xdr/xdr2"
	nfs "github.com/willscott/go-nfs"
	"github.com/willscott/go-nfs-client/nfs/rpc"

	"agentenv/internal/volumestore/tree"
)

const (
	rpcVersion, nfsProgram, nfsVersion = 2, 100003, 3
	// otherProgram stands for the procedure of a call that is not of this version of NFS.
	otherProgram nfs.NFSProcedure = math.MaxUint32
	maxAuth                       = 400
	nobody                        = 65534
)

// call is one request, and its reply.
type call struct {
	*conn
	record    []byte
	xid       uint32
	procedure nfs.NFSProcedure
	who       tree.Caller
	args      *bytes.Reader
	reply     bytes.Buffer
}

func (c *conn) parse(record []byte) (*call, error) {
	var head struct {
		Xid, Direction uint32
		rpc.Header
	}
	args := bytes.NewReader(record[4:])
	if _, err := xdr.UnmarshalLimited(args, &head, maxAuth); err != nil || head.Direction != 0 || head.Rpcvers != rpcVersion {
		return nil, errMalformed
	}
	parsed := &call{conn: c, record: record, xid: head.Xid, procedure: otherProgram, who: tree.Caller{UID: nobody, GID: nobody}, args: args}
	if head.Prog == nfsProgram && head.Vers == nfsVersion {
		parsed.procedure = nfs.NFSProcedure(head.Proc)
	}
	if head.Cred.Flavor == uint32(nfs.AuthFlavorUnix) {
		var user struct {
			Stamp    uint32
			Machine  string
			UID, GID uint32
			Groups   []uint32
		}
		if _, err := xdr.UnmarshalLimited(bytes.NewReader(head.Cred.Body), &user, maxAuth); err != nil {
			return nil, errMalformed
		}
		parsed.who = tree.Caller{UID: user.UID, GID: user.GID, Groups: user.Groups}
	}
	return parsed, nil
}

// read decodes the next arguments. None is longer than a path, except the data of a WRITE.
func (c *call) read(into ...any) error {
	for _, arg := range into {
		if _, err := xdr.UnmarshalLimited(c.args, arg, tree.MaxPath+1); err != nil {
			return syscall.EINVAL
		}
	}
	return nil
}

// rest returns the arguments that have not been read.
func (c *call) rest() []byte { return c.record[len(c.record)-c.args.Len():] }

// write adds to the reply.
func (c *call) write(values ...any) error {
	for _, value := range values {
		if _, err := xdr.Marshal(&c.reply, value); err != nil {
			return err
		}
	}
	return nil
}

// statusAt is where the status is in a reply, behind its length and the header of an accepted call.
const statusAt = 28

// begin starts the reply of a call that succeeds.
func (c *call) begin() {
	var head [statusAt + 4]byte
	binary.BigEndian.PutUint32(head[4:], c.xid)
	binary.BigEndian.PutUint32(head[8:], 1) // a reply
	c.reply.Reset()
	c.reply.Write(head[:])
}

var statuses = map[syscall.Errno]nfs.NFSStatus{
	syscall.EPERM: nfs.NFSStatusPerm, syscall.ENOENT: nfs.NFSStatusNoEnt, syscall.EACCES: nfs.NFSStatusAccess,
	syscall.EEXIST: nfs.NFSStatusExist, syscall.ENOTDIR: nfs.NFSStatusNotDir, syscall.EISDIR: nfs.NFSStatusIsDir,
	syscall.EINVAL: nfs.NFSStatusInval, syscall.EFBIG: nfs.NFSStatusFBig, syscall.ENOSPC: nfs.NFSStatusNoSPC,
	syscall.ENAMETOOLONG: nfs.NFSStatusNameTooLong, syscall.ENOTEMPTY: nfs.NFSStatusNotEmpty, syscall.ESTALE: nfs.NFSStatusStale,
	syscall.EMSGSIZE: nfs.NFSStatusTooSmall,
}

// failureWords is how many optional attributes follow the status of each procedure's failure. All are left out.
var failureWords = map[nfs.NFSProcedure]int{
	nfs.NFSProcedureSetAttr: 2, nfs.NFSProcedureLookup: 1, nfs.NFSProcedureAccess: 1, nfs.NFSProcedureReadlink: 1,
	nfs.NFSProcedureRead: 1, nfs.NFSProcedureWrite: 2, nfs.NFSProcedureCreate: 2, nfs.NFSProcedureMkDir: 2,
	nfs.NFSProcedureSymlink: 2, nfs.NFSProcedureMkNod: 2, nfs.NFSProcedureRemove: 2, nfs.NFSProcedureRmDir: 2,
	nfs.NFSProcedureRename: 4, nfs.NFSProcedureLink: 3, nfs.NFSProcedureReadDir: 1, nfs.NFSProcedureReadDirPlus: 1,
	nfs.NFSProcedureFSStat: 1, nfs.NFSProcedureFSInfo: 1, nfs.NFSProcedurePathConf: 1, nfs.NFSProcedureCommit: 2,
}

// fail replaces the reply.
func (c *call) fail(err error) {
	errno, _ := errors.AsType[syscall.Errno](err)
	status, known := statuses[errno]
	if errors.Is(err, tree.ErrChanged) {
		status = nfs.NFSStatusNotSync
	} else if !known {
		status = nfs.NFSStatusIO
		c.complain(err)
	}
	c.begin()
	binary.BigEndian.PutUint32(c.reply.Bytes()[statusAt:], uint32(status))
	c.reply.Write(make([]byte, 4*failureWords[c.procedure]))
}

var fileTypes = map[uint32]nfs.FileType{
	syscall.S_IFREG: nfs.FileTypeRegular, syscall.S_IFDIR: nfs.FileTypeDirectory, syscall.S_IFLNK: nfs.FileTypeLink,
	syscall.S_IFBLK: nfs.FileTypeBlock, syscall.S_IFCHR: nfs.FileTypeCharacter, syscall.S_IFSOCK: nfs.FileTypeSocket,
	syscall.S_IFIFO: nfs.FileTypeFIFO,
}

func wireTime(unixNano int64) nfs.FileTime { return nfs.ToNFSTime(time.Unix(0, unixNano)) }

// attrs returns nil for the zero inode.
func (e *Export) attrs(i tree.Inode) *nfs.FileAttribute {
	if i.Number == 0 {
		return nil
	}
	if i.Is(syscall.S_IFDIR) {
		i.Size = tree.Block
	}
	return &nfs.FileAttribute{
		Type: fileTypes[i.Mode&syscall.S_IFMT], FileMode: i.Mode & 0o7777, Nlink: i.Links, UID: i.UID, GID: i.GID,
		Filesize: uint64(i.Size), Used: uint64(i.Cost()), SpecData: i.Device, FSID: binary.BigEndian.Uint64(e.id[8:]), Fileid: i.Number,
		Atime: wireTime(i.Atime), Mtime: wireTime(i.Mtime), Ctime: wireTime(i.Ctime),
	}
}

// maybeAttrs is the protocol's post_op_attr.
type maybeAttrs struct {
	Attrs *nfs.FileAttribute `xdr:"optional"`
}

func (e *Export) after(i tree.Inode) maybeAttrs { return maybeAttrs{e.attrs(i)} }

// change is the protocol's wcc_data.
type change struct {
	Before *nfs.FileCacheAttribute `xdr:"optional"`
	After  maybeAttrs
}

func (e *Export) change(of tree.Change) (c change) {
	if before := e.attrs(of.Before); before != nil {
		c.Before = before.AsCache()
	}
	c.After = e.after(of.After)
	return c
}

// maybeHandle is the protocol's post_op_fh3.
type maybeHandle struct {
	Handle *[]byte `xdr:"optional"`
}

func (e *Export) maybeHandle(i tree.Inode) maybeHandle {
	if i.Number == 0 {
		return maybeHandle{}
	}
	return maybeHandle{new(e.handle(i.Number))}
}

// settings is the protocol's sattr3.
type settings struct {
	Mode, UID, GID *uint32 `xdr:"optional"`
	Size           *int64  `xdr:"optional"`
	Atime, Mtime   timeSetting
}

type timeSetting struct {
	How uint32       `xdr:"union"`
	At  nfs.FileTime `xdr:"unioncase=2"`
}

func (t timeSetting) parse() *int64 {
	const serverTime, clientTime = 1, 2
	switch t.How {
	case serverTime:
		return new(int64(tree.Now))
	case clientTime:
		return new(t.At.Native().UnixNano())
	}
	return nil
}

func (s settings) parse() tree.Settings {
	return tree.Settings{Mode: s.Mode, UID: s.UID, GID: s.GID, Size: s.Size, Atime: s.Atime.parse(), Mtime: s.Mtime.parse()}
}

// name is the protocol's diropargs3.
type name struct {
	Dir  []byte
	Name string
}
