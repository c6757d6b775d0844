package service_test

import (
	"bytes"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/secrets"
	"agentenv/internal/testkit"
)

const apiHost = "api.test"

func rule(value string) testkit.Object {
	return testkit.Object{"rules": testkit.Object{apiHost: []any{testkit.Object{"transform": testkit.Object{"headers": testkit.Object{"X-Key": value}}}}}}
}

func withRule(value string) testkit.Object { return testkit.Object{"network": rule(value)} }

func addSecret(c *testkit.Client, name, value string) httpapi.Secret {
	return testkit.As[httpapi.Secret](c.Do("POST", "/secrets", testkit.Object{"name": name, "value": value}).Expect(http.StatusCreated))
}

// sent returns the header that reaches the upstream.
func sent(box *testkit.Sandbox) string {
	return testkit.As[http.Header](box.Fetch(apiHost).Expect(http.StatusOK)).Get("X-Key")
}

// keyFile returns the setting for a file with these lines.
func keyFile(s *testkit.Site, lines ...string) string {
	path := filepath.Join(s.T.TempDir(), "key")
	s.Must(os.WriteFile(path, []byte(strings.Join(lines, "\r\n")), 0o600))
	return fmt.Sprintf("secrets.key_file = %q", path)
}

var oldKey, newKey = strings.Repeat("a", 64), strings.Repeat("b", 64)

func TestASecretIsWriteOnlyAndOnlyItsTeamsRulesGetIt(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		red, blue := h.NewTeam("red", auth.Quota{}), h.NewTeam("blue", auth.Quota{})
		made := addSecret(red, "My-Key", "hunter2-first\n")
		s.Equal(made.Placeholder, "${e2b.secrets.my-key}")
		red.Do("POST", "/secrets", `{"name":"MY-KEY","value":""}`).Expect(http.StatusConflict)
		box, stranger := red.Create(withRule("Bearer "+made.Placeholder)), blue.Create(withRule(made.Placeholder))
		s.Equal(sent(box), "Bearer hunter2-first")
		stranger.Fetch(apiHost).Expect(http.StatusBadGateway, `"my-key" was not found`)
		for _, method := range []string{"GET", "POST", "DELETE"} {
			blue.Do(method, "/secrets/"+made.SecretID, `{"value":""}`).Expect(http.StatusNotFound)
		}

		red.Do("POST", "/secrets/my-key", `{"value":"hunter2-second","metadata":{"a":"b"}}`).Expect(http.StatusOK, `"currentVersion":2`)
		red.Do("POST", "/secrets/"+made.SecretID, `{"value":"hunter2-third"}`).Expect(http.StatusOK, `"currentVersion":3`, `"a":"b"`)
		h.Restart()
		box.Pause()
		box.Resume()
		s.Equal(sent(box.Fork(1)[0]), "Bearer hunter2-third")

		seen := red.Do("GET", "/secrets", nil).Body + box.Do("GET", "", nil).Body + h.Audit.Take()
		s.Must(filepath.WalkDir(h.Settings.DataDir, func(path string, _ fs.DirEntry, err error) error {
			content, _ := os.ReadFile(path)
			seen += string(content)
			return err
		}))
		s.Contains(seen, made.SecretID)
		s.Equal(strings.Contains(seen, "hunter2"), false)

		red.Do("DELETE", "/secrets/my-key", nil).Expect(http.StatusNoContent)
		box.Fetch(apiHost).Expect(http.StatusBadGateway, "not found")
		addSecret(red, "left", "x")
		h.Do("DELETE", "/teams/red", nil).Expect(http.StatusNoContent)
		s.Equal(h.NewTeam("red", auth.Quota{}).Do("GET", "/secrets", nil).Body, "[]\n")
	})
}

func TestARandomizedSecretAnswersOnlyToItsPlaceholder(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		made := testkit.As[httpapi.Secret](h.Do("POST", "/secrets", `{"name":"key","value":"v","randomizedPlaceholder":true}`))
		box := h.Create(withRule(made.Placeholder))
		s.Equal(sent(box), "v")
		for _, reference := range []string{"key", made.SecretID} {
			box.Do("PUT", "network", rule("${e2b.secrets."+reference+"}")).Expect(http.StatusNoContent)
			box.Fetch(apiHost).Expect(http.StatusBadGateway, "not found")
		}
		h.Do("POST", "/secrets/key", `{"value":"w","randomizedPlaceholder":false}`).Expect(http.StatusBadRequest, "cannot change")
	})
}

func TestABadSecretIsRefused(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		for body, words := range map[string]string{
			`{"name":"a"}`: "value is required", `{"name":"a.b","value":""}`: "letters", `{"name":"SEC_a","value":""}`: "sec_",
			`{"name":"a","value":"` + strings.Repeat("x", 65537) + `"}`:                    "the limit is 65536",
			`{"name":"a","value":"","metadata":{"a":"` + strings.Repeat("x", 1025) + `"}}`: "metadata",
		} {
			h.Do("POST", "/secrets", body).Expect(http.StatusBadRequest, words)
		}
		h.WithKey(h.NewKey(auth.DefaultTeam, auth.ReadOnly)).Do("POST", "/secrets", `{"name":"a","value":""}`).Expect(http.StatusForbidden)
	})
}

