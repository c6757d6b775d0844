package egress

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"agentenv/internal/certs"
)

const name = "api.example"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func dialer(l net.Listener) func(context.Context) (net.Conn, error) {
	return func(ctx context.Context) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", l.Addr().String())
	}
}

// path is a guest's way through the broker and the service to one upstream.
type path struct {
	guest   *tls.Config
	dial    func(context.Context) (net.Conn, error)
	value   atomic.Pointer[string] // nil makes the rule fail
	reached atomic.Int32
	broker  *httptest.Server
}

// newPath gives the upstream a certificate for certified, from a CA that the host trusts or not.
func newPath(t *testing.T, certified string, trusted, http2 bool, upstream http.HandlerFunc) *path {
	p := new(path)
	p.value.Store(new("key-1"))
	guestCA, publicCA := must(certs.ParseGuestCA(must(certs.NewGuestCA()))), must(certs.ParseGuestCA(must(certs.NewGuestCA())))
	pair := must(publicCA.Issue(certified))
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { p.reached.Add(1); upstream(w, r) }))
	server.TLS, server.EnableHTTP2, server.Config.ErrorLog = &tls.Config{Certificates: []tls.Certificate{must(tls.X509KeyPair(pair, pair))}}, http2, quiet
	if http2 {
		server.TLS.NextProtos = []string{"h2", "http/1.1"}
	}
	server.StartTLS()
	t.Cleanup(server.Close)

	broker := new(Broker)
	if trusted {
		broker.Roots = publicCA.PEM()
	}
	p.broker = httptest.NewServer(broker.Handler())
	t.Cleanup(p.broker.Close)
	service := httptest.NewServer(NewService(dialer(p.broker.Listener)).Handler())
	t.Cleanup(service.Close)
	broker.Dial = dialer(service.Listener)

	relay := must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = relay.Close() })
	go func() {
		for conn, err := relay.Accept(); err == nil; conn, err = relay.Accept() {
			go broker.Carry(t.Context(), Flow{Sandbox: "one", Name: name, Certificate: must(guestCA.Issue(name)), Guest: conn, Dial: dialer(server.Listener), Headers: p.headers})
		}
	}()
	p.dial, p.guest = dialer(relay), &tls.Config{ServerName: name, RootCAs: x509.NewCertPool()}
	p.guest.RootCAs.AppendCertsFromPEM([]byte(guestCA.PEM()))
	return p
}

func (p *path) headers() (map[string]string, error) {
	if value := p.value.Load(); value != nil {
		return map[string]string{"authorization": *value}, nil
	}
	return nil, errors.New("the secret is missing")
}

func (p *path) client(http2 bool) *http.Client {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) { return p.dial(ctx) }
	return &http.Client{Transport: &http.Transport{DialContext: dial, TLSClientConfig: p.guest.Clone(), ForceAttemptHTTP2: http2}}
}

