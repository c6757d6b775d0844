// Package certs provides the server's certificate: the operator's, read again when it changes, or one from a CA of its own.
package certs

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"time"
)

// Source is for tls.Config's GetCertificate.
type Source func(*tls.ClientHelloInfo) (*tls.Certificate, error)

// renewing calls renew at once, and then during handshakes, at most once a second. If a later call fails, the old certificate stays in use.
func renewing(renew func(old *tls.Certificate) (*tls.Certificate, error)) (Source, error) {
	var mu sync.Mutex
	var lastLogged string
	current, err := renew(nil)
	checked := time.Now()
	return func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(checked) < time.Second {
			return current, nil
		}
		checked = time.Now()
		if fresh, err := renew(current); err == nil {
			current, lastLogged = fresh, ""
		} else if lastLogged != err.Error() {
			lastLogged = err.Error()
			slog.Warn("going on with the old certificate", "error", err)
		}
		return current, nil
	}, err
}

// FromFiles serves a certificate that covers *.domain.
func FromFiles(domain, certFile, keyFile string) (Source, error) {
	var last []byte
	return renewing(func(old *tls.Certificate) (*tls.Certificate, error) {
		chain, err1 := os.ReadFile(certFile)
		key, err2 := os.ReadFile(keyFile)
		if err := errors.Join(err1, err2); err != nil {
			return nil, fmt.Errorf("read the certificate: %w", err)
		}
		if old != nil && bytes.Equal(chain, last) {
			return old, nil
		}
		cert, err := tls.X509KeyPair(chain, key)
		if err == nil {
			err = cert.Leaf.VerifyHostname("49983-sandbox." + domain)
		}
		if err != nil {
			return nil, fmt.Errorf("%s and %s must be a certificate for *.%s and its key: %w", certFile, keyFile, domain, err)
		}
		last = chain
		return &cert, nil
	})
}
