package httpapi

import (
	"net/http"
	"regexp"
	"strings"

	"github.com/julienschmidt/httprouter"

	"agentenv/internal/timing"
)

func noRoute(w http.ResponseWriter, r *http.Request) {
	writeError(w, r, refuse(http.StatusNotFound, "agentenv has no route %.20s %.200q", r.Method, r.URL.Path))
}

func (rt route) serve(w http.ResponseWriter, r *http.Request, name string) {
	ctx, timings := timing.With(r.Context())
	if err := rt.handle(timed{w, timings}, r.WithContext(ctx), name); err != nil {
		writeError(w, r, err)
	}
}

// timed tells the client where the time went.
type timed struct {
	http.ResponseWriter
	timings *timing.Timings
}

func (w timed) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w timed) WriteHeader(status int) {
	if parts := w.timings.String(); parts != "" {
		w.Header().Set(timing.Header, parts)
	}
	w.ResponseWriter.WriteHeader(status)
}

func newRouter(routes []route) http.Handler {
	// No redirects: the Python client does not follow them.
	router := &httprouter.Router{HandleMethodNotAllowed: true, NotFound: http.HandlerFunc(noRoute)}
	router.MethodNotAllowed = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		writeError(w, r, refuse(http.StatusMethodNotAllowed, "the route %.200q does not take %.20s", r.URL.Path, r.Method))
	})
	// A reference can have a slash in it, which not every client escapes, so those routes share a catch-all.
	withRef, patterns := map[[2]string][]route{}, map[string]*regexp.Regexp{}
	asPattern := strings.NewReplacer("{ref}", "(?P<ref>.*)", "{", "(?P<", "}", ">[^/]+)")
	for _, rt := range routes {
		if root, _, ok := strings.Cut(rt.path, "/templates/"); ok {
			key := [2]string{rt.method, root + "/templates/*rest"}
			withRef[key], patterns[rt.path] = append(withRef[key], rt), regexp.MustCompile("^"+asPattern.Replace(rt.path)+"$")
			continue
		}
		router.Handle(rt.method, strings.Replace(rt.path, "{id}", ":id", 1), func(w http.ResponseWriter, r *http.Request, p httprouter.Params) {
			rt.serve(w, r, p.ByName("id"))
		})
	}
	for key, group := range withRef {
		router.HandlerFunc(key[0], key[1], func(w http.ResponseWriter, r *http.Request) {
			for _, rt := range group {
				if match := patterns[rt.path].FindStringSubmatch(r.URL.Path); match != nil {
					for i, name := range patterns[rt.path].SubexpNames() {
						r.SetPathValue(name, match[i])
					}
					rt.serve(w, r, r.PathValue("ref"))
					return
				}
			}
			noRoute(w, r)
		})
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPatch && strings.Contains(r.URL.Path, "/templates/") {
			writeError(w, r, refuse(http.StatusNotImplemented, "agentenv does not publish templates; the operator can share one with all teams as shared/NAME"))
			return
		}
		router.ServeHTTP(w, r)
	})
}
