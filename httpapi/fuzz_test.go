package httpapi

import (
	"encoding/json"
	"strings"
	"testing"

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
		_, _ = req.size(req.Metadata)
		stored, err := json.Marshal(spec)
		if err != nil || json.Unmarshal(stored, new(sandbox.Spec)) != nil || len(spec.Egress.Domains) > 0 && !spec.Egress.DeniesAll() || strings.ContainsAny(spec.Ingress.MaskHost, "\r\n") {
			t.Fatalf("%+v was accepted", spec)
		}
	})
}
