package httpapi_test

import (
	"fmt"
	"math"
	"net/http"
	"strings"
	"testing"

	"agentenv/internal/testkit"
)

func TestABadCreateIsRefusedWithItsCause(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		before := h.Fake.Started()
		for _, bad := range []struct{ fields, words string }{
			{`,`, "not valid JSON"},
			{`"timeout":0`, "timeout must be from 1"},
			{`"timeout":99999999999999999999`, "timeout is out of range"},
			{`"timeout":"9"`, "timeout must be a whole number"},
			{`"cpuCount":"2"`, `"cpuCount must be`},
			{`"cpuCount":70`, "number of CPUs 70"},
			{`"metadata":[]`, "an object"},
			{`"metadata":{"a":1}`, "must be a string"},
			{`"metadata":{"a":"` + strings.Repeat("x", 70_000) + `"}`, "the limit is"},
			{`"metadata":{"agentenv.cpus":"many"}`, "agentenv.cpus"},
			{`"envVars":{"A=B":""}`, "cannot be set"},
			{`"envVars":{"A":"` + strings.Repeat("x", 140_000) + `"}`, "more than"},
			{`"templateID":"registry.example/UPPER"`, "not an image reference"},
			{`"autoPauseMemory":false`, "needs autoPause"},
			{`"autoPause":true,"autoPauseMemory":false,"autoResume":{"enabled":true}`, "rules out autoResume"},
			{`"pausedRetentionSeconds":1`, "1 hour"},
			{`"pausedRetentionSeconds":[]`, `"pausedRetentionSeconds must be`},
			{`"network":{"future":1}`, "network.future"},
			{`"network":{"httpsPorts":[70000]}`, "not 70000"},
			{`"network":{"httpsPorts":[49983]}`, "the agent's port"},
			{`"network":{"maskRequestHost":"a\r\nX: y"}`, "must be a host name"},
			{`"network":{"allowOut":1}`, `"network.allowOut must be`},
			{`"network":{"allowOut":["a.test"]}`, "restrict nothing"},
			{`"network":{"denyOut":["a.test"]}`, "only addresses"},
			{`"network":{"dnsServers":["2001:db8::"]}`, "IPv4"},
			{`"network":{"rules":{"*":[]}}`, "takes names"},
			{`"network":{"rules":{"a.test:8443":[]}}`, "without a port"},
			{`"network":{"rules":{"a.test":[],"A.test":[]}}`, "one rule for each host"},
			{`"network":{"rules":{"a.test":[{"transform":{"body":1}}]}}`, "unknown field"},
			{`"network":{"rules":{"a.test":[{"transform":{"headers":{"host":"b.test"}}}]}}`, "cannot set Host"},
			{`"network":{"rules":{"a.test":[{"transform":{"headers":{"a b":""}}}]}}`, "not a header's name"},
			{`"network":{"rules":{"a.test":[{"transform":{"headers":{"A":"","a":""}}}]}}`, "twice"},
			{`"network":{"rules":{"a.test":[{"transform":{"headers":{"A":"1\r\nB: 2"}}}]}}`, "control character"},
			{`"network":{"rules":{"a.test":[{"transform":{"headers":{"A":"${e2b.secrets.a"}}}]}}`, "valid name"},
			{`"network":{"rules":{"a.test":[{"transform":{"headers":{"A":"${e2b.identity.tokens.a}"}}}]}}`, "does not declare"},
			{`"network":{"egressProxy":{"address":"socks5://a.test:1"}}`, "without a scheme"},
			{`"network":{"egressProxy":{"address":"a.internal:1"}}`, "internal address"},
			{`"network":{"egressProxy":{"address":"a.test:1","password":"x"}}`, "without a username"},
			{`"network":{"egressProxy":{"address":"a.test:1","tls":{"serverName":"b"}}}`, "only if it is enabled"},
			{`"network":{"egressProxy":{"address":"a.test:1","tls":{"enabled":true,"caCert":"x"}}}`, "PEM"},
			{`"network":{"egressProxy":{"address":"a.test:1","tls":{"insecure":true}}}`, "unknown field"},
			{`"iam":{"tokens":{"A":{"audience":"a","tokenType":"X509"}}}`, "JWT-SVID"},
			{`"iam":{"role":"a"}`, "unknown field"},
			{`"volumeMounts":[{"name":"a"}]`, "volumeMounts"},
			{`"volumeMounts":[{"name":"a","path":"/a"}]`, "not found"},
			{`"volumeMounts":[{"name":"a","path":"/a","readOnly":true}]`, "readOnly"},
			{`"volumeMounts":[{"name":"a","path":"/a"},{"name":"b","path":"/a/b"}]`, "inside the other"},
		} {
			h.Do("POST", "/sandboxes", `{"templateID":"base",`+bad.fields+`}`).Expect(http.StatusBadRequest, bad.words)
		}
		for body, words := range map[string]string{`{"templateID":"base"} more`: "not valid JSON", `[]`: "must be an object", ``: "templateID is required"} {
			h.Do("POST", "/v2/sandboxes", body).Expect(http.StatusBadRequest, words)
		}
		for _, name := range []string{"nope", "base:nope", "../../etc"} {
			h.TryCreate(testkit.Object{"templateID": name}).Expect(http.StatusNotFound, "does not exist")
		}
		h.Do("POST", "/sandboxes", strings.Repeat(" ", 1<<20+1)).Expect(http.StatusRequestEntityTooLarge, "larger than")
		s.Equal(h.Fake.Started(), before)
		h.CheckAtRest()
	})
}

func TestABadRequestLeavesItsSandboxRunning(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create()
		for _, action := range []string{"connect", "timeout", "pause", "fork", "snapshots"} {
			box.Post(action, "{oops").Expect(http.StatusBadRequest, "not valid JSON")
			h.Do("POST", "/sandboxes/nosuchsandbox/"+action, `{"timeout":5}`).Expect(http.StatusNotFound, "not found")
		}
		for _, count := range []int{0, 257} {
			box.Post("fork", testkit.Object{"count": count}).Expect(http.StatusBadRequest, "from 1 to 256")
		}
		box.Post("snapshots", testkit.Object{"name": "no spaces"}).Expect(http.StatusBadRequest, "invalid name")
		box.Do("PUT", "network", `{"allowPublicTraffic":false}`).Expect(http.StatusBadRequest, "allowPublicTraffic")
		s.Equal(box.State(), "running")
		h.CheckAtRest()
	})
}

func TestEveryRouteHasTheSameRuleForATimeout(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		own := "/sandboxes/" + h.Create().ID
		for _, path := range []string{"/sandboxes", "/v2/sandboxes", "/v2" + own + "/connect", own + "/connect", own + "/timeout", own + "/fork", own + "/rollback"} {
			for _, timeout := range []int{-1, math.MaxInt64} {
				words := fmt.Sprint("timeout must be from 1 to 2592000 seconds, not ", timeout)
				h.Do("POST", path, testkit.Object{"templateID": "base", "timeout": timeout}).Expect(http.StatusBadRequest, words)
			}
		}
	})
}

func TestARouteThatDoesNotExistSaysWhy(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		h.Do("PATCH", "/sandboxes", nil).Expect(http.StatusMethodNotAllowed, "PATCH")
		h.Do("PATCH", "/templates/base", nil).Expect(http.StatusNotImplemented, "does not publish templates")
		h.Do("GET", "/nodes", nil).Expect(http.StatusNotFound, "not in a cluster")
	})
}
