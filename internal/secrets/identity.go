package secrets

import (
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"agentenv/internal/ids"
)

// A token is valid from a little before it is made, for receivers whose clocks are behind.
const tokenLife, clockSkew = 5 * time.Minute, time.Minute

// SigningAlgorithm is that of identity tokens.
const SigningAlgorithm = jose.ES256

// Identity is what a token says of a sandbox.
type Identity struct {
	Issuer   string `json:"iss"`
	Subject  string `json:"sub"`
	Team     string `json:"team"`
	Sandbox  string `json:"sandbox_id"`
	Template string `json:"template_id"`
	Parent   string `json:"parent_id,omitempty"`
}

// Token returns a new JWT-SVID.
func (v *Vault) Token(who Identity, audience string) (string, error) {
	k, err := v.current()
	if err != nil {
		return "", err
	}
	key := jose.SigningKey{Algorithm: SigningAlgorithm, Key: jose.JSONWebKey{Key: k.signing, KeyID: k.id}}
	signer, err := jose.NewSigner(key, new(jose.SignerOptions).WithType("JWT"))
	if err != nil {
		return "", err
	}
	now := time.Now()
	return jwt.Signed(signer).Claims(who).Claims(jwt.Claims{
		Audience: jwt.Audience{audience}, ID: ids.New(),
		IssuedAt: jwt.NewNumericDate(now), NotBefore: jwt.NewNumericDate(now.Add(-clockSkew)), Expiry: jwt.NewNumericDate(now.Add(tokenLife)),
	}).Serialize()
}

// KeySet returns the public key by which tokens are verified.
func (v *Vault) KeySet() (jose.JSONWebKeySet, error) {
	k, err := v.current()
	if err != nil {
		return jose.JSONWebKeySet{}, err
	}
	return jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: k.signing.Public(), KeyID: k.id, Algorithm: string(SigningAlgorithm), Use: "sig"}}}, nil
}
