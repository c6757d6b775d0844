package agent

import (
	"context"
	"io"
	"net"
	"net/http"

	"agentenv/internal/guest"
)

// tunnel joins the host's connection to a service that listens only on the guest's loopback.
func (a *agent) tunnel(w http.ResponseWriter, r *http.Request) {
	var service net.Conn
	var err error
	for _, loopback := range []string{"127.0.0.1", "::1"} {
		if service, err = new(net.Dialer).DialContext(r.Context(), "tcp", net.JoinHostPort(loopback, r.URL.Query().Get("port"))); err == nil {
			break
		}
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	}
	a.relay(w, r, service)
}

// relay answers a request with TunnelOpen, and then joins its connection to one inside the guest.
func (a *agent) relay(w http.ResponseWriter, r *http.Request, service net.Conn) {
	defer service.Close()
	host, _, err := http.NewResponseController(w).Hijack() // the host sends nothing until it has the answer
	if err != nil {
		return
	}
	defer a.peers.changed(host, http.StateClosed)
	defer host.Close()
	defer context.AfterFunc(r.Context(), func() { reset(service) })() // after a restore
	if _, err := io.WriteString(host, guest.TunnelOpen); err != nil {
		return
	}
	done := make(chan struct{})
	go func() { defer close(done); pass(service, host) }()
	pass(host, service)
	<-done
}

// pass copies one direction. An orderly end is passed on as one, and a failure ends both directions.
func pass(to, from net.Conn) {
	if _, err := io.Copy(to, from); err != nil {
		reset(to)
		reset(from)
	} else if tcp, ok := to.(*net.TCPConn); ok {
		_ = tcp.CloseWrite()
	}
}
