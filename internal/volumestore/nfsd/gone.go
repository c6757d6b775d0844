package nfsd

import (
	"context"
	"net"
	"syscall"

	nfs "github.com/willscott/go-nfs"
)

// ServeGone stands in for a volume that has been deleted, until the connection ends. Every file is stale on it.
// A guest that is only refused a connection would try again for ever, and its processes would hang.
func ServeGone(raw net.Conn) {
	c := newConn(context.Background(), new(Export), raw)
	defer c.wait()
	for err := c.readIntroduction(); err == nil; {
		var call *call
		if call, err = c.next(); err != nil || call.procedure == otherProgram {
			return
		}
		if call.begin(); call.procedure != nfs.NFSProcedureNull {
			call.fail(syscall.ESTALE)
		}
		err = c.send(call.reply.Bytes())
	}
}
