package daemon

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"time"

	"github.com/coreos/go-systemd/v22/activation"

	"agentenv/httpapi"
	"agentenv/internal/certs"
	"agentenv/internal/settings"
	"agentenv/vmunit"
)

// TLSDir is where the data folder has the server's own CA.
const TLSDir = "tls"

// refusalTime is how long a server that cannot start says so, before systemd tries another.
const refusalTime = 5 * time.Second

// sockets are what a server answers on.
type sockets struct {
	public []net.Listener
	admin  net.Listener // nil unless systemd has passed it
}

// passedSockets must be called before any child is started, which must not inherit them.
func passedSockets() (s sockets, err error) {
	passed, err := activation.Listeners()
	for _, l := range passed {
		switch {
		case l == nil:
			return s, errors.New("systemd passed a socket that is not a listening stream")
		case filepath.Base(l.Addr().String()) == AdminRole+".sock":
			s.admin = l
		default:
			s.public = append(s.public, l)
		}
	}
	return s, err
}

// complete binds the public address unless systemd has, and refuses settings that systemd's sockets would override.
func (s *sockets) complete(ctx context.Context, config *settings.Settings, listenGiven bool) error {
	if s.admin == nil {
		if _, err := vmunit.ListenerPID(ctx, config.Socket(AdminRole)); err == nil {
			return fmt.Errorf("another agentenv server, or agentenv.socket, is listening at %s", config.Socket(AdminRole))
		}
	} else if s.admin.Addr().String() != config.Socket(AdminRole) || config.Supervisor == "plain" {
		return fmt.Errorf("under agentenv.socket, run_dir must be %s, and supervisor cannot be plain", filepath.Dir(s.admin.Addr().String()))
	}
	if s.public == nil {
		l, err := new(net.ListenConfig).Listen(ctx, "tcp", config.Listen)
		if err == nil {
			s.public = []net.Listener{l}
		}
		return err
	}
	if !listenGiven {
		return nil
	}
	wanted, err := net.ResolveTCPAddr("tcp", config.Listen)
	if err == nil && !slices.ContainsFunc(s.public, func(l net.Listener) bool { return sameAddress(l.Addr(), wanted) }) {
		err = fmt.Errorf("listen is %s, and systemd listens on %s; %s", config.Listen, s.public[0].Addr(), reloadAdvice)
	}
	return err
}

func sameAddress(have net.Addr, want *net.TCPAddr) bool {
	tcp, ok := have.(*net.TCPAddr)
	return ok && tcp.Port == want.Port && (tcp.IP.Equal(want.IP) || want.IP == nil && tcp.IP.IsUnspecified())
}

// secure bounds the public sockets' connections, and puts TLS on them or else sees that they may do without.
func (s *sockets) secure(config *settings.Settings) (err error) {
	var source certs.Source
	if t := config.TLS; t.CertFile != "" {
		source, err = certs.FromFiles(t.Domain, t.CertFile, t.KeyFile)
	} else if t.Domain != "" {
		if err = makeFolders(config); err == nil {
			source, err = certs.FromLocalCA(config.Data(TLSDir), t.Domain)
		}
	}
	if err != nil {
		return err
	}
	limiter := &httpapi.ConnLimiter{Max: config.Limits.MaxConnections}
	for i, l := range s.public {
		s.public[i] = limiter.Limit(l)
		if source != nil {
			s.public[i] = tls.NewListener(s.public[i], &tls.Config{GetCertificate: source, NextProtos: []string{"h2", "http/1.1"}, MinVersion: tls.VersionTLS12})
		} else if tcp, ok := l.Addr().(*net.TCPAddr); ok && !tcp.IP.IsLoopback() && !config.InsecureHTTP {
			return fmt.Errorf("on %s keys would cross the network in the clear; set tls.domain, or else insecure_http = true", tcp)
		}
	}
	return nil
}

// refuse answers the requests that wait in systemd's sockets, which would otherwise hang. Only root is told the cause.
func (s *sockets) refuse(ctx context.Context, cause error) {
	if s.admin == nil {
		return
	}
	Notify("STATUS=Cannot start: " + cause.Error())
	admin, public := newHTTPServer(httpapi.Refusing(cause.Error())), newHTTPServer(httpapi.Refusing("journalctl -u agentenv on its host says why"))
	s.serve(admin, public)
	select {
	case <-ctx.Done():
	case <-time.After(refusalTime):
	}
	stopAccepting(admin, public)
	finishing, cancel := context.WithTimeout(context.Background(), streamGrace)
	defer cancel()
	shutDown(finishing, admin, public)
}

// serve starts answering. The result reports a socket that fails.
func (s *sockets) serve(admin, public *httpServer) chan error {
	failed := make(chan error, len(s.public)+2)
	admin.start(s.admin, failed)
	for _, l := range s.public {
		public.start(l, failed)
	}
	return failed
}
