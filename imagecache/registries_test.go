package imagecache

import (
	"encoding/pem"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"

	"agentenv/imagecache/registry"
	"agentenv/internal/localrpc"
)

// requireTokens makes the registry give a token for the password, and accept it while the password stays the same and no newer one is due.
func (w *world) requireTokens(password *atomic.Value, generation *atomic.Int64, then func(http.ResponseWriter, *http.Request) bool) {
	w.fail(func(out http.ResponseWriter, r *http.Request) bool {
		token := fmt.Sprint(password.Load(), generation.Load())
		switch _, given, _ := r.BasicAuth(); {
		case r.URL.Path == "/token" && given == password.Load():
			fmt.Fprintf(out, `{"token": %q}`, token)
		case r.Header.Get("Authorization") != "Bearer "+token:
			out.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="%s/token",service="test"`, w.URL))
			out.WriteHeader(http.StatusUnauthorized)
		default:
			return then != nil && then(out, r)
		}
		return true
	})
}

func TestLoginsAndTokensThatExpire(t *testing.T) {
	w := newWorld(t)
	var password atomic.Value
	var generation atomic.Int64
	password.Store("first")
	w.requireTokens(&password, &generation, nil)
	_, err := w.pull(w.small())
	w.refused(err, fs.ErrInvalid, "docker login")

	image, err := w.cache.Pull(t.Context(), Remote{Reference: w.small(), Auth: &authn.AuthConfig{Username: "u", Password: "first"}}, "lease")
	w.must(err)
	for _, change := range []func(){
		func() { generation.Add(1) },
		func() { w.cache.Close(); w.start(w.cache.dir) },
		func() { password.Store("second"); w.login.Store(&authn.AuthConfig{Username: "u", Password: "second"}) },
		func() { password.Store("third"); w.login.Store(&authn.AuthConfig{Username: "u", Password: "third"}) },
	} {
		change()
		w.chill()
		w.expect(treeOf(t, w.cache, image), "a", "1")
	}
}

func TestBlobStorageGetsTheRangeAndNotTheToken(t *testing.T) {
	w, storage := newWorld(t), newStandIn(t, httptest.NewServer)
	storage.fail(func(out http.ResponseWriter, r *http.Request) bool {
		if r.Header.Get("Authorization") != "" {
			t.Error("the token was sent on")
		}
		w.serve(out, r)
		return true
	})
	var password atomic.Value
	password.Store("")
	w.requireTokens(&password, new(atomic.Int64), func(out http.ResponseWriter, r *http.Request) bool {
		if !strings.Contains(r.URL.Path, "/blobs/") {
			return false
		}
		http.Redirect(out, r, storage.URL+r.URL.Path+"?signature=secret", http.StatusTemporaryRedirect)
		return true
	})
	tree := w.cold(w.push("big", packed{blob: haystack(t, 1, 4*mib)}))
	if w.expect(tree, "needle", "found"); w.bytes.Load() > 2*mib {
		t.Errorf("%d bytes were fetched", w.bytes.Load())
	}
	storage.Close()
	w.config.Registries.Outage = time.Second
	w.configure()
	if _, err := fs.ReadFile(tree, "before"); err == nil || strings.Contains(err.Error(), "secret") {
		t.Errorf("got %v", err)
	}
}

// cutShort breaks the connection after some bytes.
type cutShort struct {
	http.ResponseWriter
	left int
}

func (c *cutShort) Write(p []byte) (int, error) {
	if c.left -= len(p); c.left < 0 {
		panic(http.ErrAbortHandler)
	}
	return c.ResponseWriter.Write(p)
}

func TestFaultsThatPass(t *testing.T) {
	w := newWorld(t)
	var calls atomic.Int64
	w.fail(func(out http.ResponseWriter, r *http.Request) bool {
		switch n := calls.Add(1); {
		case n%7 == 1:
			out.WriteHeader(http.StatusTooManyRequests)
		case n%7 == 3:
			out.WriteHeader(http.StatusBadGateway)
		case r.URL.Path != "/v2/":
			w.serve(&cutShort{out, 300_000}, r)
		}
		return true
	})
	w.expect(w.cold(w.push("image", gzipped(haystack(t, 1, mib)))), "after", noise(101, mib/2))
}

func TestRetryAfterIsKept(t *testing.T) {
	w := newWorld(t)
	tree := w.cold(w.small())
	var refusedAt atomic.Pointer[time.Time]
	w.fail(func(out http.ResponseWriter, _ *http.Request) bool {
		if !refusedAt.CompareAndSwap(nil, new(time.Now())) {
			if time.Since(*refusedAt.Load()) < time.Second {
				t.Error("it came back too soon")
			}
			return false
		}
		out.Header().Set("Retry-After", "1")
		out.WriteHeader(http.StatusTooManyRequests)
		return true
	})
	w.expect(tree, "a", "1")
}

func TestAnOutageFailsTheReadAndIsThenForgotten(t *testing.T) {
	w := newWorld(t)
	tree := w.cold(w.small())
	w.config.Registries.Outage = time.Second
	w.configure()
	w.fail(func(_ http.ResponseWriter, r *http.Request) bool { <-r.Context().Done(); return true })
	_, err := fs.ReadFile(tree, "a")
	w.refused(err, localrpc.ErrUnreachable, "stopped answering")
	w.fault.Store(nil)
	w.expect(tree, "a", "1")
}

func TestMirrors(t *testing.T) {
	w, dead, mirror := newWorld(t), newStandIn(t, httptest.NewServer), newStandIn(t, httptest.NewServer)
	dead.Close()
	w.config.Registries.Mirrors = map[string][]string{w.host: {dead.host, mirror.host + "/cache"}}
	w.configure()
	layer := gzipped(haystack(t, 1, 1000))
	mirror.push("cache/image", layer)
	tree := w.cold(w.push("image", layer))
	if w.expect(tree, "needle", "found"); w.requests.Load() != 0 {
		t.Error("the registry was asked for what its mirror has")
	}
	mirror.content.Store("cache/image/blobs/"+registry.DigestOf(layer.blob), gzipped(haystack(t, 2, 1000)).blob)
	w.chill()
	w.expect(tree, "needle", "found")
	w.expect(w.cold(w.small()), "a", "1")
}

func TestTLS(t *testing.T) {
	w := newWorld(t)
	w.config.Registries.PlainHTTP, w.config.Registries.Internal = nil, []string{"127.0.0.1"}
	w.configure()
	_, err := w.pull(w.small())
	w.refused(err, fs.ErrInvalid, "registries.plain_http")

	w.standIn = newStandIn(t, httptest.NewTLSServer)
	_, err = w.pull(w.small())
	w.refused(err, fs.ErrInvalid, "registries.ca_file")
	w.config.Registries.CAs = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: w.Certificate().Raw}))
	w.configure()
	w.expect(w.cold(w.small()), "a", "1")
}
