package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/coreos/go-systemd/v22/activation"
	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/localrpc"
)

// finishLimit is how long open requests get at shutdown. Streams never finish, and their clients can connect again.
const finishLimit = 2 * time.Second

func (a *app) serveCommand() *cobra.Command {
	var listen string
	cmd := &cobra.Command{
		Use: "serve", Short: "Run the API server", Args: cobra.NoArgs,
		Long: "Run the API server, on the sockets that systemd passes or else on --listen.\n" +
			"When it is told to stop, it leaves sandboxes running under systemd, and pauses them where there is no systemd.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			if listen != "" {
				a.settings.Listen = listen
			}
			// Before any child is started, which must not inherit these.
			listeners, err := publicListeners(cmd.Context(), a.settings.Listen)
			if err != nil {
				return err
			}
			s, err := openServer(cmd.Context(), &a.settings)
			if err != nil {
				return err
			}
			s.listen = listeners[0].Addr().String()
			s.announce(cmd.Context())
			return s.serve(cmd.Context(), listeners, func() {
				_, _ = daemon.SdNotify(false, daemon.SdNotifyReady) // there may be nobody to tell
			})
		},
	}
	cmd.Flags().StringVar(&listen, "listen", "", "`address` and port to listen on, in place of the setting")
	return cmd
}

func publicListeners(ctx context.Context, address string) ([]net.Listener, error) {
	passed, err := activation.Listeners()
	if err != nil {
		return nil, err
	}
	for _, l := range passed {
		if l == nil {
			return nil, errors.New("systemd passed a socket that is not a listening stream")
		}
	}
	if len(passed) > 0 {
		return passed, nil
	}
	l, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	return []net.Listener{l}, err
}

func (s *server) announce(ctx context.Context) {
	identity, err := s.pool.Probe(ctx)
	slog.Info("serving", "address", s.listen, "vmm", identity.VMM, "version", identity.Version, "supervisor", s.supervisor.Name())
	switch {
	case err != nil:
		slog.Warn("no sandbox can start yet", "error", err)
	case !s.config.Launcher.Installed():
		slog.Warn("no sandbox can start yet: run agentenv setup")
	}
	if s.firecracker == "" {
		slog.Warn(emulationWarning, "no_kvm", s.noKVM)
	}
	if len(s.resolvers) == 0 {
		slog.Warn(noDNSWarning)
	}
}

// serve answers on the admin socket and on public until ctx ends, then closes the server.
func (s *server) serve(ctx context.Context, public []net.Listener, ready func()) error {
	admin, err := localrpc.Listen(s.settings.Socket(adminRole))
	if err != nil {
		s.close()
		return err
	}
	api := httpapi.New(s.config)
	adminServer, publicServer := newHTTPServer(api.Admin()), newHTTPServer(api.Public())
	failed := make(chan error, len(public)+1)
	go func() { failed <- adminServer.Serve(admin) }()
	for _, l := range public {
		go func() { failed <- publicServer.Serve(l) }()
	}
	ready()
	select {
	case <-ctx.Done():
	case err = <-failed:
		err = fmt.Errorf("accept connections: %w", err)
	}

	finishing, cancel := context.WithTimeout(context.Background(), finishLimit)
	defer cancel()
	for _, server := range []*http.Server{publicServer, adminServer} {
		if server.Shutdown(finishing) != nil {
			_ = server.Close()
		}
	}
	// Without systemd nothing would bring the server back, or enforce deadlines meanwhile.
	if !s.systemd {
		err = errors.Join(err, s.config.Sandboxes.PauseAll(context.Background()))
	}
	s.close()
	return err
}

func newHTTPServer(h http.Handler) *http.Server {
	return &http.Server{
		Handler: h, ReadHeaderTimeout: 30 * time.Second, MaxHeaderBytes: 256 << 10,
		// Longer than the SDKs keep an idle connection, so that they never write to one that we have closed.
		IdleTimeout: 620 * time.Second,
		ErrorLog:    slog.NewLogLogger(slog.Default().Handler(), slog.LevelWarn),
	}
}
