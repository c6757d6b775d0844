package network

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"golang.org/x/net/proxy"

	"agentenv/internal/pipe"
)

// Proxy is a team's own SOCKS5 proxy.
type Proxy struct {
	// Host is a name or an IPv4 address.
	Host     string `json:"host"`
	Port     uint16 `json:"port"`
	Username string `json:"username,omitempty"`
	// SealedPassword is for Exit.Unseal.
	SealedPassword string `json:"sealedPassword,omitempty"`
	// TLS wraps the connection to the proxy. ServerName replaces Host in that, and CACert the system's CAs.
	TLS        bool   `json:"tls,omitempty"`
	ServerName string `json:"serverName,omitempty"`
	CACert     string `json:"caCert,omitempty"`
}

// Address returns the host with the port.
func (p *Proxy) Address() string { return net.JoinHostPort(p.Host, strconv.Itoa(int(p.Port))) }

// CheckReachable fails for a name or an address that a guest's traffic could not be sent to.
func (h *Host) CheckReachable(ctx context.Context, host string) error {
	_, err := h.resolve(ctx, host, func(ctx context.Context, network string, server netip.AddrPort) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, server.String())
	})
	return err
}

// connected gives the SOCKS library a connection that is open already.
type connected struct{ net.Conn }

func (c connected) Dial(_, _ string) (net.Conn, error) { return c.Conn, nil }

func (r *relay) dialThroughProxy(ctx context.Context, to route) (net.Conn, error) {
	conn, err := r.dialHost(ctx, to.proxy.Host, to.proxy.Port, func(netip.Addr) bool { return true })
	if err == nil {
		conn, err = to.proxy.connect(ctx, conn, r.current().Exit, net.JoinHostPort(cmp.Or(to.name, to.address.String()), strconv.Itoa(int(to.port))))
	}
	if err != nil {
		return nil, fmt.Errorf("the egress proxy %s: %w", to.proxy.Address(), err)
	}
	return conn, nil
}

// connect has the proxy at the other end of conn connect to target. After an error, conn is closed.
func (p *Proxy) connect(ctx context.Context, conn net.Conn, exit Exit, target string) (_ net.Conn, err error) {
	defer func(tcp net.Conn) {
		if err != nil {
			pipe.Abort(tcp)
		}
	}(conn)
	login, err := p.login(exit)
	if err != nil {
		return nil, err
	}
	if p.TLS {
		config := &tls.Config{ServerName: cmp.Or(p.ServerName, p.Host), MinVersion: tls.VersionTLS12}
		if p.CACert != "" {
			config.RootCAs = x509.NewCertPool()
			config.RootCAs.AppendCertsFromPEM([]byte(p.CACert))
		}
		conn = tls.Client(conn, config)
	}
	dialer, err := proxy.SOCKS5("tcp", p.Address(), login, connected{conn})
	if err != nil {
		return nil, err
	}
	// Its result only wraps conn, and would hide CloseWrite.
	_, err = dialer.(proxy.ContextDialer).DialContext(ctx, "tcp", target)
	return conn, err
}

func (p *Proxy) login(exit Exit) (*proxy.Auth, error) {
	switch {
	case p.Username == "":
		return nil, nil
	case p.SealedPassword == "":
		return &proxy.Auth{User: p.Username}, nil
	case exit == nil:
		return nil, errors.New("its password is not available")
	}
	password, err := exit.Unseal(p.SealedPassword)
	return &proxy.Auth{User: p.Username, Password: password}, err
}
