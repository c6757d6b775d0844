package cluster

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	etcd "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"agentenv/internal/cluster/mirror"
)

// Files has a node's certificate, for etcd and for other nodes, and the CA of all of those.
// The certificate is read for each new connection, so it can be renewed without a restart.
type Files struct{ CA, Cert, Key string }

func (f Files) pair() (*tls.Certificate, error) {
	pair, err := tls.LoadX509KeyPair(f.Cert, f.Key)
	if err != nil {
		return nil, fmt.Errorf("read cluster.cert_file and cluster.key_file: %w", err)
	}
	return &pair, nil
}

// TLS returns the settings for a node's own connections, and for its port, where each caller must show a certificate from the CA.
func (f Files) TLS() (client, server *tls.Config, err error) {
	pem, err := os.ReadFile(f.CA)
	if err != nil {
		return nil, nil, fmt.Errorf("read cluster.ca_file: %w", err)
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(pem) {
		return nil, nil, errors.New("cluster.ca_file has no certificate in PEM")
	}
	client = &tls.Config{
		RootCAs: roots, MinVersion: tls.VersionTLS12,
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return f.pair() },
	}
	server = &tls.Config{
		ClientCAs: roots, ClientAuth: tls.RequireAndVerifyClientCert, MinVersion: tls.VersionTLS13,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return f.pair() },
	}
	_, err = f.pair()
	return client, server, err
}

// DialEtcd returns a client at once, and connects in the background.
func DialEtcd(endpoints []string, config *tls.Config) (*etcd.Client, error) {
	// A node must be back within its lease, so the wait between tries stays short.
	retry := grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
		MinConnectTimeout: 3 * time.Second,
	})
	client, err := etcd.New(etcd.Config{
		Endpoints: endpoints, TLS: config, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{retry},
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: mirror.CallLimit,
	})
	if err != nil {
		return nil, fmt.Errorf("cluster.etcd: %w", err)
	}
	return client, nil
}

// PeerDialer returns the function that connects to other nodes.
func PeerDialer(config *tls.Config) func(ctx context.Context, address string) (net.Conn, error) {
	return func(ctx context.Context, address string) (net.Conn, error) {
		tcp, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		if err != nil {
			return nil, err
		}
		life, _ := ctx.Value(lifeKey{}).(context.Context)
		config := config.Clone()
		config.ServerName, _, _ = net.SplitHostPort(address)
		conn := tls.Client(peerConn{tcp.(*net.TCPConn), life}, config)
		if err := conn.HandshakeContext(ctx); err != nil {
			return nil, errors.Join(err, tcp.Close())
		}
		return conn, nil
	}
}

type lifeKey struct{}

// peerConn drops what it has not sent once its node is lost. Otherwise a request that was given up long ago would arrive when a partition heals.
type peerConn struct {
	*net.TCPConn
	life context.Context
}

func (c peerConn) Close() error {
	if c.life != nil && c.life.Err() != nil {
		_ = c.SetLinger(0)
	}
	return c.TCPConn.Close()
}
