// Package nfsd serves one volume over NFS version 3, to clients that may be hostile.
//
// go-nfs runs each connection, and answers the mount protocol and the calls that read one file (library.go). It cannot be
// given the others (procedures.go): it tells a filesystem nothing of the caller, grants every ACCESS, has no exclusive CREATE
// or LINK, does nothing on COMMIT, and reads a whole folder for each page of a listing. It has no way to replace a
// procedure either, so conn takes those calls out of the stream before the library sees them.
package nfsd

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"io"
	"log/slog"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/google/uuid"
	"golang.org/x/time/rate"

	"agentenv/internal/volumestore/tree"
)

const (
	// maxClientConns leaves room for a sandbox to have all of its mounts on one volume, and to reconnect each.
	maxClientConns = 32
	maxConns       = 4096
	// introduction cannot start a call, whose first bit is set.
	introduction  = "AENV"
	maxClientName = 256
)

// Export is a volume and its connections.
type Export struct {
	id     uuid.UUID
	volume *tree.Volume
	// complaints keeps a guest from filling the log.
	complaints rate.Sometimes

	mu      sync.Mutex
	clients map[string][]*conn
	open    int
}

// NewExport returns the export "/" + id.
func NewExport(id uuid.UUID, volume *tree.Volume) *Export {
	return &Export{id: id, volume: volume, clients: map[string][]*conn{}, complaints: rate.Sometimes{Interval: 10 * time.Second}}
}

// Introduce names the client of a new connection. Only a client that has a name is recognised when it repeats a call on another one.
func Introduce(w io.Writer, client string) error {
	_, err := w.Write(append(binary.BigEndian.AppendUint32([]byte(introduction), uint32(len(client))), client...))
	return err
}

func (c *conn) readIntroduction() error {
	c.client = rand.Text()
	if start, err := c.in.Peek(len(introduction)); err != nil || string(start) != introduction {
		return err
	}
	var head struct{ Mark, Length uint32 }
	if err := binary.Read(c.in, binary.BigEndian, &head); err != nil {
		return err
	}
	if head.Length > maxClientName {
		return errMalformed
	}
	name := make([]byte, head.Length)
	_, err := io.ReadFull(c.in, name)
	c.client = string(name)
	return err
}

// Serve answers the calls on a connection until it or ctx ends, and closes it.
func (e *Export) Serve(ctx context.Context, raw net.Conn) {
	c := newConn(ctx, e, raw)
	defer c.wait()
	if c.readIntroduction() != nil || !e.enter(c) {
		return
	}
	defer e.leave(c)
	serveWithLibrary(c)
}

// enter counts a connection. A client's oldest gives way, since that is the one whose end may have gone unnoticed.
func (e *Export) enter(c *conn) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.open >= maxConns {
		return false
	}
	e.clients[c.client] = append(e.clients[c.client], c)
	own := e.clients[c.client]
	for _, old := range own[:max(0, len(own)-maxClientConns)] {
		old.end()
	}
	e.open++
	return true
}

func (e *Export) leave(c *conn) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.open--
	e.clients[c.client] = slices.DeleteFunc(e.clients[c.client], func(other *conn) bool { return other == c })
	if len(e.clients[c.client]) == 0 {
		delete(e.clients, c.client)
	}
}

// handle names an inode. It has the volume's ID, since a guest from a snapshot can find another volume behind the same port.
func (e *Export) handle(number uint64) []byte {
	return binary.BigEndian.AppendUint64(slices.Clone(e.id[:]), number)
}

// number returns the inode that a handle names, or else 0, which the volume takes for a stale one.
func (e *Export) number(handle []byte) uint64 {
	if len(handle) != len(e.id)+8 || uuid.UUID(handle) != e.id {
		return 0
	}
	return binary.BigEndian.Uint64(handle[len(e.id):])
}

// complain logs a failure that is the host's and not the guest's.
func (e *Export) complain(err error) {
	if _, plain := errors.AsType[syscall.Errno](err); !plain {
		e.complaints.Do(func() { slog.Warn("a call to a volume failed", "volume", e.id, "error", err) })
	}
}
