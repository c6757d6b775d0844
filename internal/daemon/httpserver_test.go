package daemon

import (
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"agentenv/internal/testkit/fakeclock"
)

// pipes is a listener that is given its connections.
type pipes struct {
	conns chan net.Conn
	once  sync.Once
}

func (p *pipes) Accept() (net.Conn, error) {
	if conn := <-p.conns; conn != nil {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (p *pipes) Close() error   { p.once.Do(func() { close(p.conns) }); return nil }
func (p *pipes) Addr() net.Addr { return new(net.UnixAddr) }

func TestAConnectionAcceptedJustBeforeAStopGetsItsAnswer(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		l, server := &pipes{conns: make(chan net.Conn)}, newHTTPServer(http.NotFoundHandler())
		server.start(l, make(chan error, 1))
		dial := func() net.Conn {
			near, far := net.Pipe()
			l.conns <- far
			return near
		}
		late, silent := dial(), dial()
		defer silent.Close()
		var stopping sync.WaitGroup
		stopping.Go(func() {
			stopAccepting(server)
			shutDown(t.Context(), server)
		})
		time.Sleep(requestGrace / 2)
		if _, err := io.WriteString(late, "GET / HTTP/1.1\r\nHost: api\r\n\r\n"); err != nil {
			t.Error(err)
		}
		if answer, err := io.ReadAll(late); !strings.HasPrefix(string(answer), "HTTP/1.1 404") {
			t.Errorf("the answer is %q: %v", answer, err)
		}
		stopping.Wait() // although one connection never says anything
	})
}
