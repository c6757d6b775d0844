package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/localrpc"
)

const (
	// streamGrace is how long traffic gets at shutdown. Streams never finish, and their clients can connect again.
	streamGrace = 2 * time.Second
	// controlGrace is how long a control request gets, which is as long as the SDKs wait.
	controlGrace = time.Minute
)

func (a *app) serveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "serve", Short: "Run the API server", Args: cobra.NoArgs, PersistentPreRun: noSettings,
		Long: "Run the API server, on the sockets that systemd passes or else on --listen.\n" +
			"When it is told to stop, it leaves sandboxes running under systemd, and pauses them where there is no systemd.",
	}
	listen := cmd.Flags().String("listen", "", "`address` and port to listen on, in place of the setting")
	insecure := cmd.Flags().Bool("insecure-http", false, "allow plain HTTP on an address other than loopback")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx := cmd.Context()
		sockets, err := passedSockets()
		if err != nil {
			return err
		}
		s, err := a.openOn(ctx, &sockets, *listen, *insecure)
		if err != nil {
			sockets.refuse(ctx, err)
			return err
		}
		s.listen = sockets.public[0].Addr().String()
		s.announce(ctx)
		return s.serve(ctx, sockets, func() {
			notify(daemon.SdNotifyReady)
			go a.feedWatchdog(ctx)
		})
	}
	return cmd
}

func (a *app) openOn(ctx context.Context, sockets *sockets, listen string, insecure bool) (*server, error) {
	if err := a.loadSettings(nil, nil); err != nil {
		return nil, err
	}
	a.settings.Listen = cmp.Or(listen, a.settings.Listen)
	if err := sockets.complete(ctx, &a.settings, listen != "" || a.settings.Has("listen")); err != nil {
		return nil, err
	}
	a.settings.InsecureHTTP = a.settings.InsecureHTTP || insecure
	if err := sockets.secure(&a.settings); err != nil {
		return nil, err
	}
	return openServer(ctx, &a.settings, sockets.admin != nil)
}

// feedWatchdog tells systemd that the server lives each time that it has answered a real request.
func (a *app) feedWatchdog(ctx context.Context) {
	limit, _ := daemon.SdWatchdogEnabled(false)
	if limit == 0 {
		return
	}
	for admin := a.admin(); ctx.Err() == nil; time.Sleep(limit / 4) {
		status, err := get[string](ctx, admin, httpapi.AdminAlive)
		if err == nil {
			notify(daemon.SdNotifyWatchdog + "\nSTATUS=" + status)
		} else if ctx.Err() == nil {
			slog.Error("the server does not answer its own request", "error", err)
		}
	}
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

// serve answers until ctx ends, then closes the server.
func (s *server) serve(ctx context.Context, sockets sockets, ready func()) (err error) {
	if sockets.admin == nil {
		if sockets.admin, err = localrpc.Listen(s.settings.Socket(adminRole)); err != nil {
			s.close()
			return err
		}
	}
	api := httpapi.New(s.config)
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
	if !s.systemd {
		err = errors.Join(err, s.config.Sandboxes.PauseAll(context.Background()))
		s.finishUploads()
	}
	s.close()
	return err
}
