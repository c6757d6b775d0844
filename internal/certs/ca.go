package certs

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"

	"agentenv/internal/durable"
)

const (
	caLife   = 10 * 365 * 24 * time.Hour
	leafLife = 90 * 24 * time.Hour
)

// caFile has the certificate and its key. Its name starts with the format's version.
func caFile(dir, domain string) string { return filepath.Join(dir, "1-"+domain+".pem") }

// issue signs a certificate with a new key, by itself if issuer is nil.
func issue(template *x509.Certificate, life time.Duration, issuer *tls.Certificate) (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template.NotBefore = time.Now().Add(-24 * time.Hour)
	template.NotAfter = time.Now().Add(life)
	template.BasicConstraintsValid = true
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, err
}

func asPEM(c *tls.Certificate) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.Certificate[0]})
}

func withKey(c *tls.Certificate) ([]byte, error) {
	key, err := x509.MarshalPKCS8PrivateKey(c.PrivateKey)
	return append(asPEM(c), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...), err
}

func serverTemplate(names ...string) *x509.Certificate {
	return &x509.Certificate{
		Subject: pkix.Name{Organization: []string{"agentenv"}}, DNSNames: names,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
}

// makeCA makes a CA that can sign only for this domain, so that trusting it gives the host no power over other names.
func makeCA(dir, domain string) error {
	ca, err := issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: "agentenv CA", OrganizationalUnit: []string{domain[:min(len(domain), 64)]}},
		IsCA:    true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		PermittedDNSDomains: []string{domain}, PermittedDNSDomainsCritical: true,
		ExcludedIPRanges: []*net.IPNet{{IP: net.IPv4zero.To4(), Mask: net.CIDRMask(0, 32)}, {IP: net.IPv6zero, Mask: net.CIDRMask(0, 128)}},
	}, caLife, nil)
	if err != nil {
		return err
	}
	pair, err := withKey(ca)
	if err != nil {
		return err
	}
	if _, err := durable.OpenDir(dir); err != nil {
		return err
	}
	return durable.WriteFile(caFile(dir, domain), pair, 0o600)
}

func loadCA(dir, domain string) (*tls.Certificate, error) {
	ca, err := tls.LoadX509KeyPair(caFile(dir, domain), caFile(dir, domain))
	if err != nil {
		return nil, fmt.Errorf("read the local CA, %s: %w", caFile(dir, domain), err)
	}
	return &ca, nil
}

// FromLocalCA serves a wildcard for a domain, and renews it. The CA is kept in dir, and made if it is missing.
func FromLocalCA(dir, domain string) (Source, error) {
	if _, err := os.Stat(caFile(dir, domain)); errors.Is(err, fs.ErrNotExist) {
		if err := makeCA(dir, domain); err != nil {
			return nil, fmt.Errorf("make the local CA: %w", err)
		}
	}
	ca, err := loadCA(dir, domain)
	if err != nil {
		return nil, err
	}
	return renewing(func(old *tls.Certificate) (*tls.Certificate, error) {
		if old != nil && time.Until(old.Leaf.NotAfter) > leafLife/3 {
			return old, nil
		}
		return issue(serverTemplate(domain, "*."+domain), leafLife, ca)
	})
}

// LocalCA returns the certificate that clients have to trust, as PEM.
func LocalCA(dir, domain string) ([]byte, error) {
	ca, err := loadCA(dir, domain)
	if err != nil {
		return nil, err
	}
	return asPEM(ca), nil
}
