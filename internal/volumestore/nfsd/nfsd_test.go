package nfsd

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/uuid"
	xdr "github.com/rasky/go-xdr/xdr2"
	nfs "github.com/willscott/go-nfs"
	"github.com/willscott/go-nfs-client/nfs/rpc"

	"agentenv/internal/volumestore/tree"
)

var testID = uuid.MustParse("5b1f0c3e-7a52-4d0b-9c41-2e8f6a7d9b10")

// site is a served volume.
type site struct {
	testing.TB
	*Export
	dir  string
	stop func()
}

func newSite(t testing.TB) *site {
	s := &site{TB: t, dir: t.TempDir()}
	s.must(tree.Create(s.dir, 16<<20))
	s.start()
	t.Cleanup(func() { s.stop() })
	return s
}

func (s *site) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s *site) start() {
	v, err := tree.Open(s.dir, new(atomic.Int64))
	s.must(err)
	s.Export, s.stop = NewExport(testID, v), v.Discard
}

func (s *site) crash() { s.stop(); s.start() }

type client struct {
	*site
	conn     net.Conn
	xid, uid uint32
	program  uint32
}

func (s *site) dial(name string) *client {
	ours, theirs := net.Pipe()
	done, export := make(chan struct{}), s.Export
	go func() { defer close(done); export.Serve(context.Background(), theirs) }()
	s.Cleanup(func() { _ = ours.Close(); <-done })
	s.must(Introduce(ours, name))
	return &client{site: s, conn: ours, program: nfsProgram}
}

func encode(values ...any) []byte {
	var out bytes.Buffer
	for _, value := range values {
		if _, err := xdr.Marshal(&out, value); err != nil {
			panic(err)
		}
	}
	return out.Bytes()
}

func (c *client) record(procedure nfs.NFSProcedure, args []byte) []byte {
	c.xid++
	user := rpc.Auth{Flavor: uint32(nfs.AuthFlavorUnix), Body: encode(uint32(0), "guest", c.uid, c.uid, []uint32{})}
	body := append(encode(c.xid, uint32(0), rpc.Header{Rpcvers: rpcVersion, Prog: c.program, Vers: nfsVersion, Proc: uint32(procedure), Cred: user}), args...)
	return append(encode(uint32(len(body))|lastFragment), body...)
}

// exchange returns a reply without its length.
func (c *client) exchange(record []byte) ([]byte, error) {
	var length uint32
	if _, err := c.conn.Write(record); err != nil {
		return nil, err
	}
	if err := binary.Read(c.conn, binary.BigEndian, &length); err != nil {
		return nil, err
	}
	reply := make([]byte, length^lastFragment)
	_, err := io.ReadFull(c.conn, reply)
	return reply, err
}

// call fails the test unless the reply has the status, and returns a function that decodes the rest.
func (c *client) call(want nfs.NFSStatus, procedure nfs.NFSProcedure, args ...any) func(...any) {
	c.Helper()
	reply, err := c.exchange(c.record(procedure, encode(args...)))
	c.must(err)
	if xid, got := binary.BigEndian.Uint32(reply), nfs.NFSStatus(binary.BigEndian.Uint32(reply[statusAt-4:])); xid != c.xid || got != want {
		c.Fatalf("%v, call %d: got %v for call %d, want %v", procedure, c.xid, got, xid, want)
	}
	rest := bytes.NewReader(reply[statusAt:])
	return func(into ...any) {
		c.Helper()
		for _, value := range into {
			_, err := xdr.Unmarshal(rest, value)
			c.must(err)
		}
	}
}

const (
	ok                 = nfs.NFSStatusOk
	guarded, exclusive = uint32(1), uint32(2)
)

func (s *site) inRoot(file string) name { return name{s.handle(tree.Root), file} }

func (c *client) create(file string) []byte {
	c.Helper()
	var made maybeHandle
	c.call(ok, nfs.NFSProcedureCreate, c.inRoot(file), guarded, settings{})(&made)
	return *made.Handle
}

func (c *client) write(file []byte, data []byte, stable uint32) (epoch uint64) {
	c.Helper()
	c.call(ok, nfs.NFSProcedureWrite, file, uint64(0), uint32(len(data)), stable, data)(new(change), new(uint32), new(uint32), &epoch)
	return epoch
}

func (c *client) read(file []byte) (data []byte) {
	c.Helper()
	c.call(ok, nfs.NFSProcedureRead, file, uint64(0), uint32(1<<30))(new(maybeAttrs), new(uint32), new(bool), &data)
	return data
}

