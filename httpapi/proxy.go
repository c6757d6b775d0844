package httpapi

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"html"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"agentenv/internal/engine"
	"agentenv/internal/guest"
	"agentenv/internal/pipe"
	"agentenv/internal/sandbox"
	"agentenv/internal/service"
	"agentenv/vmunit"
)

// The headers by which a client names a sandbox and proves its right to it.
const (
	SandboxHeader = "E2b-Sandbox-Id"
	PortHeader    = "E2b-Sandbox-Port"
	TokenHeader   = "X-Access-Token"
	trafficHeader = "E2B-Traffic-Access-Token"
)

const (
	// dialLimit bounds the wait for a guest to accept a connection.
	dialLimit = time.Minute
	// A refused port is tried again, since its server may be starting.
	dialTries, dialPause = 5, 250 * time.Millisecond
)

// proxy carries traffic into sandboxes. It buffers neither direction and sets no deadline on a stream.
type proxy struct {
	manager   *sandbox.Manager
	directory service.Directory
	gateway   *gateway
	throttle  *throttle
	transport *http.Transport
}

func newProxy(manager *sandbox.Manager, directory service.Directory, gateway *gateway, throttle *throttle) *proxy {
	p := &proxy{manager: manager, directory: directory, gateway: gateway, throttle: throttle}
	p.transport = &http.Transport{
		DialContext: p.dial,
		// A guest's certificate names nothing that could be checked, and the link never leaves the host.
		TLSClientConfig:        &tls.Config{InsecureSkipVerify: true},
		TLSHandshakeTimeout:    dialLimit,
		MaxIdleConnsPerHost:    8,
		IdleConnTimeout:        time.Minute,
		DisableCompression:     true,
		MaxResponseHeaderBytes: 256 << 10,
	}
	return p
}

func (p *proxy) dial(ctx context.Context, _, address string) (net.Conn, error) {
	host, portText, _ := net.SplitHostPort(address)
	id, _, _ := strings.Cut(host, ".")
	port, _ := strconv.Atoi(portText)
	ctx, cancel := context.WithTimeout(ctx, dialLimit)
	defer cancel()
	for try := 1; ; try++ {
		conn, err := p.manager.Registry.Dial(ctx, id, port)
		if try == dialTries || !errors.Is(err, syscall.ECONNREFUSED) {
			return conn, err
		}
		time.Sleep(dialPause)
	}
}

// proxyError is the shape of the proxy's own answers. The SDKs look for certain words in them.
type proxyError struct {
	SandboxID string `json:"sandboxId"`
	Message   string `json:"message"`
	Code      int    `json:"code"`
	Port      int    `json:"port,omitempty"`
}