func TestCredentialsInTheNetworkOptionsAreNotShownOrStored(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		options := rule("literal-key")
		options["egressProxy"] = testkit.Object{"address": "proxy.test:1080", "username": "me", "password": "hunter2"}
		box := h.Create(testkit.Object{"network": options, "mcp": testkit.Object{"server": "hunter2"}})
		policy := box.Fork(1)[0].VM().Egress
		password, err := policy.Exit.Unseal(policy.Proxy.SealedPassword)
		s.Must(err)
		s.Equal(password, "hunter2")
		var records bytes.Buffer
		_, err = h.Node.DB.WriteTo(&records)
		s.Must(err)
		described := box.Do("GET", "", nil).Expect(http.StatusOK, "literal-key", "proxy.test:1080").Body
		s.Equal(strings.Contains(described+records.String(), "hunter2"), false)
		limited := h.WithKey(h.NewKey(auth.DefaultTeam, auth.ReadOnly)).Do("GET", "/sandboxes/"+box.ID, nil).Expect(http.StatusOK, "X-Key")
		s.Equal(strings.Contains(limited.Body, "literal-key"), false)
	})
}

func TestEachForkHasAnIdentityOfItsOwn(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost(`secrets.issuer = "https://id.example/"`)
		iam := testkit.Object{"iam": testkit.Object{"tokens": testkit.Object{"aws": testkit.Object{"audience": "sts", "tokenType": "JWT-SVID"}}}}
		source := h.NewTeam("red", auth.Quota{}).Create(iam, withRule("${e2b.identity.tokens.aws}"))
		anyone := h.WithKey("none")
		anyone.Do("GET", "/.well-known/openid-configuration", nil).Expect(http.StatusOK, `"jwks_uri":"https://id.example/.well-known/jwks.json"`)
		keys := testkit.As[jose.JSONWebKeySet](anyone.Do("GET", "/.well-known/jwks.json", nil).Expect(http.StatusOK))
		s.Equal(keys.Keys[0].IsPublic(), true)
		for box, parent := range map[*testkit.Sandbox]string{source: "", source.Fork(1)[0]: source.ID} {
			token, err := jwt.ParseSigned(sent(box), []jose.SignatureAlgorithm{jose.ES256})
			s.Must(err)
			var claims jwt.Claims
			var who secrets.Identity
			s.Must(token.Claims(keys, &claims, &who))
			s.Must(claims.Validate(jwt.Expected{Issuer: "https://id.example", AnyAudience: jwt.Audience{"sts"}, Subject: "spiffe://id.example/team/red/sandbox/" + box.ID}))
			s.Equal(who.Parent, parent)
			s.Equal(claims.Validate(jwt.Expected{Time: time.Now().Add(10 * time.Minute)}), jwt.ErrExpired)
		}
		source.Do("PUT", "network", rule("${e2b.identity.tokens.gcp}")).Expect(http.StatusBadRequest, "does not declare")
	})
}

func TestTheMasterKeyCanBeMovedAndReplaced(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create(withRule(addSecret(h.Client, "key", "v").Placeholder))
		restart := func(lines ...string) {
			h.Configure(keyFile(s, lines...))
			h.Restart()
			s.Pass(time.Second)
		}
		restart("\ufeff"+oldKey, "")
		s.Must(os.Remove(h.Settings.Data(secrets.OwnKeyFile)))
		restart("# since today", newKey, oldKey)
		restart(newKey)
		s.Equal(sent(box), "v")

		// Without the key, secrets are refused and not replaced, and all else works.
		restart(oldKey)
		h.Do("POST", "/secrets", `{"name":"b","value":""}`).Expect(http.StatusConflict, "secrets.key_file")
		h.Create()
		restart("short")
		h.Do("POST", "/secrets", `{"name":"b","value":""}`).Expect(http.StatusInternalServerError, "line 1")
		restart(newKey)
		s.Equal(sent(box), "v")
	})
}

func TestSecretsAreSharedByAClusterAndComeWithAHostThatJoins(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		shared := keyFile(s, newKey)
		a := s.AddNode("a", shared)
		placeholder := addSecret(a.Client, "key", "the cluster's").Placeholder
		b := s.AddHost(testkit.WithBucket)
		addSecret(b.Client, "key", "b's own")
		b.Configure(shared, testkit.WithBucket, testkit.NodeSettings("b"))
		b.Restart()
		s.Pass(2 * time.Second)

		boxes := []*testkit.Sandbox{a.Create(withRule(placeholder + ", ${e2b.secrets.key-b}"))}
		for boxes[len(boxes)-1].Get().Node == boxes[0].Get().Node && len(boxes) < 20 {
			boxes = append(boxes, a.Create(withRule(placeholder+", ${e2b.secrets.key-b}")))
		}
		s.Equal(len(boxes) < 20, true)
		b.Do("POST", "/secrets/key", `{"value":"rotated"}`).Expect(http.StatusOK)
		for _, box := range boxes {
			s.Equal(sent(box), "rotated, b's own")
		}
	})
}

func TestAClusterWithoutAKeyFileRefusesSecrets(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		a := s.AddNode("a")
		a.Do("POST", "/secrets", `{"name":"a","value":""}`).Expect(http.StatusConflict, "secrets.key_file")
		a.TryCreate(withRule("x")).Expect(http.StatusConflict, "secrets.key_file")
	})
}
