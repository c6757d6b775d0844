package httpapi

import (
	"cmp"
	"net/http"
	"strings"

	"agentenv/internal/auth"
)

// A session's token travels in a header and never in a cookie. So no other site can make a browser send it, and no guest's page on a sibling domain can read or replace it.
const (
	// SignInCodesPath makes a SignIn with a code.
	SignInCodesPath = "/sign-in-codes"
	sessionPath     = "/session"
)

// SignIn is what a browser needs to get a session, or the session's token.
type SignIn struct {
	Code  string `json:"code,omitempty"`
	Token string `json:"token,omitempty"`
}

func credentialOf(r *http.Request) string {
	// Prometheus can send a bearer token, and not every version another header.
	bearer, _ := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	return cmp.Or(r.Header.Get("X-API-Key"), bearer)
}

func isSession(credential string) bool { return strings.HasPrefix(credential, auth.SessionPrefix) }

// sessionRoutes change nothing of a team's, so a key of any role may use them.
type sessionRoutes struct {
	auth.Sessions
	gateway  *gateway
	throttle *throttle
}

func (h sessionRoutes) routes() []route {
	return []route{{http.MethodPost, SignInCodesPath, h.newCode}, {http.MethodGet, sessionPath, describeCaller}, {http.MethodDelete, sessionPath, h.end}}
}

func (h sessionRoutes) identify(credential string) (auth.Caller, error) {
	if isSession(credential) {
		return h.Identify(credential)
	}
	return h.Teams.Identify(credential)
}

func (h sessionRoutes) newCode(w http.ResponseWriter, r *http.Request, _ string) error {
	req, err := readJSON[struct {
		KeyID string `json:"keyID"`
	}](w, r)
	who := caller(r)
	switch {
	case err != nil:
		return err
	case isSession(credentialOf(r)):
		return refuse(http.StatusForbidden, "a session cannot make another; this takes an API key")
	case who.Local == (req.KeyID == ""):
		return badRequest("keyID is required on the local socket, and refused elsewhere")
	}
	code, err := h.NewCode(cmp.Or(req.KeyID, who.KeyID))
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusCreated, SignIn{Code: code})
}

// redeem is served without a key. The code is in its place.
func (h sessionRoutes) redeem(w http.ResponseWriter, r *http.Request) error {
	if err := h.gateway.refresh(); err != nil {
		return err
	}
	who, token, err := h.Redeem(credentialOf(r))
	if auth.IsNotValid(err) {
		return h.throttle.fail(w, r, refuse(http.StatusUnauthorized, "%v", err))
	} else if err != nil {
		return err
	}
	infoOf(r.Context()).who = who
	return writeJSON(w, http.StatusCreated, SignIn{Token: token})
}

func describeCaller(w http.ResponseWriter, r *http.Request, _ string) error {
	who := caller(r)
	return writeJSON(w, http.StatusOK, map[string]any{"team": who.Team, "role": who.Role, "keyID": who.KeyID, "operator": who.Operator()})
}

func (h sessionRoutes) end(w http.ResponseWriter, r *http.Request, _ string) error {
	if !isSession(credentialOf(r)) {
		return badRequest("this is an API key, which has to be revoked instead")
	}
	return noContent(w, h.End(credentialOf(r)))
}
