package httpapi

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"agentenv/internal/auth"
	"agentenv/internal/sandbox"
)

func FuzzCreate(f *testing.F) {
	f.Add(`{"templateID":"a","envVars":{"A":"b"},"metadata":{"agentenv.cpus":"2"},"network":{"maskRequestHost":"a:${PORT}","httpsPorts":[1]}}`)
	f.Add(`{"templateID":"a","network":{"allowOut":["*.a.test","10.0.0.0/8"],"denyOut":["0.0.0.0/0"],"dnsServers":["192.0.2.1"]}}`)
	f.Fuzz(func(t *testing.T, text string) {
		var req createRequest
		var spec sandbox.Spec
		if json.Unmarshal([]byte(text), &req) != nil || req.check() != nil || req.apply(&spec) != nil {
			return
		}
		_, _ = req.size()
		stored, err := json.Marshal(spec)
		if err != nil || json.Unmarshal(stored, new(sandbox.Spec)) != nil || len(spec.Egress.Domains) > 0 && !spec.Egress.DeniesAll() || strings.ContainsAny(spec.Ingress.MaskHost, "\r\n") {
			t.Fatalf("%+v was accepted", spec)
		}
	})
}

// FuzzRequest goes through the proxy's and the router's reading of a request, and the handlers that start nothing.
func FuzzRequest(f *testing.F) {
	s := newSite(f)
	_, key := s.newKey("other", auth.ReadOnly)
	public := s.Public()
	f.Add("GET", "api.test", "/v2/sandboxes", "metadata=a%3Db&state=paused&limit=2&nextToken=MSBh&startedAfter=2020-01-01T00:00:00Z", "")
	f.Add("GET", "api.test", "/templates/victim/hiddenname/builds", "tags=a,b", "")
	f.Add("POST", "49983-abcdefghijklmn.test", "/files", "signature=v1_a&signature_expiration=1&path=a", "hiddenbox")
	f.Add("PUT", "api.test", "/uploads/a/b/1/", "signature=a", "")
	f.Fuzz(func(t *testing.T, method, host, path, query, id string) {
		s.audited.Reset()
		s.failures = buckets{}
		req := &http.Request{Method: method, Host: host, URL: &url.URL{Path: path, RawQuery: query}, Body: http.NoBody, Header: http.Header{"X-Api-Key": {key}}}
		req.Header.Set(SandboxHeader, id)
		w := httptest.NewRecorder()
		public.ServeHTTP(w, req.WithContext(t.Context()))
		if w.Code == http.StatusInternalServerError || w.Code < 300 && strings.Contains(w.Body.String(), "hidden") || strings.Count(s.audited.String(), "\n") > 1 {
			t.Fatalf("%d %s, recorded as %s", w.Code, w.Body, &s.audited)
		}
	})
}
