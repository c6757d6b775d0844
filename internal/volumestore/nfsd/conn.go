package nfsd

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime/debug"
	"sync"

	"agentenv/internal/volumestore/tree"
)

const (
	// maxTransfer is the most that one call reads or writes. Together with maxCalls it bounds a connection's memory.
	maxTransfer = 256 << 10
	maxRecord   = maxTransfer + 4<<10
	maxCalls    = 8
	// lastFragment is set in the length before each record. Linux sends no record in several parts.
	lastFragment = 1 << 31
)

var errMalformed = errors.New("malformed call")

// conn is a client's connection as the library sees it: without the calls that are answered here.
type conn struct {
	net.Conn
	*Export
	in     *bufio.Reader
	client string
	ctx    context.Context
	end    context.CancelFunc

	// turns has an element for each call under way here.
	turns   chan struct{}
	running sync.WaitGroup
	sending sync.Mutex

	// toLibrary is what the library has yet to read of a call, and fromLibrary what it has written of a reply.
	toLibrary, fromLibrary []byte
	lent                   lentCalls
}

func newConn(ctx context.Context, e *Export, raw net.Conn) *conn {
	c := &conn{Conn: raw, Export: e, in: bufio.NewReader(raw), turns: make(chan struct{}, maxCalls), lent: lentCalls{files: map[uint32]*file{}}}
	c.ctx, c.end = context.WithCancel(ctx)
	c.running.Go(func() {
		<-c.ctx.Done()
		_ = raw.Close()
	})
	return c
}

func (c *conn) Close() error {
	c.end()
	return nil
}

func (c *conn) wait() {
	c.end()
	c.running.Wait()
}

// next reads a call. Its record includes the four bytes of its length.
func (c *conn) next() (*call, error) {
	start, err := c.in.Peek(4)
	if err != nil {
		return nil, err
	}
	length := binary.BigEndian.Uint32(start) ^ lastFragment
	if length > maxRecord {
		return nil, errMalformed
	}
	record := make([]byte, 4+length)
	if _, err := io.ReadFull(c.in, record); err != nil {
		return nil, err
	}
	return c.parse(record)
}

// Read gives the library its next call, and meanwhile starts those that are not for it.
func (c *conn) Read(p []byte) (n int, err error) {
	defer c.survive(&err)
	for len(c.toLibrary) == 0 {
		call, err := c.next()
		if err != nil {
			return 0, err
		}
		answer := procedures[call.procedure]
		if answer == nil {
			if c.toLibrary, err = c.lent.lend(call); err == nil {
				break
			}
			answer = refusal(err)
		}
		select {
		case c.turns <- struct{}{}:
			c.running.Go(func() { c.run(call, answer) })
		case <-c.ctx.Done():
			return 0, net.ErrClosed
		}
	}
	n = copy(p, c.toLibrary)
	c.toLibrary = c.toLibrary[n:]
	return n, nil
}

func refusal(err error) func(*call) error { return func(*call) error { return err } }

// survive ends the connection after a panic. The client will repeat its call, which must not end the service for everyone each time.
func (c *conn) survive(err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		c.complain(*err)
		c.end()
	}
}

func (c *conn) run(call *call, answer func(*call) error) {
	defer func() { <-c.turns }()
	defer c.survive(new(error))
	call.begin()
	if err := answer(call); err != nil {
		call.fail(err)
	}
	_ = c.send(call.reply.Bytes()) // a failure ends the connection
}

// Write takes the library's replies, and sends each when it is whole.
func (c *conn) Write(p []byte) (_ int, err error) {
	defer c.survive(&err)
	c.fromLibrary = append(c.fromLibrary, p...)
	for len(c.fromLibrary) >= 4 {
		end := 4 + int(binary.BigEndian.Uint32(c.fromLibrary)^lastFragment)
		if len(c.fromLibrary) < end {
			break
		}
		if err := c.send(c.lent.takeBack(c.fromLibrary[:end])); err != nil {
			return 0, err
		}
		c.fromLibrary = c.fromLibrary[:copy(c.fromLibrary, c.fromLibrary[end:])]
	}
	return len(p), nil
}

// send fills in the first four bytes of a reply with its length.
func (c *conn) send(reply []byte) error {
	binary.BigEndian.PutUint32(reply, uint32(len(reply)-4)|lastFragment)
	c.sending.Lock()
	defer c.sending.Unlock()
	_, err := c.Conn.Write(reply)
	if err != nil {
		c.end()
	}
	return err
}

// once returns the caller of a call that must not take effect twice. A repeat has the same bytes, its number among them.
func (c *call) once() tree.Caller {
	who := c.who
	sum := sha256.Sum256(append([]byte(c.client+"\x00"), c.record...))
	who.Request = tree.Digest(sum[:])
	return who
}
