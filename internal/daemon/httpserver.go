package daemon

import (
	"context"
	"log"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"agentenv/httpapi"
)

// requestGrace is how long a connection that was accepted just before a stop gets to send its request.
const requestGrace = 2 * time.Second

// httpServer can leave its sockets to a successor without losing a request.
type httpServer struct {
	http.Server
	listeners []net.Listener
	accepting sync.WaitGroup
	// unheard has the open connections on which no request has been handled yet.
	unheard sync.Map
}

type connKey struct{}

func newHTTPServer(h http.Handler) *httpServer {
	s := new(httpServer)
	s.Server = http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			s.unheard.Delete(r.Context().Value(connKey{}))
			h.ServeHTTP(w, r)
		}),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			s.unheard.Store(conn, nil)
			return context.WithValue(httpapi.WithConnection(ctx, conn), connKey{}, conn)
		},
		ConnState: func(conn net.Conn, state http.ConnState) {
			if state == http.StateClosed {
				s.unheard.Delete(conn)
			}
		},
		ReadHeaderTimeout: 30 * time.Second, MaxHeaderBytes: 64 << 10,
		// One upload that its guest does not read must leave room for the connection's other streams.
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: 1000, MaxReceiveBufferPerStream: 256 << 10, MaxReceiveBufferPerConnection: 4<<20 - 1, MaxReadFrameSize: 64 << 10,
			SendPingTimeout: 2 * time.Minute, WriteByteTimeout: 10 * time.Minute,
		},
		// Longer than the SDKs keep an idle connection, so that they never write to one that we have closed.
		IdleTimeout: 620 * time.Second,
		ErrorLog:    log.New(serverErrors{}, "", 0),
	}
	return s
}

// start answers on a listener, and sends why that ended to failed.
func (s *httpServer) start(l net.Listener, failed chan<- error) {
	s.listeners = append(s.listeners, l)
	s.accepting.Go(func() { failed <- s.Serve(l) })
}

// stopAccepting returns once each accepted connection has had a request handled, or its time for one.
// It must come before Shutdown, which hangs up on every request that it has not read yet.
func stopAccepting(servers ...*httpServer) {
	for _, s := range servers {
		for _, l := range s.listeners {
			_ = l.Close()
		}
	}
	deadline := time.Now().Add(requestGrace)
	for _, s := range servers {
		s.accepting.Wait()
		for conn := range s.unheard.Range {
			for _, waiting := s.unheard.Load(conn); waiting && time.Now().Before(deadline); _, waiting = s.unheard.Load(conn) {
				time.Sleep(5 * time.Millisecond)
			}
		}
	}
}

// shutDown lets the requests under way finish until ctx ends.
func shutDown(ctx context.Context, servers ...*httpServer) {
	var wg sync.WaitGroup
	for _, s := range servers {
		wg.Go(func() {
			if s.Shutdown(ctx) != nil {
				_ = s.Close()
			}
		})
	}
	wg.Wait()
}

// serverErrors keeps what any stranger can cause, such as a failed handshake, out of the usual log.
type serverErrors struct{}

func (serverErrors) Write(p []byte) (int, error) {
	text, level := strings.TrimSpace(string(p)), slog.LevelDebug
	if strings.Contains(text, "panic") || strings.Contains(text, "Accept error") {
		level = slog.LevelWarn
	}
	slog.Log(context.Background(), level, text)
	return len(p), nil
}