// raw sends bytes as they are, and returns the first answer with the connection.
func (p *path) raw(t *testing.T, request string) (status int, body string, conn *bufio.ReadWriter) {
	t.Helper()
	secure := tls.Client(must(p.dial(t.Context())), p.guest)
	t.Cleanup(func() { _ = secure.Close() })
	must(io.WriteString(secure, strings.ReplaceAll(request, "\n", "\r\n")))
	conn = bufio.NewReadWriter(bufio.NewReader(secure), bufio.NewWriter(secure))
	resp, err := http.ReadResponse(conn.Reader, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	return resp.StatusCode, string(must(io.ReadAll(resp.Body))), conn
}

func echo(w http.ResponseWriter, r *http.Request) {
	fmt.Fprint(w, r.Header["Authorization"], r.Header["X-Forwarded-For"], r.Host, r.RequestURI)
}

func eachProtocol(t *testing.T, test func(t *testing.T, guest, upstream bool)) {
	for _, guest := range []bool{false, true} {
		for _, upstream := range []bool{false, true} {
			t.Run(fmt.Sprintf("HTTP2 in the guest %v and upstream %v", guest, upstream), func(t *testing.T) { test(t, guest, upstream) })
		}
	}
}

func TestEachRequestGetsTheValueOfItsMoment(t *testing.T) {
	eachProtocol(t, func(t *testing.T, guest, upstream bool) {
		p := newPath(t, name, true, upstream, echo)
		client := p.client(guest)
		for _, value := range []string{"key-1", "key-2"} {
			p.value.Store(&value)
			req := must(http.NewRequestWithContext(t.Context(), "GET", "https://"+name+"/a%2Fb/../c?x=1;y=%zz", nil))
			req.Header = http.Header{"Authorization": {"the guest's"}, "X-Forwarded-For": {"theirs"}}
			resp, err := client.Do(req)
			if err != nil {
				t.Fatal(err)
			}
			got, want := string(must(io.ReadAll(resp.Body))), "["+value+"] [theirs]"+name+"/a%2Fb/../c?x=1;y=%zz"
			if _ = resp.Body.Close(); got != want || (resp.ProtoMajor == 2) != guest {
				t.Errorf("got %q over %s, want %q", got, resp.Proto, want)
			}
		}
	})
}

func TestBodiesStreamBothWaysWithTrailers(t *testing.T) {
	eachProtocol(t, func(t *testing.T, guest, upstream bool) {
		p := newPath(t, name, true, upstream, func(w http.ResponseWriter, r *http.Request) {
			_ = http.NewResponseController(w).EnableFullDuplex()
			for lines := bufio.NewScanner(r.Body); lines.Scan(); {
				fmt.Fprintln(w, strings.ToUpper(lines.Text()))
				_ = http.NewResponseController(w).Flush()
			}
			w.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
		})
		body, send := io.Pipe()
		go fmt.Fprintln(send, "one")
		resp, err := p.client(guest).Do(must(http.NewRequestWithContext(t.Context(), "POST", "https://"+name, body)))
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		answers := bufio.NewReader(resp.Body)
		got := must(answers.ReadString('\n'))
		fmt.Fprintln(send, "two")
		_ = send.Close()
		if got += string(must(io.ReadAll(answers))); got != "ONE\nTWO\n" || resp.Trailer.Get("Grpc-Status") != "0" {
			t.Errorf("got %q with the trailers %v", got, resp.Trailer)
		}
	})
}

func TestAWebSocketGetsTheHeaderAndThenCarriesBytes(t *testing.T) {
	p := newPath(t, name, true, true, func(w http.ResponseWriter, r *http.Request) {
		conn, buffered, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
		line, _ := buffered.ReadString('\n')
		fmt.Fprint(conn, r.Header.Get("Authorization"), " ", line)
	})
	status, _, conn := p.raw(t, "GET / HTTP/1.1\nHost: "+name+"\nConnection: Upgrade\nUpgrade: websocket\n\n")
	fmt.Fprintln(conn, "hello")
	_ = conn.Flush()
	if got, _ := conn.ReadString('\n'); status != http.StatusSwitchingProtocols || got != "key-1 hello\n" {
		t.Errorf("got %d %q", status, got)
	}
}

func TestARequestThatCouldLeakTheHeaderIsNotSent(t *testing.T) {
	p := newPath(t, name, true, false, echo)
	for request, want := range map[string]int{
		"GET / HTTP/1.1\nHost: other.example":                     http.StatusMisdirectedRequest,
		"GET / HTTP/1.1\nHost: " + name + ":8443":                 http.StatusMisdirectedRequest,
		"GET / HTTP/1.0":                                          http.StatusMisdirectedRequest,
		"GET https://other.example/ HTTP/1.1\nHost: " + name:      http.StatusMisdirectedRequest,
		"GET / HTTP/1.1\nHost: " + name + "\nHost: other.example": http.StatusBadRequest,
		"GET https:other.example HTTP/1.1\nHost: " + name:         http.StatusMethodNotAllowed,
		"TRACE / HTTP/1.1\nHost: " + name:                         http.StatusMethodNotAllowed,
		"CONNECT " + name + ":443 HTTP/1.1\nHost: " + name:        http.StatusMethodNotAllowed,
	} {
		if status, body, _ := p.raw(t, request+"\n\n"); status != want || p.reached.Load() != 0 {
			t.Fatalf("%q got %d %s", request, status, body)
		}
	}
	// Naming the header as one for this hop does not remove it, and another spelling of the host is the same host.
	if _, body, _ := p.raw(t, "GET / HTTP/1.1\nHost: API.example:443\nConnection: Authorization\n\n"); !strings.HasPrefix(body, "[key-1]") {
		t.Errorf("got %q", body)
	}
}

func TestAFailureSaysWhyAndSendsNothing(t *testing.T) {
	missing, broken := newPath(t, name, true, false, echo), newPath(t, name, true, false, echo)
	missing.value.Store(nil)
	broken.value.Store(new("key-1\r\nX-Other: 1"))
	for words, p := range map[string]*path{
		"the secret is missing": missing, "line break": broken,
		"unknown authority": newPath(t, name, false, false, echo), "not " + name: newPath(t, "other.example", true, false, echo),
	} {
		status, body, _ := p.raw(t, "GET / HTTP/1.1\nHost: "+name+"\n\n")
		if status != http.StatusBadGateway || !strings.Contains(body, words) || strings.Contains(body, "key-1") || p.reached.Load() != 0 {
			t.Errorf("want %q, and got %d %s", words, status, body)
		}
	}
}

func TestTheBrokerAnswersOnlyForATicket(t *testing.T) {
	p := newPath(t, name, true, false, echo)
	p.raw(t, "GET / HTTP/1.1\nHost: "+name+"\n\n")
	for _, call := range []string{callHeaders, callDial} {
		resp, err := http.DefaultClient.Do(must(http.NewRequestWithContext(t.Context(), "POST", p.broker.URL+call, strings.NewReader(`""`))))
		if err != nil {
			t.Fatal(err)
		}
		body := string(must(io.ReadAll(resp.Body)))
		if _ = resp.Body.Close(); !strings.Contains(body, "has ended") {
			t.Errorf("%s answered %s", call, body)
		}
	}
}
