package httpapi_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/testkit"
)

func codeFor(c *testkit.Client) string {
	return testkit.As[httpapi.SignIn](c.Do("POST", "/sign-in-codes", nil).Expect(http.StatusCreated)).Code
}

func redeem(h *testkit.Host, code string) *testkit.Client {
	return h.WithKey(testkit.As[httpapi.SignIn](h.WithKey(code).Do("POST", "/session", nil).Expect(http.StatusCreated)).Token)
}

func TestASessionHasItsKeysRightsOnEveryNodeUntilThatIsRevoked(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		one, two := s.AddNode("one"), s.AddNode("two")
		one.NewTeam("red", auth.Quota{})
		key := testkit.As[httpapi.NewKey](one.Do("POST", "/api-keys", testkit.Object{"team": "red", "role": auth.ReadOnly}))
		code := codeFor(one.WithKey(key.Secret))
		one.WithKey(code).Do("GET", "/session", nil).Expect(http.StatusUnauthorized)
		one.WithKey(key.Secret).Do("POST", "/session", nil).Expect(http.StatusUnauthorized)
		session := redeem(two, code)
		one.WithKey(code).Do("POST", "/session", nil).Expect(http.StatusUnauthorized, "works once")
		one.Restart()
		s.Pass(time.Second)
		session.Through(one).Do("GET", "/session", nil).Expect(http.StatusOK, `"team":"red"`, `"role":"read-only"`)
		session.TryCreate().Expect(http.StatusForbidden)
		session.Do("POST", "/sign-in-codes", nil).Expect(http.StatusForbidden)
		one.WithKey(key.Secret).Do("POST", "/sign-in-codes", `{"keyID":"other"}`).Expect(http.StatusBadRequest)
		s.Equal(len(testkit.As[[]auth.Key](one.Do("GET", "/api-keys?team=red", nil))), 2)
		one.Do("DELETE", "/api-keys/"+key.ID, nil).Expect(http.StatusNoContent)
		session.Do("GET", "/v2/sandboxes", nil).Expect(http.StatusUnauthorized, "revoked")
	})
}

func TestCodesAndSessionsEndAndDoNotPileUp(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		red := h.NewTeam("red", auth.Quota{})
		late, left, lasting := codeFor(red), redeem(h, codeFor(red)), redeem(h, codeFor(red))
		left.Do("DELETE", "/session", nil).Expect(http.StatusNoContent)
		left.Do("GET", "/session", nil).Expect(http.StatusUnauthorized)
		s.Pass(auth.CodeLife)
		h.WithKey(late).Do("POST", "/session", nil).Expect(http.StatusUnauthorized)
		lasting.Do("GET", "/session", nil).Expect(http.StatusOK)
		h.Stop()
		s.Pass(auth.SessionLife)
		h.Start()
		lasting.Do("GET", "/session", nil).Expect(http.StatusUnauthorized)
		for range 100 {
			codeFor(red)
		}
		s.Equal(len(h.Node.Teams.Keys("")), 64)
	})
}

func TestAGuestsFileIsNoPageOfTheAPIsOrigin(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create()
		box.Run("echo script >/page.html")
		reply := h.With(httpapi.SandboxHeader, box.ID, httpapi.TokenHeader, box.Connection.EnvdAccessToken).Do("GET", "/files?path=/page.html", nil)
		policy := reply.Expect(http.StatusOK).Header.Get("Content-Security-Policy")
		s.Equal(strings.HasPrefix(policy, "sandbox ") && !strings.Contains(policy, "same-origin"), true)
	})
}