func TestHandlesAndCommittedWritesOutliveRenamesAndACrash(t *testing.T) {
	s := newSite(t)
	c := s.dial("a")
	committed, stable, lost := c.create("committed"), c.create("stable"), c.create("lost")
	var atCommit uint64
	atWrite := c.write(committed, []byte("one"), unstable)
	c.call(ok, nfs.NFSProcedureCommit, committed, uint64(0), uint32(0))(new(change), &atCommit)
	c.write(stable, []byte("two"), fileSync)
	c.write(lost, []byte("three"), unstable)
	c.call(ok, nfs.NFSProcedureCreate, s.inRoot("other"), exclusive, uint64(0))
	c.call(ok, nfs.NFSProcedureRename, s.inRoot("other"), s.inRoot(".nfs0001"))
	if atWrite != atCommit {
		t.Errorf("the epoch went from %d to %d", atWrite, atCommit)
	}

	s.crash()
	c = s.dial("b")
	c.call(ok, nfs.NFSProcedureRename, s.inRoot("committed"), s.inRoot("moved"))
	if got := fmt.Sprintf("%s,%s,%s", c.read(committed), c.read(stable), c.read(lost)); got != "one,two," {
		t.Errorf("the files have %s", got)
	}
	if c.call(ok, nfs.NFSProcedureCommit, lost, uint64(0), uint32(0))(new(change), &atCommit); atCommit == atWrite {
		t.Error("the client is not told to write again")
	}
}

func TestARepeatedCallTakesEffectOnceButAForksIsItsOwn(t *testing.T) {
	for _, call := range []struct {
		procedure nfs.NFSProcedure
		args      func(*site) []any
		second    nfs.NFSStatus
	}{
		{nfs.NFSProcedureCreate, func(s *site) []any { return []any{s.inRoot("new"), exclusive, uint64(7)} }, nfs.NFSStatusExist},
		{nfs.NFSProcedureMkDir, func(s *site) []any { return []any{s.inRoot("new"), settings{}} }, nfs.NFSStatusExist},
		{nfs.NFSProcedureLink, func(s *site) []any { return []any{s.handle(3), s.inRoot("new")} }, nfs.NFSStatusExist},
		{nfs.NFSProcedureRemove, func(s *site) []any { return []any{s.inRoot("old")} }, nfs.NFSStatusNoEnt},
		{nfs.NFSProcedureRename, func(s *site) []any { return []any{s.inRoot("old"), s.inRoot("new")} }, nfs.NFSStatusNoEnt},
	} {
		s := newSite(t)
		s.dial("setup").create("old")
		s.dial("parent").call(ok, call.procedure, call.args(s)...)
		s.dial("parent").call(ok, call.procedure, call.args(s)...)
		s.crash()
		s.dial("parent").call(ok, call.procedure, call.args(s)...)
		s.dial("child").call(call.second, call.procedure, call.args(s)...)
	}
}

func TestTheLibrarysAnswersHaveTrueAttributesAndErrors(t *testing.T) {
	s := newSite(t)
	c := s.dial("a")
	c.uid = 5
	file := c.create("file")
	var set change
	var got nfs.FileAttribute
	c.call(ok, nfs.NFSProcedureSetAttr, file, settings{Mode: new(uint32(0o4700)), Mtime: timeSetting{2, nfs.FileTime{Seconds: 9}}}, false)(&set)
	if c.call(ok, nfs.NFSProcedureGetAttr, file)(&got); got != *set.After.Attrs || got.UID != 5 || got.FileMode != 0o4700 || got.Mtime.Seconds != 9 || got.Ctime.Seconds == 9 {
		t.Errorf("got %+v after setting %+v", got, set.After.Attrs)
	}
	c.call(nfs.NFSStatusNotSync, nfs.NFSProcedureSetAttr, file, settings{}, true, nfs.FileTime{})
	c.call(ok, nfs.NFSProcedureSetAttr, file, settings{Size: new(int64(8 << 20))}, false)
	if n := len(c.read(file)); n != maxTransfer {
		t.Errorf("one call has read %d bytes", n)
	}
	c.call(nfs.NFSStatusNoSPC, nfs.NFSProcedureSetAttr, file, settings{Size: new(int64(16 << 20))}, false)
	var total, free uint64
	if c.call(ok, nfs.NFSProcedureFSStat, file)(new(maybeAttrs), &total, &free); total != 16<<20 || free != 8<<20-tree.Block {
		t.Errorf("%d of %d bytes are free", free, total)
	}
	c.call(nfs.NFSStatusInval, nfs.NFSProcedureReadlink, file)
	c.call(nfs.NFSStatusIsDir, nfs.NFSProcedureRead, s.handle(tree.Root), uint64(0), uint32(1))

	c.uid = 6
	var granted uint32
	if c.call(ok, nfs.NFSProcedureAccess, file, uint32(0x3f))(new(maybeAttrs), &granted); granted != 0 {
		t.Errorf("another user is granted %#x", granted)
	}
	c.call(nfs.NFSStatusAccess, nfs.NFSProcedureRead, file, uint64(0), uint32(1))
	for _, forged := range [][]byte{nil, file[:5], s.handle(99), NewExport(uuid.New(), nil).handle(tree.Root), append(file, 0)} {
		c.call(nfs.NFSStatusStale, nfs.NFSProcedureGetAttr, forged)
		c.call(nfs.NFSStatusStale, nfs.NFSProcedureLookup, name{forged, "file"})
	}
	var parent []byte
	if c.call(ok, nfs.NFSProcedureLookup, s.inRoot(".."))(&parent); s.number(parent) != tree.Root {
		t.Errorf("above the root is %x", parent)
	}

	const mountProgram, mount = 100005, 1
	c.program = mountProgram
	c.call(nfs.NFSStatusNoEnt, mount, "/"+uuid.NewString())
	if c.call(ok, mount, "/"+testID.String())(&parent); s.number(parent) != tree.Root {
		t.Errorf("a mount gets %x", parent)
	}
}

