// Package agent is PID 1 of every guest: init, the capture and restore handshake, and envd's protocol.
// It holds no secret, since guests are untrusted and get cloned. The host's proxy checks every token.
package agent

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
)

type agent struct {
	network   network
	peers     peers
	freezer   *freezer
	processes *processTable
	activity  activity
	random    int // /dev/urandom, opened before the sandbox's root can replace it

	mu   sync.Mutex
	root *guest.Root // nil until an image is mounted
	env  map[string]string
}

// Run boots the guest and serves for as long as the VM lives.
func Run() error {
	network, err := boot()
	if err != nil {
		return fmt.Errorf("boot: %w", err)
	}
	a := &agent{network: network, freezer: newFreezer(), env: map[string]string{}}
	if a.random, err = unix.Open("/dev/urandom", unix.O_RDONLY|unix.O_CLOEXEC, 0); err != nil {
		return err
	}
	a.processes = newProcessTable(a.freezer, &a.activity)
	a.peers.open = map[net.Conn]context.CancelFunc{}

	if err := a.serveVariables(); err != nil {
		return err
	}
	failed := make(chan error)
	// The control port comes last: when it answers, all is ready.
	for _, service := range []struct {
		port    int
		handler http.Handler
	}{{guest.EnvdPort, a.envdHandler()}, {guest.ControlPort, a.controlHandler()}} {
		// No keep-alive probes: the host is next door, and an idle guest should stay idle.
		config := net.ListenConfig{KeepAlive: -1}
		config.SetMultipathTCP(false)
		l, err := config.Listen(context.Background(), "tcp4", netip.AddrPortFrom(network.address.Addr(), uint16(service.port)).String())
		if err != nil {
			return err
		}
		server := &http.Server{Handler: service.handler, ConnContext: a.peers.add, ConnState: a.peers.changed}
		go func() { failed <- server.Serve(hostOnly{l, network.gateway}) }()
	}
	return <-failed
}

func (a *agent) envdHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /health", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) })
	mux.HandleFunc("GET /envs", func(w http.ResponseWriter, _ *http.Request) {
		_, env := a.defaults()
		writeJSON(w, http.StatusOK, env)
	})
	mux.HandleFunc("GET /files", restHandler(a.download))
	mux.HandleFunc("POST /files", restHandler(a.upload))
	mux.HandleFunc("GET "+envd.Archive, restHandler(a.sendArchive))
	mux.HandleFunc("POST "+envd.Archive, restHandler(a.receiveArchive))
	a.serveProcesses(mux)
	a.serveFilesystem(mux)
	return mux
}

// defaults returns the image's settings and a copy of the sandbox's variables.
func (a *agent) defaults() (guest.Root, map[string]string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	var root guest.Root
	if a.root != nil {
		root = *a.root
	}
	return root, maps.Clone(a.env)
}

func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	if err := json.NewEncoder(w).Encode(body); err != nil {
		log.Printf("answer: %v", err)
	}
}
