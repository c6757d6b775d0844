package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	sd "github.com/coreos/go-systemd/v22/daemon"

	"agentenv/internal/journal"
	"agentenv/internal/localrpc"
	"agentenv/internal/settings"
)

const (
	// streamGrace is how long traffic gets at shutdown. Streams never finish, and their clients can connect again.
	streamGrace = 2 * time.Second
	// controlGrace is how long a control request gets, which is as long as the SDKs wait.
	controlGrace = time.Minute
)

// ServeOptions are the flags that override the settings of the API service.
type ServeOptions struct {
	Listen       string
	InsecureHTTP bool
}

// Serve runs the API service until ctx ends. It takes systemd's sockets before it calls load,
// so that it can tell the clients who wait there about bad settings.
func Serve(ctx context.Context, load func() (*settings.Settings, error), o ServeOptions) error {
	sockets, err := passedSockets()
	if err != nil {
		return err
	}
	s, err := openOn(ctx, &sockets, load, o)
	if err != nil {
		sockets.refuse(ctx, err)
		return err
	}
	s.listen = sockets.public[0].Addr().String()
	s.announce(ctx)
	return s.serve(ctx, sockets, func() {
		Notify(sd.SdNotifyReady)
		go feedWatchdog(ctx, s.settings)
	})
}

func openOn(ctx context.Context, sockets *sockets, load func() (*settings.Settings, error), o ServeOptions) (*server, error) {
	config, err := load()
	if err != nil {
		return nil, err
	}
	config.Listen = cmp.Or(o.Listen, config.Listen)
	if err := sockets.complete(ctx, config, o.Listen != "" || config.Has("listen")); err != nil {
		return nil, err
	}
	config.InsecureHTTP = config.InsecureHTTP || o.InsecureHTTP
	if err := sockets.secure(config); err != nil {
		return nil, err
	}
	return openServer(ctx, config, sockets.admin != nil)
}

// StartLocal starts an API service in this process that answers only on the local socket.
func StartLocal(ctx context.Context, config *settings.Settings) (stop func() error, err error) {
	s, err := openServer(ctx, config, false)
	if err != nil {
		return nil, err
	}
	serving, cancel := context.WithCancel(context.Background())
	ready, ended := make(chan struct{}), make(chan error, 1)
	go func() { ended <- s.serve(serving, sockets{}, func() { close(ready) }) }()
	select {
	case <-ready:
		return func() error { cancel(); return <-ended }, nil
	case err := <-ended:
		cancel()
		return nil, err
	}
}

func (s *server) announce(ctx context.Context) {
	identity, err := s.pool.Probe(ctx)
	slog.Info("serving", "address", s.listen, "vmm", identity.VMM, "version", identity.Version, "supervisor", s.supervisor.Name())
	switch {
	case err != nil:
		slog.Warn("no sandbox can start yet", "error", err)
	case !s.node.Kernels.Installed():
		slog.Warn("no sandbox can start yet: run agentenv setup")
	}
	if s.Firecracker == "" {
		slog.Warn(EmulationWarning, "no_kvm", s.NoKVM)
	}
	if len(s.Resolvers) == 0 {
		slog.Warn(NoDNSWarning)
	}
}

// serve answers until ctx ends, then closes the server.
func (s *server) serve(ctx context.Context, sockets sockets, ready func()) (err error) {
	if sockets.admin == nil {
		if sockets.admin, err = localrpc.Listen(s.settings.Socket(AdminRole)); err != nil {
			s.close()
			return err
		}
	}
	api := s.node.API(newMonitor(s), slog.New(journal.NewHandler(slog.LevelInfo)))
	admin, public := newHTTPServer(withAbout(s.settings, api.Admin())), newHTTPServer(api.Public())
	failed, servers := sockets.serve(admin, public), []*httpServer{public, admin}
	if s.peers != nil {
		peers := newHTTPServer(api.Peers())
		peers.MaxHeaderBytes += 4 << 10 // for what a gateway adds
		peers.start(s.peers, failed)
		servers = append(servers, peers)
	}
	ready()
	select {
	case <-ctx.Done():
	case err = <-failed:
		err = fmt.Errorf("accept connections: %w", err)
	}

	stopAccepting(servers...)
	finishing, cancel := context.WithTimeout(context.Background(), controlGrace)
	defer cancel()
	time.AfterFunc(streamGrace, func() {
		<-api.Settled()
		time.AfterFunc(streamGrace/10, cancel) // the last answers are still being sent
	})
	shutDown(finishing, servers...)
	// Without systemd nothing would bring the server back, or enforce deadlines meanwhile.
	if !s.Systemd {
		err = errors.Join(err, s.node.Bulk.PauseAll(context.Background()))
		uploading, cancel := context.WithTimeout(context.Background(), controlGrace)
		defer cancel()
		s.node.finishUploads(uploading)
	}
	s.close()
	return err
}