func TestAListingInPagesHasEachNameOnceWhileNamesGo(t *testing.T) {
	s := newSite(t)
	c := s.dial("a")
	want := []string{".", ".."}
	for n := range 60 {
		want = append(want, fmt.Sprint(strings.Repeat("n", n), n))
		c.create(want[len(want)-1])
	}
	var got []string
	for cookie, end := uint64(0), false; !end; {
		var more bool
		next := c.call(ok, nfs.NFSProcedureReadDirPlus, s.handle(tree.Root), cookie, uint64(0), uint32(512), uint32(1024))
		for next(new(maybeAttrs), new(uint64), &more); more; {
			var file string
			next(new(uint64), &file, &cookie, new(maybeAttrs), new(maybeHandle), &more)
			if got = append(got, file); file[0] != '.' {
				c.call(ok, nfs.NFSProcedureRemove, s.inRoot(file))
			}
		}
		next(&end)
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
	c.call(nfs.NFSStatusTooSmall, nfs.NFSProcedureReadDir, s.handle(tree.Root), uint64(0), uint64(0), uint32(8))
}

func TestConnectionsAreBounded(t *testing.T) {
	s := newSite(t)
	oldest, other := s.dial("a"), s.dial("b")
	oldest.call(ok, nfs.NFSProcedureGetAttr, s.handle(tree.Root))
	for range maxClientConns {
		s.dial("a").call(ok, nfs.NFSProcedureGetAttr, s.handle(tree.Root))
	}
	if _, err := oldest.conn.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("a client's oldest connection: %v", err)
	}
	other.call(ok, nfs.NFSProcedureGetAttr, s.handle(tree.Root))
	if _, err := other.exchange(encode(uint32(maxRecord+1) | lastFragment)); !errors.Is(err, io.EOF) {
		t.Errorf("a call that is too long: %v", err)
	}
}

func TestEveryFileOfADeletedVolumeIsStale(t *testing.T) {
	ours, theirs := net.Pipe()
	defer ours.Close()
	go ServeGone(theirs)
	c := &client{site: newSite(t), conn: ours, program: nfsProgram}
	c.must(Introduce(ours, "a"))
	c.call(nfs.NFSStatusStale, nfs.NFSProcedureGetAttr, c.handle(tree.Root))
	c.call(nfs.NFSStatusStale, nfs.NFSProcedureRemove, c.inRoot("file"))(new(change))
}

// FuzzCalls sends arguments to any procedure, and then the same bytes as a stream of their own.
func FuzzCalls(f *testing.F) {
	e := NewExport(testID, nil)
	root, file := e.handle(tree.Root), e.handle(3)
	for procedure := range uint8(23) {
		for _, args := range [][]any{
			{file, uint64(1), uint32(2), uint32(0), []byte("ab")},
			{name{root, "file"}, name{root, "other"}},
			{name{root, "new"}, settings{Size: new(int64(5))}, "target"},
			{name{root, "new"}, uint32(3), settings{}, uint64(0)},
			{file, settings{Mode: new(uint32(0o777))}, false},
			{root, uint64(0), uint64(0), uint32(4096), uint32(4096)},
		} {
			f.Add(procedure, encode(args...))
		}
	}
	f.Add(uint8(0), (&client{program: 100005}).record(1, encode("/")))
	shared := newSite(f)
	shared.dial("setup").create("file")
	f.Cleanup(func() { shared.must(tree.Check(context.Background(), shared.dir)) })
	f.Fuzz(func(t *testing.T, procedure uint8, args []byte) {
		s := &site{TB: t, Export: shared.Export}
		c := s.dial("a")
		reply, err := c.exchange(c.record(nfs.NFSProcedure(procedure), args[:min(len(args), maxTransfer)]))
		if err != nil || binary.BigEndian.Uint32(reply) != c.xid || len(reply) > maxRecord {
			t.Fatalf("a reply of %d bytes: %v", len(reply), err)
		}
		if len(reply) >= statusAt && nfs.NFSStatus(binary.BigEndian.Uint32(reply[statusAt-4:])) == nfs.NFSStatusIO {
			t.Fatal("a call has failed as if the host had")
		}
		go func() { _, _ = io.Copy(io.Discard, c.conn) }()
		_, _ = c.conn.Write(args)
		if u := s.volume.Usage(); u.Used < 0 || u.Used > u.Limit {
			t.Fatalf("the usage is %+v", u)
		}
	})
}
