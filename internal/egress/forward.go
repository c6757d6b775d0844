package egress

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httputil"
	"strings"
	"sync"

	"golang.org/x/net/http/httpguts"

	"agentenv/internal/localrpc"
	"agentenv/internal/pipe"
)

// RefusalHeader marks an answer that is ours and not the upstream's.
const RefusalHeader = "Agentenv-Refused"

// forwarder sends the requests of one guest's connection to its upstream.
type forwarder struct {
	service *Service
	opening
	transport *http.Transport
}

func refuse(w http.ResponseWriter, status int, format string, args ...any) {
	w.Header().Set(RefusalHeader, "true")
	http.Error(w, "agentenv: "+fmt.Sprintf(format, args...), status)
}

func (f *forwarder) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	defer f.service.count(f.Sandbox, -1)
	host := strings.TrimSuffix(strings.TrimSuffix(r.Host, ":443"), ".")
	switch {
	case f.service.count(f.Sandbox, 1) > maxRequests:
		refuse(w, http.StatusServiceUnavailable, "the sandbox has %d requests under way to hosts with header rules", maxRequests)
	// A server with many sites goes by Host, and would hand the headers to whichever the guest names.
	case len(host) != len(f.Name) || !strings.EqualFold(host, f.Name):
		refuse(w, http.StatusMisdirectedRequest, "this connection is for %s, which has a header rule, and the request is for another host", f.Name)
	// The answer to a TRACE is the request, with its headers.
	case strings.EqualFold(r.Method, http.MethodTrace), strings.EqualFold(r.Method, "TRACK"), r.Method == http.MethodConnect, r.URL.Opaque != "":
		refuse(w, http.StatusMethodNotAllowed, "a host with a header rule cannot be sent this kind of request")
	default:
		f.forward(w, r)
	}
}

func (f *forwarder) headers(r *http.Request) (map[string]string, error) {
	headers, err := localrpc.Call[map[string]string](r.Context(), f.service.broker, callHeaders, f.Ticket)
	for name, value := range headers {
		if !httpguts.ValidHeaderFieldValue(value) {
			return nil, errors.New("a secret in the header " + name + " has a line break or another control character")
		}
	}
	return headers, err
}

func (f *forwarder) forward(w http.ResponseWriter, r *http.Request) {
	headers, err := f.headers(r)
	if err != nil {
		refuse(w, http.StatusBadGateway, "the request was not sent, because the header rule for %s failed: %v", f.Name, err)
		return
	}
	// The guest is to see the upstream's answer, without a type that net/http has guessed.
	w.Header()["Content-Type"] = nil
	body := pipe.NewDuplex(w, r)
	(&httputil.ReverseProxy{
		Transport: f.transport, FlushInterval: -1, ErrorLog: quiet, BufferPool: buffers{},
		Rewrite: func(pr *httputil.ProxyRequest) {
			out := pr.Out
			out.URL.Scheme, out.URL.Host, out.URL.User, out.URL.RawQuery = "https", f.Name, nil, r.URL.RawQuery
			for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} { // which the library has dropped
				if values := r.Header[name]; values != nil {
					out.Header[name] = values
				}
			}
			for name, value := range headers {
				out.Header.Set(name, value)
			}
		},
		ModifyResponse: func(resp *http.Response) error { body.BeforeAnswer(resp.StatusCode); return nil },
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			body.BeforeAnswer(http.StatusBadGateway)
			refuse(w, http.StatusBadGateway, "the request to %s failed: %v", f.Name, err)
		},
	}).ServeHTTP(w, r)
}

var bufferPool = sync.Pool{New: func() any { return new([32 << 10]byte) }}

// buffers spares each request the allocation of one.
type buffers struct{}

func (buffers) Get() []byte  { return bufferPool.Get().(*[32 << 10]byte)[:] }
func (buffers) Put(b []byte) { bufferPool.Put((*[32 << 10]byte)(b)) }
