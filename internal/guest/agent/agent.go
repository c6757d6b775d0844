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
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
)

type agent struct {
	kernel
	peers      peers
	freezer    *freezer
	processes  *processTable
	activity   activity
	init       initRunner
	cache      idleCache
	freeBlocks freeBlocks
	trust      trustStore
	// disk is nil until an image is mounted.
	disk    atomic.Pointer[drive]
	volumes *volumes
	// procMount is where the agent's own /proc is.
	procMount atomic.Pointer[string]
	// These change the kernel's clock and its random generator. Tests replace them.
	setClock func(unixNano int64) error
	reseed   func(entropy []byte) error

	mu   sync.Mutex
	root *guest.Root // nil until an image is mounted
	env  map[string]string
}

func newAgent(k kernel, reseed func([]byte) error) *agent {
	a := &agent{kernel: k, freezer: newFreezer(k.cgroup), volumes: newVolumes(k), setClock: setClock, reseed: reseed, env: map[string]string{}}
	a.processes = newProcessTable(k.cgroup, a.freezer, &a.activity)
	a.cache.cgroup = k.topCgroup
	a.init = initRunner{agent: a, known: make(chan struct{})}
	a.procMount.Store(new("/proc"))
	a.peers.open = map[net.Conn]context.CancelFunc{}
	return a
}

// Run boots the guest and serves for as long as the VM lives.
func Run() error {
	booted, err := boot()
	if err != nil {
		return fmt.Errorf("boot: %w", err)
	}
	// Opened now, since the sandbox's root user could replace the file later.
	random, err := unix.Open("/dev/urandom", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	a := newAgent(booted, func(entropy []byte) error { return reseed(random, entropy) })
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGCHLD)
	go a.processes.reapOn(signals)
	catchSignals()

	if err := a.serveVariables(); err != nil {
		return err
	}
	failed := make(chan error)
	// The control port comes last: when it answers, all is ready.
	for _, service := range []struct {
		port    int
		handler http.Handler
	}{{guest.EnvdPort, a.envdHandler()}, {guest.ControlPort, a.controlHandler()}} {
		// No keep-alive probes: they would wake an idle guest, and the host is the only peer.
		config := net.ListenConfig{KeepAlive: -1}
		config.SetMultipathTCP(false)
		l, err := config.Listen(context.Background(), "tcp4", netip.AddrPortFrom(a.network.address.Addr(), uint16(service.port)).String())
		if err != nil {
			return err
		}
		server := a.peers.newServer(service.handler)
		go func() { failed <- server.Serve(hostOnly{l, a.network.gateway}) }()
	}
	return <-failed
}

// newServer returns a server whose connections are dropped when the guest wakes.
func (p *peers) newServer(h http.Handler) *http.Server {
	return &http.Server{Handler: h, ConnContext: p.add, ConnState: p.changed}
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
	env := a.trust.variablesBeside(root)
	maps.Copy(env, a.env)
	return root, env
}

func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	if err := json.NewEncoder(w).Encode(body); err != nil {
		log.Printf("answer: %v", err)
	}
}
