package httpapi

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"
	"time"

	"agentenv/internal/guest"
	"agentenv/internal/guest/interpreter"
	"agentenv/internal/sandbox"
)

func sameToken(offered, token string) bool {
	return subtle.ConstantTimeCompare([]byte(offered), []byte(token)) == 1
}

// signedURL is a request for a file that carries its own proof.
type signedURL struct {
	query     url.Values
	operation string
}

func parseSignedURL(r *http.Request) (signedURL, bool) {
	s := signedURL{r.URL.Query(), map[string]string{http.MethodGet: "read", http.MethodHead: "read", http.MethodPost: "write"}[r.Method]}
	return s, r.URL.EscapedPath() == "/files" && s.query.Has("signature")
}

// signedWith reports whether the URL was made with a sandbox's token. E2B's scheme is a plain hash with the token inside.
func (s signedURL) signedWith(token string) bool {
	parts := []string{s.query.Get("path"), s.operation, s.query.Get("username"), token}
	if s.query.Has("signature_expiration") {
		parts = append(parts, s.query.Get("signature_expiration"))
	}
	sum := sha256.Sum256([]byte(strings.Join(parts, ":")))
	// A client that did not escape a plus has sent a space.
	offered := strings.ReplaceAll(s.query.Get("signature"), " ", "+")
	return s.operation != "" && sameToken(offered, "v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
}

func (s signedURL) expired() bool {
	end, err := strconv.ParseInt(s.query.Get("signature_expiration"), 10, 64)
	return s.query.Has("signature_expiration") && (err != nil || end < time.Now().Unix())
}

var errBadSignature = refuse(http.StatusUnauthorized, "invalid signature")

// authorize judges a request for a port. proven is false for one that may pass but has shown no right to wake the sandbox.
func authorize(r *http.Request, s sandbox.Sandbox, port int) (proven bool, refusal *Error) {
	if port != guest.EnvdPort {
		if s.Ingress.Private && !sameToken(r.Header.Get(trafficHeader), s.TrafficToken) {
			return false, refuse(http.StatusForbidden, "The sandbox is private, and the %s header is missing or wrong", trafficHeader)
		}
		// Otherwise the address of any of a sandbox's web pages would be enough to run code in it.
		if port == interpreter.Port && strings.HasPrefix(path.Clean(r.URL.Path), "/execute") && !sameToken(r.Header.Get(TokenHeader), s.AccessToken) {
			return false, refuse(http.StatusUnauthorized, "Running code needs the sandbox's access token")
		}
		return true, nil
	}
	signed, isSigned := parseSignedURL(r)
	switch {
	case sameToken(r.Header.Get(TokenHeader), s.AccessToken):
	case r.Method == http.MethodGet && r.URL.EscapedPath() == "/health":
		return false, nil
	case !isSigned:
		return false, refuse(http.StatusUnauthorized, "the sandbox's access token is missing or wrong")
	case !signed.signedWith(s.AccessToken):
		return false, errBadSignature
	case signed.expired():
		return false, refuse(http.StatusUnauthorized, "signature is already expired")
	}
	return true, nil
}

// allowBrowsers opens the agent to pages of any origin, which is safe because no cookie grants anything.
// It reports whether the request was a preflight, and so has been answered.
func allowBrowsers(w http.ResponseWriter, r *http.Request) bool {
	if r.Header.Get("Origin") == "" {
		return false
	}
	h := w.Header()
	h.Set("Access-Control-Allow-Origin", "*")
	h.Set("Access-Control-Expose-Headers", "*")
	if r.Method != http.MethodOptions {
		return false
	}
	h.Set("Access-Control-Allow-Methods", "GET, HEAD, POST")
	h.Set("Access-Control-Allow-Headers", "*, Authorization")
	h.Set("Access-Control-Max-Age", "7200")
	w.WriteHeader(http.StatusNoContent)
	return true
}
