package httpapi

import (
	"encoding/json"
	"net/http"

	"agentenv/internal/secrets"
	"agentenv/vmunit/network"
)

// The receivers of identity tokens read these two without a key.
const (
	keySetPath    = "/.well-known/jwks.json"
	discoveryPath = "/.well-known/openid-configuration"
)

const (
	tokenType              = "JWT-SVID"
	maxTokens, maxAudience = 16, 1024
)

// parseIAM returns the audience of each token that a create declares.
func parseIAM(raw json.RawMessage) (audiences map[string]string, err error) {
	iam, err := decodeStrictly[struct {
		Tokens map[string]struct {
			Audience  string `json:"audience"`
			TokenType string `json:"tokenType"`
		} `json:"tokens"`
	}](raw, "iam")
	if err != nil || len(iam.Tokens) == 0 {
		return nil, err
	}
	if len(iam.Tokens) > maxTokens {
		return nil, badRequest("iam.tokens has %d tokens, and the limit is %d", len(iam.Tokens), maxTokens)
	}
	audiences = map[string]string{}
	for name, token := range iam.Tokens {
		if !secrets.ValidTokenName(name) {
			return nil, badRequest("iam.tokens: a name must have up to 128 bytes, and no brace or control character, unlike %.80q", name)
		}
		if token.TokenType != tokenType || token.Audience == "" || len(token.Audience) > maxAudience {
			return nil, badRequest("iam.tokens: %q needs the tokenType %s, and an audience of up to %d bytes", name, tokenType, maxAudience)
		}
		audiences[name] = token.Audience
	}
	return audiences, nil
}

// checkTokensDeclared refuses a rule that could never work, since tokens are declared only at create.
func checkTokensDeclared(policy network.Egress, audiences map[string]string) error {
	for host, headers := range policy.Rules {
		for _, value := range headers {
			if _, err := secrets.Expand(value, func(p secrets.Placeholder) (string, error) {
				if p.IsToken && audiences[p.Name] == "" {
					return "", badRequest("network.rules for %s names the token %q, which the sandbox's iam does not declare", host, p.Name)
				}
				return "", nil
			}); err != nil {
				return err
			}
		}
	}
	return nil
}

// publishKeys answers as OpenID Connect's discovery has it, which is how clouds come to trust an issuer.
func (a *API) publishKeys(w http.ResponseWriter, r *http.Request) error {
	if r.URL.Path == discoveryPath {
		return writeJSON(w, http.StatusOK, map[string]any{
			"issuer": a.Exits.Issuer, "jwks_uri": a.Exits.Issuer + keySetPath, "response_types_supported": []string{"id_token"},
			"subject_types_supported": []string{"public"}, "id_token_signing_alg_values_supported": []any{secrets.SigningAlgorithm},
		})
	}
	keys, err := a.Exits.Vault.KeySet()
	if err != nil { // the cause is for the operator, who finds it in the log, and for callers with a key
		return refuse(http.StatusServiceUnavailable, "this server cannot sign identity tokens now")
	}
	w.Header().Set("Cache-Control", "max-age=300")
	return writeJSON(w, http.StatusOK, keys)
}
