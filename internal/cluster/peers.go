package cluster

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	"agentenv/internal/localrpc"
)

// Version 1 of the calls between nodes.
const (
	CallAnswer = "/cluster/v1/answer"
	CallCreate = "/cluster/v1/create"
	CallChild  = "/cluster/v1/child"
	CallKill   = "/cluster/v1/kill"
	CallResume = "/cluster/v1/resume"
	CallDrain  = "/cluster/v1/drain"
)

// ErrUnreached means that a request has not been sent, and so can be sent again.
var ErrUnreached = localrpc.Outage("no connection")

// Files has a node's certificate, for etcd and for other nodes, and the CA of all of those. They are read for each new connection.
type Files struct{ CA, Cert, Key string }

func (f Files) pair() (*tls.Certificate, error) {
	pair, err := tls.LoadX509KeyPair(f.Cert, f.Key)
	if err != nil {
		err = fmt.Errorf("read cluster.cert_file and cluster.key_file: %w", err)
	}
	return &pair, err
}

func (f Files) client() (*tls.Config, error) {
	pem, err := os.ReadFile(f.CA)
	if err != nil {
		return nil, fmt.Errorf("read cluster.ca_file: %w", err)
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(pem) {
		return nil, errors.New("cluster.ca_file has no certificate in PEM")
	}
	_, err = f.pair()
	return &tls.Config{
		RootCAs: roots, MinVersion: tls.VersionTLS12,
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return f.pair() },
	}, err
}

// Listen opens the port for other nodes, each of which must show a certificate from the CA.
func (c *Cluster) Listen(ctx context.Context) (net.Listener, error) {
	_, port, _ := net.SplitHostPort(c.Address)
	l, err := new(net.ListenConfig).Listen(ctx, "tcp", ":"+port)
	if err != nil {
		return nil, fmt.Errorf("cluster.address: %w", err)
	}
	return l, nil
}

// ServerTLS is for the connections of Listen.
func (c *Cluster) ServerTLS() *tls.Config {
	return &tls.Config{
		ClientCAs: c.transport.TLSClientConfig.RootCAs, ClientAuth: tls.RequireAndVerifyClientCert, MinVersion: tls.VersionTLS13,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c.TLS.pair() },
	}
}

// newTransport speaks HTTP/1.1, so that one stream that stalls holds up no other, and WebSockets pass.
func newTransport(config *tls.Config) *http.Transport {
	return &http.Transport{
		TLSClientConfig: config, MaxIdleConnsPerHost: 64, IdleConnTimeout: 90 * time.Second, DisableCompression: true,
		DialTLSContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			conn, err := dial(ctx, config.Clone(), address)
			if err != nil {
				return nil, fmt.Errorf("%w: %v", ErrUnreached, err) //nolint:errorlint // its cause must not pass for ours
			}
			return conn, nil
		},
	}
}

func dial(ctx context.Context, config *tls.Config, address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	tcp, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	life, _ := ctx.Value(lifeKey{}).(context.Context)
	config.ServerName, _, _ = net.SplitHostPort(address)
	conn := tls.Client(link{tcp.(*net.TCPConn), life}, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		return nil, errors.Join(err, tcp.Close())
	}
	return conn, nil
}

type lifeKey struct{}

// link drops what it has not sent once its node is lost, or a request that has long been given up would arrive when a partition heals.
type link struct {
	*net.TCPConn
	life context.Context
}

func (l link) Close() error {
	if l.life != nil && l.life.Err() != nil {
		_ = l.SetLinger(0)
	}
	return l.TCPConn.Close()
}

// Transport carries requests to other nodes.
func (c *Cluster) Transport() http.RoundTripper { return c.transport }

// Refusal is another node's answer to a call, in the shape of the API's errors.
type Refusal struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
	Reason  string `json:"error_code,omitempty"`
}

func (r *Refusal) Error() string { return r.Message }

// While returns a context that also ends when the node is lost.
func (n Node) While(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancel(ctx)
	if n.Life == nil {
		return ctx, cancel
	}
	stop := context.AfterFunc(n.Life, cancel)
	return context.WithValue(ctx, lifeKey{}, n.Life), func() { stop(); cancel() }
}

// Failed explains a request to a node that has had no answer.
func (c *Cluster) Failed(n Node, err error) error {
	if errors.Is(err, ErrUnreached) {
		c.Shun(n)
		return fmt.Errorf("the node %s cannot be reached: %w", cmp.Or(n.Name, n.Address), err)
	}
	return localrpc.Outage("the node %s has not answered, and may have acted: %v", cmp.Or(n.Name, n.Address), err)
}

// Call makes one of the calls between nodes. out may be nil.
func (c *Cluster) Call(ctx context.Context, n Node, path string, in, out any) error {
	ctx, cancel := n.While(ctx)
	defer cancel()
	body, err := json.Marshal(in)
	if err != nil {
		return err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+n.Address+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set(NodeHeader, n.ID)
	resp, err := c.transport.RoundTrip(req)
	if err != nil {
		return c.Failed(n, err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		refusal := &Refusal{Code: resp.StatusCode, Message: "the node " + n.Name + " answered " + resp.Status}
		_ = json.NewDecoder(resp.Body).Decode(refusal)
		return refusal
	}
	if out == nil {
		out = new(any)
	}
	if err := json.NewDecoder(resp.Body).Decode(out); err != nil {
		return c.Failed(n, err)
	}
	return nil
}

// NodeHeader has the ID of the node that a call is for, since another can have taken its address.
const NodeHeader = "Agentenv-Node"

// ID is this node's.
func (c *Cluster) ID() string { return c.id }
