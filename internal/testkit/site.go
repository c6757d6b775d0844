// Package testkit runs whole API services inside a test, on fake VMs and a fake clock, without root or a network.
// Everything from the HTTP handlers down to the engine, and the records on disk, is the product's own.
package testkit

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"reflect"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"agentenv/internal/certs"
	"agentenv/internal/testkit/fakeclock"
	"agentenv/internal/testkit/fakeetcd"
	"agentenv/internal/testkit/fakes3"
	"agentenv/internal/testkit/fakevm"
)

// Site is a test's world: its hosts, and what they have in common.
type Site struct {
	T        testing.TB
	Registry *fakevm.Registry
	Etcd     *fakeetcd.Server
	S3       *fakes3.Server

	mu    sync.Mutex
	hosts map[string]*Host // by address
	ca    *certs.GuestCA
}

// Run calls test with a new site on a fake clock, on which a time.Sleep takes no time.
func Run(t *testing.T, test func(*Site)) {
	t.Helper()
	fakeclock.Run(t, func(t *testing.T) { test(NewSite(t)) })
}

var silenceLogs = sync.OnceFunc(func() {
	if os.Getenv("TEST_LOG") == "" {
		slog.SetDefault(slog.New(slog.DiscardHandler))
	}
})

// NewSite is for benchmarks and fuzzers, which run on the real clock. With TEST_LOG set, the servers' logs are shown.
func NewSite(t testing.TB) *Site {
	silenceLogs()
	return &Site{T: t, Registry: new(fakevm.Registry), Etcd: fakeetcd.New(), S3: new(fakes3.Server), hosts: map[string]*Host{}}
}

// Must ends the test if there is an error.
func (s *Site) Must(err error) {
	s.T.Helper()
	if err != nil {
		s.T.Fatal(err)
	}
}

// Equal reports a difference between two values.
func (s *Site) Equal(got, want any) {
	s.T.Helper()
	if !reflect.DeepEqual(got, want) {
		s.T.Errorf("got %#v, want %#v", got, want)
	}
}

// Contains reports a text that lacks a part.
func (s *Site) Contains(text, part string) {
	s.T.Helper()
	if !strings.Contains(text, part) {
		s.T.Errorf("%q lacks %q", text, part)
	}
}

// Pass moves the clock on, and lets all that this sets off come to rest.
func (*Site) Pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// WithBucket is the settings for a host that has the site's bucket.
const WithBucket = `s3 = { url = "http://s3.test", bucket = "test" }`

// Lease is that of the nodes that AddNode makes.
const Lease = 10 * time.Second

// AddHost returns a running host that has been set up, with the template base. settings are lines of config.toml.
func (s *Site) AddHost(settings ...string) *Host {
	s.T.Helper()
	h := s.AddEmptyHost(settings...)
	h.Start()
	h.SetUp()
	return h
}

// AddNode is AddHost for a node of the site's cluster.
func (s *Site) AddNode(name string, settings ...string) *Host {
	s.T.Helper()
	h := s.AddHost(append(settings, WithBucket, NodeSettings(name))...)
	s.Pass(2 * time.Second) // until all nodes have announced themselves and chosen their witnesses
	return h
}

// NodeSettings are those that make a host a node of the site's cluster, given WithBucket.
func NodeSettings(name string) string {
	return fmt.Sprintf(`cluster = { name = %q, address = "%[1]s.test:7000", etcd = ["https://etcd.test:2379"], lease_seconds = %.0f, `+
		`ca_file = "/unused", cert_file = "/unused", key_file = "/unused" }`, name, Lease.Seconds())
}

// AddEmptyHost returns a host that has not been started or set up.
func (s *Site) AddEmptyHost(settings ...string) *Host {
	s.T.Helper()
	// In memory, since a test syncs its records thousands of times.
	dir, err := os.MkdirTemp("/dev/shm", "agentenv-test-")
	s.Must(err)
	h := &Host{Site: s, dir: dir, Fake: fakevm.NewHost(dir, s.Registry)}
	h.Configure(settings...)
	s.T.Cleanup(func() {
		h.Stop()
		h.Fake.PowerCut()
		s.Must(os.RemoveAll(dir))
	})
	return h
}

func (s *Site) dialPeer(ctx context.Context, from *Host, address string) (net.Conn, error) {
	s.mu.Lock()
	to := s.hosts[address]
	s.mu.Unlock()
	if to == nil || from.isolated.Load() || to.isolated.Load() {
		select {
		case <-ctx.Done():
		case <-s.T.Context().Done():
		}
		return nil, os.ErrDeadlineExceeded
	}
	return to.current.Load().peers.Dial(ctx)
}
