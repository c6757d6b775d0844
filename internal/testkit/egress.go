package testkit

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"slices"

	"agentenv/internal/certs"
	"agentenv/internal/testkit/fakevm"
	"agentenv/internal/testkit/memnet"
	"agentenv/vmunit/network"
)

// publicCA returns the CA of the site's internet, which every host trusts.
func (s *Site) publicCA() *certs.GuestCA {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ca == nil {
		pair, err := certs.NewGuestCA()
		s.Must(err)
		s.ca, err = certs.ParseGuestCA(pair)
		s.Must(err)
	}
	return s.ca
}

// VM returns the fake VM of a sandbox that runs on any host of the site.
func (s *Sandbox) VM() fakevm.VMInfo {
	s.t().Helper()
	site := s.client.host.Site
	site.mu.Lock()
	defer site.mu.Unlock()
	for _, h := range append([]*Host{s.client.host}, slices.Collect(maps.Values(site.hosts))...) {
		record, _ := h.Node.Manager.Registry.Record(s.ID)
		if vm, found := h.Fake.VMs()[record.Slot]; found {
			return vm
		}
	}
	s.t().Fatalf("sandbox %s has no VM", s.ID)
	return fakevm.VMInfo{}
}

// Fetch has the guest call a name that has a rule, as the relay would pass that on. The server there answers with the request's headers as JSON.
func (s *Sandbox) Fetch(name string) Reply {
	s.t().Helper()
	site, vm := s.client.host.Site, s.VM()
	pair, err := site.publicCA().Issue(name)
	site.Must(err)
	certificate, err := tls.X509KeyPair(pair, pair)
	site.Must(err)
	upstream := memnet.Listen()
	server := &http.Server{ErrorLog: log.New(io.Discard, "", 0), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = json.NewEncoder(w).Encode(r.Header)
	})}
	defer server.Close()
	go func() {
		_ = server.Serve(tls.NewListener(upstream, &tls.Config{Certificates: []tls.Certificate{certificate}}))
	}()

	ctx, cancel := context.WithCancel(s.t().Context())
	defer cancel()
	trusted := x509.NewCertPool()
	trusted.AppendCertsFromPEM([]byte(vm.CA))
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: trusted}, DialContext: func(context.Context, string, string) (net.Conn, error) {
		guest, relayed := net.Pipe()
		go vm.Egress.Exit.Intercept(ctx, network.Interception{Name: name, Guest: relayed, Dial: upstream.Dial, Headers: func() map[string]string { return vm.Egress.Rules[name] }})
		return guest, nil
	}}
	req, err := http.NewRequestWithContext(ctx, "GET", "https://"+name, nil)
	site.Must(err)
	return send(s.t(), &http.Client{Transport: transport}, req)
}
