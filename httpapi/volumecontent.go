package httpapi

import (
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"agentenv/internal/localrpc"
	"agentenv/internal/volumestore"
)

// contentError is the error shape of E2B's content API, whose code is a string.
type contentError struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

// writeContentError is writeError for the routes below /volumecontent.
func writeContentError(w http.ResponseWriter, r *http.Request, err error) {
	e := toError(err)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		e = refuse(http.StatusNotFound, "%v", err)
	case errors.Is(err, localrpc.ErrExists):
		e = refuse(http.StatusConflict, "%v", err)
	}
	infoOf(r.Context()).refusal = e
	if e.Code >= http.StatusInternalServerError && e.Code != http.StatusInsufficientStorage {
		slog.Warn("request failed", "method", r.Method, "path", loggedPath(r), "status", e.Code, "error", err)
	}
	if e.Code == http.StatusTooManyRequests {
		w.Header().Set("Retry-After", "1")
	}
	_ = writeJSON(w, e.Code, contentError{strings.ReplaceAll(strings.ToLower(http.StatusText(e.Code)), " ", "_"), e.Message})
}

// serveVolumeContent answers a request for /volumecontent/ID/KIND. Its errors are for writeContentError.
func serveVolumeContent(w http.ResponseWriter, r *http.Request, store *volumestore.Client, id, kind string) error {
	req, err := parseContentRequest(id, r.URL.Query())
	if err != nil {
		return err
	}
	return contentCall{w, r, store, req}.serve(kind)
}

func parseContentRequest(id string, query url.Values) (req volumestore.Request, err error) {
	req = volumestore.Request{Volume: id, Path: query.Get("path"), Depth: 1}
	if req.Path == "" || !utf8.ValidString(req.Path) {
		return req, badRequest("the parameter path is required, and must be UTF-8")
	}
	var depth *uint32
	for name, field := range map[string]**uint32{"uid": &req.UID, "gid": &req.GID, "mode": &req.Mode, "depth": &depth} {
		if !query.Has(name) {
			continue
		}
		n, err := strconv.ParseUint(query.Get(name), 10, 32)
		if err != nil {
			return req, badRequest("%s must be a decimal number below 2^32, not %.40q", name, query.Get(name))
		}
		*field = new(uint32(n))
	}
	if depth != nil {
		req.Depth = max(1, int(*depth))
	}
	if query.Has("force") {
		if req.Force, err = strconv.ParseBool(query.Get("force")); err != nil {
			return req, badRequest("force must be true or false, not %.40q", query.Get("force"))
		}
	}
	return req, nil
}

// contentCall is one request of the content API.
type contentCall struct {
	w     http.ResponseWriter
	r     *http.Request
	store *volumestore.Client
	req   volumestore.Request
}

func (c contentCall) serve(kind string) (err error) {
	ctx := c.r.Context()
	var entry volumestore.Entry
	status := http.StatusOK
	switch c.r.Method + " " + kind {
	case "GET path":
		entry, err = c.store.Stat(ctx, c.req)
	case "PATCH path":
		if c.req.Metadata, err = readJSON[volumestore.Metadata](c.w, c.r); err == nil {
			entry, err = c.store.Change(ctx, c.req)
		}
	case "DELETE path":
		return noContent(c.w, c.store.Remove(ctx, c.req))
	case "GET dir":
		listing, err := c.store.ReadDir(ctx, c.req)
		if err == nil {
			c.stream("application/json", listing)
		}
		return err
	case "POST dir":
		status = http.StatusCreated
		entry, err = c.store.Mkdir(ctx, c.req)
	case "GET file":
		content, size, err := c.store.Read(ctx, c.req)
		if err == nil {
			c.w.Header().Set("Content-Length", strconv.FormatInt(size, 10))
			c.stream("application/octet-stream", content)
		}
		return err
	case "PUT file":
		status = http.StatusCreated
		entry, err = c.upload()
	default:
		return refuse(http.StatusMethodNotAllowed, "the content API has no route %.20s %.200q", c.r.Method, c.r.URL.Path)
	}
	if err != nil {
		return err
	}
	return writeJSON(c.w, status, entry)
}

func (c contentCall) stream(contentType string, body io.ReadCloser) {
	defer body.Close()
	c.w.Header().Set("Content-Type", contentType)
	c.w.Header().Set("X-Content-Type-Options", "nosniff")
	c.w.WriteHeader(http.StatusOK)
	download(c.w, body)
}

func (c contentCall) upload() (volumestore.Entry, error) {
	conn := http.NewResponseController(c.w)
	body := &lentBody{from: deadlineReader{c.r.Body, conn}, conn: conn}
	entry, err := c.store.Write(c.r.Context(), c.req, body)
	switch readErr := body.takeBack(); {
	case err == nil:
	case readErr == nil:
		_, _ = io.CopyN(io.Discard, body.from, maxDrained) // a sender that is cut off reports its failed write, not our reason
	case !errors.Is(readErr, io.EOF):
		err = badRequest("read the body: %v", readErr)
	}
	return entry, err
}

// lentBody is a request's body that is being sent on. The transport may go on reading after its call has failed.
type lentBody struct {
	mu   sync.Mutex
	from io.Reader
	conn *http.ResponseController
	err  error
}

func (b *lentBody) Read(p []byte) (n int, _ error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.err == nil {
		if n, b.err = b.from.Read(p); errors.Is(b.err, io.EOF) {
			_ = b.conn.SetReadDeadline(time.Time{}) // left in place, it would cancel a slow sync
		}
	}
	return n, b.err
}

// takeBack fails all further reads, and returns the error with which the body has ended, if it has.
func (b *lentBody) takeBack() (err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	err, b.err = b.err, http.ErrBodyReadAfterClose
	return err
}
