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
			conn, err := l.AcceptUnix()
			if err != nil {
				time.Sleep(time.Second) // out of descriptors
				continue
			}
			go a.sendVariables(conn)
		}
	}()
	return nil
}

func (a *agent) sendVariables(conn *net.UnixConn) {
	defer conn.Close()
	raw, err := conn.SyscallConn()
	if err != nil {
		return
	}
	var peer *unix.Ucred
	_ = raw.Control(func(fd uintptr) { peer, _ = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if peer == nil || !a.mayReadVariables(int(peer.Uid)) {
		return
	}
	_, env := a.defaults()
	_ = conn.SetWriteDeadline(time.Now().Add(time.Minute))
	_ = json.NewEncoder(conn).Encode(env) // after a failure the reader gets malformed JSON
}

// mayReadVariables is true of root and the default user. The variables may hold secrets that the sandbox's other accounts should not see.
func (a *agent) mayReadVariables(uid int) bool {
	if uid == 0 {
		return true
	}
	owner, err := a.account(defaultUser)
	return err == nil && uid == owner.uid
}
