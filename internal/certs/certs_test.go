package certs

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"agentenv/internal/testkit/fakeclock"
)

const domain = "sandboxes.example"

// writeCertificate writes a new wildcard certificate for a domain, and returns its serial number.
func writeCertificate(t *testing.T, domain, certFile, keyFile string) string {
	t.Helper()
	cert, err := issue(&x509.Certificate{DNSNames: []string{"*." + domain}}, leafLife, nil)
	if err != nil {
		t.Fatal(err)
	}
	key, err := x509.MarshalPKCS8PrivateKey(cert.PrivateKey)
	keyPEM := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})
	if err := errors.Join(err, os.WriteFile(certFile, asPEM(cert), 0o600), os.WriteFile(keyFile, keyPEM, 0o600)); err != nil {
		t.Fatal(err)
	}
	return cert.Leaf.SerialNumber.String()
}

func TestAnUnusableCertificateIsRefusedAtTheStart(t *testing.T) {
	certFile, keyFile := filepath.Join(t.TempDir(), "cert"), filepath.Join(t.TempDir(), "key")
	writeCertificate(t, "other.example", certFile, keyFile)
	if _, err := FromFiles(domain, certFile, keyFile); err == nil || !strings.Contains(err.Error(), "must be a certificate for") {
		t.Errorf("a certificate for another domain gave %v", err)
	}
	if err := os.Truncate(certFile, 0); err != nil {
		t.Fatal(err)
	}
	if _, err := FromFiles(domain, certFile, keyFile); err == nil || !strings.Contains(err.Error(), "must be a certificate for") {
		t.Errorf("an empty file gave %v", err)
	}
}

func TestAReplacedCertificateIsServedAndABrokenOneIsNot(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		certFile, keyFile := filepath.Join(t.TempDir(), "cert"), filepath.Join(t.TempDir(), "key")
		writeCertificate(t, domain, certFile, keyFile)
		source, err := FromFiles(domain, certFile, keyFile)
		if err != nil {
			t.Fatal(err)
		}
		want := writeCertificate(t, domain, certFile, keyFile)
		for _, when := range []string{"after its replacement", "after it was emptied"} {
			time.Sleep(time.Second)
			if cert, err := source(nil); err != nil || cert.Leaf.SerialNumber.String() != want {
				t.Errorf("%s the new certificate is not served: %v", when, err)
			}
			if err := os.Truncate(certFile, 0); err != nil {
				t.Fatal(err)
			}
		}
	})
}
