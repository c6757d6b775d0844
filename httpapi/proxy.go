package httpapi

import (
	"cmp"
	"context"
	"crypto/subtle"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"strconv"
	"strings"
	"time"

	"agentenv/guest"
	"agentenv/sandbox"
	"agentenv/vmunit"
)

// The headers by which a client names a sandbox and proves its right to it.
const (
	SandboxHeader = "E2b-Sandbox-Id"
	PortHeader    = "E2b-Sandbox-Port"
	TokenHeader   = "X-Access-Token" //nolint:gosec // a header's name
)

// dialLimit bounds the wait for a guest to accept a connection.
const dialLimit = time.Minute

// proxy carries traffic into sandboxes. It buffers neither direction and sets no deadline on a stream.
type proxy struct {
	sandboxes *sandbox.Manager
	transport *http.Transport
}

func newProxy(sandboxes *sandbox.Manager) *proxy {
	return &proxy{sandboxes: sandboxes, transport: &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			host, portText, _ := net.SplitHostPort(address)
			id, _, _ := strings.Cut(host, ".")
			port, _ := strconv.Atoi(portText)
			ctx, cancel := context.WithTimeout(ctx, dialLimit)
			defer cancel()
			return sandboxes.Dial(ctx, id, port)
		},
		MaxIdleConnsPerHost:    8,
		IdleConnTimeout:        time.Minute,
		DisableCompression:     true,
		MaxResponseHeaderBytes: 256 << 10,
	}}
}

// proxyError is the shape of the proxy's own answers. The SDKs look for certain words in them.
type proxyError struct {
	SandboxID string `json:"sandboxId"`
	Message   string `json:"message"`
	Code      int    `json:"code"`
	Port      int    `json:"port,omitempty"`
}

func (e proxyError) write(w http.ResponseWriter) { _ = writeJSON(w, e.Code, e) }

// notRunning is never a 404, which the SDKs would take for a missing file or method.
func notRunning(id string) proxyError {
	return proxyError{SandboxID: id, Code: http.StatusBadGateway, Message: "The sandbox was not found"}
}

func sameToken(offered, token string) bool {
	return subtle.ConstantTimeCompare([]byte(offered), []byte(token)) == 1
}

// serve handles a request that names a sandbox, and reports whether it did.
func (p *proxy) serve(w http.ResponseWriter, r *http.Request) bool {
	id := r.Header.Get(SandboxHeader)
	if id == "" {
		return false
	}
	s, err := p.sandboxes.Get(id)
	health := r.Method == http.MethodGet && r.URL.EscapedPath() == "/health"
	switch envd := strconv.Itoa(guest.EnvdPort); {
	case err != nil:
		notRunning(id).write(w)
	case !health && !sameToken(r.Header.Get(TokenHeader), s.AccessToken):
		proxyError{SandboxID: id, Code: http.StatusUnauthorized, Message: "the sandbox's access token is missing or wrong"}.write(w)
	case cmp.Or(r.Header.Get(PortHeader), envd) != envd:
		proxyError{SandboxID: id, Code: http.StatusBadRequest, Message: unsupported("guest ports").Message}.write(w)
	case s.State != sandbox.Running:
		notRunning(id).write(w)
	default:
		p.forward(w, r, s, guest.EnvdPort)
	}
	return true
}

func (p *proxy) forward(w http.ResponseWriter, r *http.Request, s sandbox.Sandbox, port int) {
	_ = http.NewResponseController(w).EnableFullDuplex() // a command's input and output overlap
	(&httputil.ReverseProxy{
		Transport:     p.transport,
		FlushInterval: -1,
		ErrorLog:      slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
		Rewrite: func(pr *httputil.ProxyRequest) {
			// With the slot in the name, no connection is kept across a pause.
			pr.Out.URL.Scheme, pr.Out.URL.Host = "http", net.JoinHostPort(s.ID+"."+s.Slot, strconv.Itoa(port))
			pr.Out.URL.RawQuery = pr.In.URL.RawQuery
			// What a guest sees is cloned with it.
			pr.Out.Header.Del(TokenHeader)
			pr.Out.Header.Del("X-API-Key")
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			if now, _ := p.sandboxes.Get(s.ID); now.Slot != s.Slot || errors.Is(err, vmunit.ErrStopped) {
				notRunning(s.ID).write(w)
				return
			}
			proxyError{SandboxID: s.ID, Code: http.StatusBadGateway, Message: "The sandbox is running but port is not open", Port: port}.write(w)
		},
	}).ServeHTTP(w, r)
}
