package httpapi_test

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/url"
	"testing"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/guest"
	"agentenv/internal/testkit"
	"agentenv/internal/testkit/fakevm"
)

func TestTheProxyReachesPortsAndKeepsSecretsOutside(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create(testkit.Object{"network": testkit.Object{"allowPublicTraffic": false, "maskRequestHost": "localhost:${PORT}"}})
		const traffic = "E2B-Traffic-Access-Token"
		box.Visit(fakevm.WebPort).Expect(http.StatusForbidden, "private")
		for _, port := range []int{fakevm.WebPort, fakevm.LoopbackPort} {
			seen := testkit.As[http.Header](box.Visit(port, traffic, box.Connection.TrafficAccessToken, httpapi.TokenHeader, box.Connection.EnvdAccessToken, "Own", "passes"))
			s.Equal([]string{seen.Get("Host"), seen.Get("Own"), seen.Get(traffic), seen.Get(httpapi.TokenHeader)}, []string{fmt.Sprint("localhost:", port), "passes", "", ""})
		}
		for _, port := range []int{1234, guest.ControlPort} {
			box.Visit(port, traffic, box.Connection.TrafficAccessToken).Expect(http.StatusBadGateway, "port is not open")
		}
		h.Create(testkit.Object{"network": testkit.Object{"exposeLocalhostPorts": false}}).Visit(fakevm.LoopbackPort).Expect(http.StatusBadGateway)
		box.Visit(70000).Expect(http.StatusBadRequest)
	})
}

func TestTheAgentNeedsItsTokenOrASignature(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create()
		box.Visit(guest.EnvdPort, httpapi.TokenHeader, h.Create().Connection.EnvdAccessToken).Expect(http.StatusUnauthorized)
		box.Visit(guest.EnvdPort, httpapi.TokenHeader, box.Connection.EnvdAccessToken).Expect(http.StatusNoContent)
		h.With(httpapi.SandboxHeader, box.ID, "Origin", "https://page.test").Do("OPTIONS", "/files", nil).Expect(http.StatusNoContent)
		expiry := fmt.Sprint(time.Now().Add(time.Minute).Unix())
		sum := sha256.Sum256([]byte("/a:read::" + box.Connection.EnvdAccessToken + ":" + expiry))
		query := url.Values{"path": {"/a"}, "signature_expiration": {expiry}, "signature": {"v1_" + base64.RawStdEncoding.EncodeToString(sum[:])}}
		h.Do("GET", "/files?"+query.Encode(), nil).Expect(http.StatusNoContent)
		h.Do("POST", "/files?"+query.Encode(), nil).Expect(http.StatusUnauthorized, "invalid signature")
		s.Pass(2 * time.Minute)
		h.Do("GET", "/files?"+query.Encode(), nil).Expect(http.StatusUnauthorized, "expired")
	})
}

func TestTrafficResumesOnlyASandboxThatAskedForIt(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		asleep, waking := h.Create(), h.Create(testkit.Object{"autoResume": testkit.Object{"enabled": true}})
		asleep.Pause()
		waking.Pause()
		asleep.Visit(fakevm.WebPort, "Accept", "text/html").Expect(http.StatusBadGateway, "<h1>The sandbox was not found")
		h.With(httpapi.SandboxHeader, waking.ID).Do("GET", "/health", nil).Expect(http.StatusBadGateway) // anyone may ask this
		waking.Visit(fakevm.WebPort).Expect(http.StatusOK)
		s.Equal([]string{asleep.State(), waking.State()}, []string{"paused", "running"})
	})
}