func (e proxyError) write(w http.ResponseWriter, r *http.Request) {
	if e.Code != http.StatusBadGateway {
		infoOf(r.Context()).refusal = &Error{Code: e.Code}
	}
	if e.Code == http.StatusTooManyRequests {
		w.Header().Set("Retry-After", "1")
	}
	if r.Method != http.MethodGet || !strings.HasPrefix(r.Header.Get("Accept"), "text/html") {
		_ = writeJSON(w, e.Code, e)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(e.Code)
	_, _ = fmt.Fprintf(w, "<!doctype html><title>%[1]s</title><h1>%[1]s</h1><p>Sandbox %s</p>\n", html.EscapeString(e.Message), html.EscapeString(e.SandboxID))
}

// notRunning is never a 404, which the SDKs would take for a missing file or method.
func notRunning(id string) proxyError {
	return proxyError{SandboxID: id, Code: http.StatusBadGateway, Message: "The sandbox was not found"}
}

// sandboxHost matches PORT-ID.DOMAIN. The length keeps it from a host such as 10-1.example.
var sandboxHost = regexp.MustCompile(`^(\d{1,5})-([a-z0-9]{12,})\.`)

// target finds whom a request is for. A host name outranks the headers.
func (p *proxy) target(r *http.Request) (id, port string, found bool) {
	envd := strconv.Itoa(guest.EnvdPort)
	if match := sandboxHost.FindStringSubmatch(strings.ToLower(r.Host)); match != nil {
		return match[2], match[1], true
	}
	if id := r.Header.Get(SandboxHeader); id != "" {
		return id, cmp.Or(r.Header.Get(PortHeader), envd), true
	}
	// With one URL for all sandboxes, only its signature says whose a file is.
	if signed, ok := parseSignedURL(r); ok {
		if p.throttle.failuresOf(r).Tokens() < 1 { // a source that keeps failing does not get the costly search
			return "", envd, true
		}
		_ = p.gateway.refresh() // one that is not found is refused below
		return p.signer(signed), envd, true
	}
	// A browser's preflight names the headers that it means to send, but not their values.
	return "", envd, r.Method == http.MethodOptions && strings.Contains(strings.ToLower(r.Header.Get("Access-Control-Request-Headers")), "e2b-sandbox-id")
}

// signer returns the sandbox whose token a URL was made with, if any. A hash cannot be looked up, so each token has to
// be tried: first those of the sandboxes that run, the newest first.
func (p *proxy) signer(signed signedURL) string {
	for _, state := range sandbox.Existing {
		for s := range p.directory.Select(sandbox.Query{States: []sandbox.State{state}, NewestFirst: true}) {
			if signed.signedWith(s.AccessToken) {
				return s.ID
			}
		}
	}
	return ""
}

// serve handles a request that is meant for a sandbox, and reports whether it was.
func (p *proxy) serve(w http.ResponseWriter, r *http.Request) bool {
	id, portText, found := p.target(r)
	if !found {
		return false
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	switch {
	case err != nil || port == 0:
		proxyError{SandboxID: id, Code: http.StatusBadRequest, Message: "The port must be from 1 to 65535"}.write(w, r)
	case port == guest.EnvdPort && allowBrowsers(w, r):
	case id == "":
		writeError(w, r, p.throttle.fail(w, r, errBadSignature))
	default:
		p.admit(w, r, id, int(port))
	}
	return true
}

func (p *proxy) find(id string) (sandbox.Sandbox, error) {
	if c := p.gateway.cluster; c != nil {
		return c.Router.FindForTraffic(id)
	}
	return p.directory.Get(id)
}

func (p *proxy) admit(w http.ResponseWriter, r *http.Request, id string, port int) {
	s, err := p.find(id)
	if err != nil {
		failure(id, err).write(w, r)
		return
	}
	infoOf(r.Context()).who.Team = s.Team
	proven, refusal := authorize(r, s, port)
	if refusal != nil {
		refusal = p.throttle.fail(w, r, refusal)
	} else {
		// Anyone can call a public port, so those calls must not use up the owner's own.
		secret := proven && (port == guest.EnvdPort || s.Ingress.Private || sameToken(r.Header.Get(TokenHeader), s.AccessToken))
		defer keepOpen(r.Context(), secret)()
		for of, limit := range map[string]int{"sandbox " + s.ID: maxSandboxStreams, "team " + s.Team: maxTeamStreams} {
			if key := fmt.Sprint("streams ", of, secret); p.throttle.underWay.enter(key, limit) {
				defer p.throttle.underWay.leave(key)
			} else {
				proven, refusal = false, refuse(http.StatusTooManyRequests, "Too many requests are under way for this sandbox or its team")
			}
		}
	}
	if refusal != nil && port == guest.EnvdPort {
		writeError(w, r, refusal) // in envd's shape
		return
	}
	if refusal != nil {
		failure(id, refusal).write(w, r)
		return
	}
	if err := p.gateway.traffic(w, r, id, proven, func(r *http.Request) (err error) {
		s, err = p.manager.Registry.Get(id)
		if proven {
			s, err = p.manager.Wake(r.Context(), id)
		}
		if err == nil && s.State == sandbox.Running {
			p.forward(w, r, s, port)
		} else if err == nil {
			notRunning(id).write(w, r)
		}
		return err
	}); err != nil {
		failure(id, err).write(w, r)
	}
}

func failure(id string, err error) proxyError {
	if errors.Is(err, sandbox.ErrNotFound) {
		return notRunning(id)
	}
	refusal := toError(err)
	return proxyError{SandboxID: id, Code: refusal.Code, Message: refusal.Message}
}

func (p *proxy) forward(w http.ResponseWriter, r *http.Request, s sandbox.Sandbox, port int) {
	ctx, done := p.manager.Registry.Guard(r.Context(), s.ID)
	defer done()
	r = r.WithContext(ctx) // the server looks at the body of its own copy
	recording := record(p.manager.History, s, r, port)
	defer recording.close()
	body := pipe.NewDuplex(w, r)
	(&httputil.ReverseProxy{
		Transport:     p.transport,
		FlushInterval: -1,
		ErrorLog:      slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
		Rewrite:       func(pr *httputil.ProxyRequest) { rewrite(pr, s, port); recording.tag(pr.Out) },
		ModifyResponse: func(resp *http.Response) error {
			body.BeforeAnswer(resp.StatusCode)
			recording.watch(resp)
			if port == guest.EnvdPort { // a signed URL shows a guest's file on the API's origin, which is the dashboard's too
				resp.Header.Set("Content-Security-Policy", "sandbox allow-downloads allow-scripts allow-popups allow-forms")
				resp.Header.Del("Clear-Site-Data")
			}
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			body.BeforeAnswer(http.StatusBadGateway)
			if cause := context.Cause(ctx); errors.Is(cause, engine.ErrUnreachable) {
				proxyError{SandboxID: s.ID, Code: http.StatusBadGateway, Message: "The sandbox is running, but " + cause.Error()}.write(w, r)
				return
			}
			if now, _ := p.manager.Registry.Get(s.ID); r.Context().Err() != nil || now.Slot != s.Slot || errors.Is(err, vmunit.ErrStopped) {
				notRunning(s.ID).write(w, r)
				return
			}
			proxyError{SandboxID: s.ID, Code: http.StatusBadGateway, Message: "The sandbox is running but port is not open", Port: port}.write(w, r)
		},
	}).ServeHTTP(w, r)
}

func rewrite(pr *httputil.ProxyRequest, s sandbox.Sandbox, port int) {
	out := pr.Out
	// With the slot in the name, no connection is kept across a pause.
	out.URL.Scheme, out.URL.Host = "http", net.JoinHostPort(s.ID+"."+s.Slot, strconv.Itoa(port))
	out.URL.RawQuery = pr.In.URL.RawQuery
	// What a guest sees is cloned with it, so our secrets stay outside. An application's own headers pass.
	out.Header.Del(trafficHeader)
	if out.Header.Get(TokenHeader) == s.AccessToken {
		out.Header.Del(TokenHeader)
	}
	if port == guest.EnvdPort {
		out.Header.Del("X-API-Key")
		return
	}
	pr.SetXForwarded()
	if slices.Contains(s.Ingress.TLSPorts, port) {
		out.URL.Scheme = "https"
	}
	if s.Ingress.MaskHost != "" {
		out.Host = maskedHost(s.Ingress.MaskHost, strconv.Itoa(port))
	}
}
