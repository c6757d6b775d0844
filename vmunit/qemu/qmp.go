package qemu

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// monitor is a connection that speaks QMP, QEMU's control protocol.
type monitor struct {
	conn    *net.UnixConn
	replies *json.Decoder
	resumed bool // a RESUME event has been seen
}

type message struct {
	Return json.RawMessage `json:"return"`
	Error  *struct {
		Desc string `json:"desc"`
	} `json:"error"`
	Event    string          `json:"event"`
	Greeting json.RawMessage `json:"QMP"`
}

func dialSocket(ctx context.Context, socket string) (*net.UnixConn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return nil, err
	}
	return conn.(*net.UnixConn), nil
}

// interruptWith makes the connection's I/O fail once ctx ends. stop undoes that, and returns false if it is too late.
func (m *monitor) interruptWith(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = m.conn.SetDeadline(time.Now()) })
}

// handshake waits for QEMU's greeting, skipping any reply that an earlier connection left unread, and enables commands.
func (m *monitor) handshake() error {
	if _, err := m.readUntil(func(msg message) bool { return msg.Greeting != nil }); err != nil {
		return err
	}
	return m.execute("qmp_capabilities", nil, nil)
}

// readUntil reads messages until done accepts one.
func (m *monitor) readUntil(done func(message) bool) (message, error) {
	for {
		var msg message
		if err := m.replies.Decode(&msg); err != nil {
			return msg, err
		}
		m.resumed = m.resumed || msg.Event == "RESUME"
		if done(msg) {
			return msg, nil
		}
	}
}

// execute runs a command, passing file along with it if there is one.
func (m *monitor) execute(command string, args map[string]any, file *os.File) error {
	request, err := json.Marshal(struct {
		Execute   string         `json:"execute"`
		Arguments map[string]any `json:"arguments,omitempty"`
	}{command, args})
	if err != nil {
		return err
	}
	var rights []byte
	if file != nil {
		rights = unix.UnixRights(int(file.Fd()))
	}
	var reply message
	if _, _, err = m.conn.WriteMsgUnix(request, rights, nil); err == nil {
		reply, err = m.readUntil(func(msg message) bool { return msg.Return != nil || msg.Error != nil })
	}
	if err == nil && reply.Error != nil {
		err = errors.New(reply.Error.Desc)
	}
	if err != nil {
		return fmt.Errorf("QEMU's %s: %w", command, err)
	}
	return nil
}
