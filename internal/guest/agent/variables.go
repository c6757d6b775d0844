package agent

import (
	"encoding/json"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
)

// serveVariables answers on guest.VariablesSocket.
func (a *agent) serveVariables() error {
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: guest.VariablesSocket})
	if err != nil {
		return err
	}
	go func() {
		for {
			if conn, err := l.AcceptUnix(); err == nil {
				go a.tellVariables(conn)
			} else {
				time.Sleep(time.Second) // out of descriptors
			}
		}
	}()
	return nil
}

func (a *agent) tellVariables(conn *net.UnixConn) {
	defer conn.Close()
	var peer *unix.Ucred
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { peer, _ = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	}
	if owner, err := a.account(defaultUser); peer != nil && (peer.Uid == 0 || err == nil && int(peer.Uid) == owner.uid) {
		_, env := a.defaults()
		_ = conn.SetWriteDeadline(time.Now().Add(time.Minute))
		_ = json.NewEncoder(conn).Encode(env) // its reader notices
	}
}
