package httpapi

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/build"
)

// UploadsPath starts the links to which the SDKs send archives, without a key. The rest is TEMPLATE/HASH/EXPIRY/KEY_ID.
const UploadsPath = "/uploads/"

const maxDrained = 256 << 20

// UploadLink says whether an archive is here, and where to send it.
type UploadLink struct {
	Present bool   `json:"present"`
	URL     string `json:"url"`
}

// uploadRoutes give out the links for archives, and receive them.
type uploadRoutes struct {
	builder  *build.Builder
	teams    *auth.Teams
	throttle *throttle
	// secret signs the links, and lasts as long as the process.
	secret string
}

func (h uploadRoutes) sign(path string) string {
	mac := hmac.New(sha256.New, []byte(h.secret))
	mac.Write([]byte(path))
	return hex.EncodeToString(mac.Sum(nil))
}

func (h uploadRoutes) link(w http.ResponseWriter, r *http.Request, templateID string) error {
	hash := r.PathValue("hash")
	present, err := h.builder.Jobs.HasUpload(caller(r), templateID, hash)
	if err != nil {
		return err
	}
	link := url.URL{Scheme: "http", Host: r.Host, Path: fmt.Sprintf("%s%s/%s/%d/%s", UploadsPath, templateID, hash, time.Now().Add(build.UploadTime).Unix(), caller(r).KeyID)}
	link.RawQuery = "signature=" + h.sign(link.Path)
	if r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https" {
		link.Scheme = "https"
	}
	return writeJSON(w, http.StatusCreated, UploadLink{present, link.String()})
}

func (h uploadRoutes) receive(w http.ResponseWriter, r *http.Request) (err error) {
	info := infoOf(r.Context())
	if !sameToken(r.URL.Query().Get("signature"), h.sign(r.URL.Path)) {
		return h.throttle.fail(w, r, refuse(http.StatusUnauthorized, "the link is not valid, or is from before the server's restart; build again"))
	}
	parts := strings.Split(strings.TrimPrefix(r.URL.Path, UploadsPath), "/")
	if expiry, _ := strconv.ParseInt(parts[2], 10, 64); expiry < time.Now().Unix() {
		return refuse(http.StatusUnauthorized, "the link has expired; build again")
	}
	info.who = auth.Root
	if parts[3] != "" {
		if info.who, err = h.teams.IdentifyByID(parts[3]); err != nil {
			return refuse(http.StatusUnauthorized, "%v", err)
		}
	}
	defer keepOpen(r.Context(), true)()
	if !h.throttle.underWay.enter("uploads "+info.who.Team, maxTeamUploads) {
		return refuse(http.StatusTooManyRequests, "the team has %d uploads under way already", maxTeamUploads)
	}
	defer h.throttle.underWay.leave("uploads " + info.who.Team)
	if r.ContentLength < 0 {
		return refuse(http.StatusLengthRequired, "an upload needs a Content-Length")
	}
	body := deadlineReader{r.Body, http.NewResponseController(w)}
	if err = h.builder.Upload(r.Context(), info.who, parts[0], parts[1], body, r.ContentLength); err != nil && r.ContentLength <= maxDrained {
		_, _ = io.Copy(io.Discard, body) // a sender that is cut off reports its failed write, not our reason
	}
	return err
}

// deadlineReader fails a body that stops arriving.
type deadlineReader struct {
	io.Reader
	conn *http.ResponseController
}

func (u deadlineReader) Read(p []byte) (int, error) {
	_ = u.conn.SetReadDeadline(time.Now().Add(bodyTimeout))
	return u.Reader.Read(p)
}
