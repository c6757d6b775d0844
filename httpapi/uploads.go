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
	"agentenv/internal/templates"
)

// uploadsPath starts the links to which the SDKs send archives, without a key. The rest is TEMPLATE/HASH/EXPIRY/KEY_ID.
const uploadsPath = "/uploads/"

const maxDrained = 256 << 20

// UploadLink says whether an archive is here, and where to send it.
type UploadLink struct {
	Present bool   `json:"present"`
	URL     string `json:"url"`
}

// sign uses a secret that lasts as long as the process.
func (a *API) sign(path string) string {
	mac := hmac.New(sha256.New, []byte(a.secret))
	mac.Write([]byte(path))
	return hex.EncodeToString(mac.Sum(nil))
}

func (a *API) uploadLink(w http.ResponseWriter, r *http.Request, templateID string) error {
	hash := r.PathValue("hash")
	present, err := a.Templates.Builder.HasUpload(caller(r), templateID, hash)
	if err != nil {
		return err
	}
	link := url.URL{Scheme: "http", Host: r.Host, Path: fmt.Sprintf("%s%s/%s/%d/%s", uploadsPath, templateID, hash, time.Now().Add(templates.UploadTime).Unix(), caller(r).KeyID)}
	if link.RawQuery = "signature=" + a.sign(link.Path); r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https" {
		link.Scheme = "https"
	}
	return writeJSON(w, http.StatusCreated, UploadLink{present, link.String()})
}

func (a *API) upload(w http.ResponseWriter, r *http.Request, v *visit) (err error) {
	if !sameToken(r.URL.Query().Get("signature"), a.sign(r.URL.Path)) {
		return a.fail(w, r, refuse(http.StatusUnauthorized, "the link is not valid, or is from before the server's restart; build again"))
	}
	parts := strings.Split(strings.TrimPrefix(r.URL.Path, uploadsPath), "/")
	if expiry, _ := strconv.ParseInt(parts[2], 10, 64); expiry < time.Now().Unix() {
		return refuse(http.StatusUnauthorized, "the link has expired; build again")
	}
	if v.who = auth.Root; parts[3] != "" {
		if v.who, err = a.Teams.Recall(parts[3]); err != nil {
			return refuse(http.StatusUnauthorized, "%v", err)
		}
	}
	defer keepOpen(r.Context(), true)()
	if !a.underWay.enter("uploads "+v.who.Team, maxTeamUploads) {
		return refuse(http.StatusTooManyRequests, "the team has %d uploads under way already", maxTeamUploads)
	}
	defer a.underWay.leave("uploads " + v.who.Team)
	if r.ContentLength < 0 {
		return refuse(http.StatusLengthRequired, "an upload needs a Content-Length")
	}
	body := unstalled{r.Body, http.NewResponseController(w)}
	if err = a.Templates.Builder.Upload(r.Context(), v.who, parts[0], parts[1], body, r.ContentLength); err != nil && r.ContentLength <= maxDrained {
		_, _ = io.Copy(io.Discard, body) // a sender that is cut off reports its failed write, not our reason
	}
	return err
}

// unstalled fails a body that stops arriving.
type unstalled struct {
	io.Reader
	conn *http.ResponseController
}

func (u unstalled) Read(p []byte) (int, error) {
	_ = u.conn.SetReadDeadline(time.Now().Add(bodyTimeout))
	return u.Reader.Read(p)
}
