package network

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"strings"
)

// maxSniffed bounds what is read of a connection to find whom it is for.
const maxSniffed = 32 << 10

// peek returns the name that hostOf finds, and the bytes that it has read for that.
func peek(conn io.Reader, hostOf func(io.Reader) string) (name string, read []byte) {
	var seen bytes.Buffer
	name = hostOf(io.TeeReader(io.LimitReader(conn, maxSniffed), &seen))
	return name, seen.Bytes()
}

func hostOfRequest(r io.Reader) string {
	req, err := http.ReadRequest(bufio.NewReader(r))
	if err != nil {
		return ""
	}
	name, _, _ := strings.Cut(req.Host, ":")
	return name
}

// readOnlyConn lets the TLS library read a hello, and keeps its answer from the guest.
type readOnlyConn struct {
	net.Conn
	r io.Reader
}

func (m readOnlyConn) Read(p []byte) (int, error) { return m.r.Read(p) }
func (readOnlyConn) Write([]byte) (int, error)    { return 0, io.ErrClosedPipe }

func hostOfHello(r io.Reader) (name string) {
	_ = tls.Server(readOnlyConn{r: r}, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		name = hello.ServerName
		return nil, io.EOF
	}}).HandshakeContext(context.Background()) // the reader has the deadline
	return name
}
