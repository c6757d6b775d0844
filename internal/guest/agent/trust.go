package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"

	"agentenv/internal/guest"
)

// caFile is where Debian's and Alpine's update-ca-certificates finds our CA. It is written last, and so marks a finished installation.
const caFile = "/usr/local/share/ca-certificates/agentenv-ca.crt"

// caBundles are the lists of CAs of Debian and Alpine, Fedora, SUSE, OpenSSL and conda.
var caBundles = []string{
	"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
	"/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem", "/opt/conda/ssl/cacert.pem",
}

// caAnchors are the folders from which Fedora and SUSE make their lists again.
var caAnchors = []string{"/etc/pki/ca-trust/source/anchors", "/etc/pki/trust/anchors"}

// bundleVariables name a list for the programs that would otherwise use one of their own.
var bundleVariables = []string{
	"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO",
	"AWS_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "DENO_CERT",
}

// trustStore adds the host's CA to the guest's lists of CAs.
type trustStore struct {
	// root is in front of every path. It is set only in tests.
	root string
	// bundle is the list that the variables name. It is nil while there is no CA.
	bundle atomic.Pointer[string]

	mu sync.Mutex
}

func (a *agent) serveTrust(mux *http.ServeMux) {
	query(mux, guest.CallTrust, func(_ context.Context, t guest.Trust) (*guest.Trusted, error) {
		root, sandbox := a.defaults()
		env := imageVariables(root)
		maps.Copy(env, sandbox)
		return a.trust.install(t, env)
	})
}

// variablesBeside returns the variables that lead programs to the CA, but for those that the image sets.
func (s *trustStore) variablesBeside(root guest.Root) map[string]string {
	env, bundle := map[string]string{}, s.bundle.Load()
	if bundle == nil {
		return env
	}
	image := imageVariables(root)
	for _, name := range bundleVariables {
		if image[name] == "" {
			env[name] = *bundle
		}
	}
	return env
}

// findBundle returns the system's list, or nothing if there is none.
func (s *trustStore) findBundle() string {
	for _, path := range caBundles {
		if info, err := os.Stat(s.root + path); err == nil && info.Mode().IsRegular() && info.Size() > 0 {
			return path
		}
	}
	return ""
}

// load takes up the CA of a disk that an earlier VM has used, before its init starts.
func (s *trustStore) load() {
	if _, err := os.Stat(s.root + caFile); err != nil {
		return
	}
	if bundle := s.findBundle(); bundle != "" {
		s.bundle.Store(&bundle)
	}
}

// install adds the CA to every list that the system has, or that one of env's variables names.
func (s *trustStore) install(t guest.Trust, env map[string]string) (*guest.Trusted, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	found := s.findBundle()
	bundle := cmp.Or(found, caBundles[0])
	if found == "" && t.Roots == nil {
		return &guest.Trusted{NeedsRoots: true}, nil
	}
	if found == "" {
		if err := s.write(bundle, *t.Roots); err != nil {
			return nil, err
		}
	}
	if err := s.appendTo(bundle, t.CA); err != nil {
		return nil, err
	}
	// The others may be missing or read-only, and the variables make up for them.
	for _, path := range caBundles {
		_ = s.appendTo(path, t.CA)
	}
	for _, name := range bundleVariables {
		if filepath.IsAbs(env[name]) {
			_ = s.appendTo(env[name], t.CA)
		}
	}
	for _, dir := range caAnchors {
		if _, err := os.Stat(s.root + dir); err == nil {
			_ = s.write(filepath.Join(dir, filepath.Base(caFile)), t.CA)
		}
	}
	s.bundle.Store(&bundle)
	return new(guest.Trusted), s.write(caFile, t.CA)
}

func (s *trustStore) write(path, content string) error {
	path = s.root + path
	if old, err := os.ReadFile(path); err == nil && string(old) == content {
		return nil
	}
	// A link that leads nowhere is in the way.
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		_ = os.Remove(path)
	}
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644))
}

// appendTo looks only at the end of a list, where it left the CA, so that a resume or a fork reads little.
func (s *trustStore) appendTo(path, ca string) error {
	info, err := os.Stat(s.root + path)
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a file", path)
	}
	f, err := os.OpenFile(s.root+path, os.O_RDWR|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	end := make([]byte, min(int64(len(ca)), info.Size()))
	if _, err := f.ReadAt(end, info.Size()-int64(len(end))); err != nil || strings.HasSuffix(string(end), ca) {
		return err
	}
	_, err = f.WriteString("\n" + ca)
	return err
}
