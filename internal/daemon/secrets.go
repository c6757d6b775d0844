package daemon

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"strings"
	"sync"

	"agentenv/internal/certs"
	"agentenv/internal/egress"
	"agentenv/internal/localrpc"
	"agentenv/internal/secrets"
	"agentenv/internal/service"
	"agentenv/internal/settings"
)

// systemRoots is the list of CAs on Debian and Ubuntu.
const systemRoots = "/etc/ssl/certs/ca-certificates.crt"

// MasterKeys says where a host has the keys of its secrets.
func MasterKeys(s *settings.Settings) secrets.MasterKeys {
	return secrets.MasterKeys{File: s.Secrets.KeyFile, OwnFile: s.Data(secrets.OwnKeyFile), InCluster: s.Cluster.Etcd != nil}
}

func issuerOf(s *settings.Settings) string {
	_, port, _ := net.SplitHostPort(s.Listen)
	derived := "http://localhost:" + port
	if s.TLS.Domain != "" {
		derived = strings.TrimSuffix("https://api."+s.TLS.Domain+":"+port, ":443")
	}
	return cmp.Or(strings.TrimSuffix(s.Secrets.Issuer, "/"), derived)
}

func (n *Node) openSecrets(context.Context) error {
	vault, err := secrets.OpenVault(sharedTable(n, secrets.KeyringTable(n.DB)), MasterKeys(n.Settings))
	if err != nil {
		return err
	}
	store, err := secrets.Open(sharedTable(n, secrets.Table(n.DB)), vault)
	n.Exits = &service.Exits{
		Secrets: store, Vault: vault, Teams: n.Teams, Broker: n.Broker, Issuer: issuerOf(n.Settings), CheckReachable: n.CheckReachable, Refresh: func() {},
		PublicRoots: func() string {
			roots, _ := os.ReadFile(systemRoots) // without them, the guest is no worse off than before
			return string(roots)
		},
	}
	if c := n.cluster; c != nil { // while etcd is away, the values that are known go on being used
		n.Exits.Refresh = func() { _ = c.session.Refresh() }
	}
	return err
}

func (n *Node) resealKeyrings() {
	if err := n.Exits.Vault.Reseal(); err != nil {
		slog.Error("secrets and header rules may not work on this host", "error", err)
	}
}

// upstreamRoots returns the CAs that the hosts of header rules may have beside the system's. The server's own is one, so that a sandbox can call another.
func upstreamRoots(s *settings.Settings) (roots []byte, err error) {
	if file := s.Secrets.UpstreamCAFile; file != "" {
		if roots, err = os.ReadFile(file); err != nil {
			return nil, fmt.Errorf("read secrets.upstream_ca_file: %w", err)
		}
		if !x509.NewCertPool().AppendCertsFromPEM(roots) {
			return nil, errors.New("secrets.upstream_ca_file has no certificate in PEM")
		}
	}
	if s.TLS.Domain == "" || s.TLS.CertFile != "" {
		return roots, nil
	}
	own, err := certs.LocalCA(s.Data(TLSDir), s.TLS.Domain)
	if errors.Is(err, fs.ErrNotExist) { // this server has no public socket
		err = nil
	}
	return append(append(roots, '\n'), own...), err
}

func (s *server) openBroker(context.Context) error {
	roots, err := upstreamRoots(s.settings)
	if err != nil {
		return err
	}
	s.adapters.Broker = &egress.Broker{Dial: unixDialer(s.settings.Socket(EgressRole)), Roots: string(roots)}
	l, err := localrpc.Listen(s.settings.Socket(brokerRole))
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := localrpc.Serve(ctx, l, s.adapters.Broker.Handler()); err != nil && ctx.Err() == nil {
			slog.Error("the broker has ended, so requests under header rules fail", "error", err)
		}
	})
	s.onClose(func() { cancel(); serving.Wait() })
	return os.Chmod(s.settings.Socket(brokerRole), 0o666)
}
