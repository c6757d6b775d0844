package certs

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"time"
)

// guestLeafLife only has to cover a handshake, in a guest whose clock may be off.
const guestLeafLife = 7 * 24 * time.Hour

// GuestCA signs for the hosts that have header rules. Only guests trust it.
type GuestCA struct{ ca tls.Certificate }

// NewGuestCA returns the certificate and the key of a new one, as PEM. It does not expire in any sandbox's life.
func NewGuestCA() ([]byte, error) {
	ca, err := issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: "agentenv sandbox CA"}, IsCA: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}, 5*caLife, nil)
	if err != nil {
		return nil, err
	}
	return withKey(ca)
}

// ParseGuestCA takes the result of NewGuestCA.
func ParseGuestCA(pair []byte) (*GuestCA, error) {
	ca, err := tls.X509KeyPair(pair, pair)
	return &GuestCA{ca}, err
}

// PEM returns the certificate alone.
func (g *GuestCA) PEM() string { return string(asPEM(&g.ca)) }

// Issue returns a certificate for a name, with its key, as PEM.
func (g *GuestCA) Issue(name string) ([]byte, error) {
	leaf, err := issue(serverTemplate(name), guestLeafLife, &g.ca)
	if err != nil {
		return nil, err
	}
	return withKey(leaf)
}
