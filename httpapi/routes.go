package httpapi

import (
	"net/http"
	"regexp"
	"strings"

	"github.com/julienschmidt/httprouter"

	"agentenv/internal/auth"
	"agentenv/internal/timing"
)

// handler answers a request, or returns the error to answer with. name is the path's {id} or {ref}.
type handler func(w http.ResponseWriter, r *http.Request, name string) error

type route struct {
	method, path string
	handle       handler
}

const reservePath = "/v3/templates"

// routes are those of docs/openapi.yaml. Of those with a {ref}, the first that fits is taken.
func (a *API) routes() []route {
	routes := []route{
		{http.MethodPost, "/sandboxes", a.atKeeper(a.create(v1Timeout))},
		{http.MethodPost, "/v2/sandboxes", a.atKeeper(a.create(v2Timeout))},
		{http.MethodGet, "/sandboxes", a.listRunning},
		{http.MethodGet, "/v2/sandboxes", a.list},
		{http.MethodGet, "/sandboxes/{id}", a.get},
		{http.MethodDelete, "/sandboxes/{id}", a.kill},
		{http.MethodPost, "/sandboxes/{id}/connect", a.connect},
		{http.MethodPost, "/v2/sandboxes/{id}/connect", a.connect},
		{http.MethodPost, "/sandboxes/{id}/timeout", a.setTimeout},
		{http.MethodPost, "/sandboxes/{id}/pause", a.pause},
		{http.MethodPut, "/sandboxes/{id}/paused-retention", a.setRetention},
		{http.MethodPost, "/sandboxes/{id}/fork", a.fork},
		{http.MethodPost, "/sandboxes/{id}/rollback", a.rollBack},
		{http.MethodPut, "/sandboxes/{id}/network", a.updateNetwork},
		{http.MethodGet, "/sandboxes/{id}/metrics", a.metrics},
		{http.MethodGet, "/sandboxes/{id}/logs", a.logs},
		{http.MethodPost, "/sandboxes/{id}/snapshots", a.snapshot},
		{http.MethodGet, "/snapshots", a.listSnapshots},
		{http.MethodGet, "/templates", a.listAllTemplates},
		{http.MethodGet, "/v2/templates", a.listTemplates},
		{http.MethodGet, "/v2/templates/{ref}", a.onTemplate(a.getTemplate)},
		{http.MethodGet, "/templates/aliases/{ref}", a.onTemplate(getAlias)},
		{http.MethodGet, "/templates/{ref}/tags", a.onTemplate(listTags)},
		{http.MethodGet, "/templates/{ref}/builds", a.atBuilder(a.onTemplate(a.listBuilds))},
		{http.MethodPost, reservePath, a.atBuilder(a.reserveBuild)},
		{http.MethodGet, "/templates/{ref}/files/{hash}", needs(auth.Member, a.atBuilder(a.uploadLink))},
		{http.MethodPost, "/v2/templates/{ref}/builds/{buildID}", a.atBuilder(a.startBuild)},
		{http.MethodGet, "/templates/{ref}/builds/{buildID}/status", a.atBuilder(a.buildStatus)},
		{http.MethodPost, "/templates/tags", a.assignTags},
		{http.MethodDelete, "/templates/tags", a.removeTags},
		{http.MethodDelete, "/templates/{ref}", a.atBuilder(a.deleteTemplate)},
		{http.MethodGet, "/metrics", ofTheHost(a.serverMetrics)},
		{http.MethodPost, "/gc", ofTheHost(a.collect)},
		{http.MethodGet, "/nodes", ofTheHost(a.inCluster(a.listNodes))},
		{http.MethodPost, "/nodes/{id}/drain", forOperator(a.inCluster(a.drainNode))},
		{http.MethodDelete, "/nodes/{id}/drain", forOperator(a.inCluster(a.undrainNode))},
		{http.MethodDelete, "/nodes/{id}", forOperator(a.inCluster(a.removeNode))},
		{http.MethodGet, "/teams", a.listTeams},
		{http.MethodPost, "/teams", forOperator(a.createTeam)},
		{http.MethodPut, "/teams/{id}/quota", forOperator(a.setQuota)},
		{http.MethodGet, "/api-keys", needs(auth.Admin, a.listKeys)},
		{http.MethodPost, "/api-keys", needs(auth.Admin, a.createKey)},
		{http.MethodDelete, "/api-keys/{id}", needs(auth.Admin, a.revokeKey)},
	}
	// By their form, so that a new route is guarded without anyone thinking of it.
	for i, rt := range routes {
		if strings.Contains(rt.path, "/sandboxes/{id}") {
			routes[i].handle = a.ofOwnSandbox(a.atOwner(rt))
		}
		if rt.method != http.MethodGet {
			routes[i].handle = needs(auth.Member, routes[i].handle)
		}
	}
	return routes
}

// unserved names the feature of E2B's that a route belongs to, if agentenv lacks it.
func unserved(r *http.Request) string {
	path := r.URL.Path
	first, _, _ := strings.Cut(strings.TrimPrefix(path, "/"), "/")
	switch {
	case first == "volumes" || first == "volumecontent":
		return "volumes"
	case first == "secrets":
		return "secrets"
	case strings.Contains(path, "/templates/") && r.Method == http.MethodPatch:
		return "publishing templates"
	}
	return ""
}

func noRoute(w http.ResponseWriter, r *http.Request) {
	writeError(w, r, refuse(http.StatusNotFound, "agentenv has no route %.20s %.200q", r.Method, r.URL.Path))
}

func (rt route) serve(w http.ResponseWriter, r *http.Request, name string) {
	ctx, sheet := timing.With(r.Context())
	if err := rt.handle(timed{w, sheet}, r.WithContext(ctx), name); err != nil {
		writeError(w, r, err)
	}
}

// timed tells the client where the time went.
type timed struct {
	http.ResponseWriter
	sheet *timing.Sheet
}

func (w timed) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w timed) WriteHeader(status int) {
	if parts := w.sheet.String(); parts != "" {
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
		if feature := unserved(r); feature != "" {
			writeError(w, r, refuse(http.StatusNotImplemented, "agentenv does not support %s yet", feature))
			return
		}
		router.ServeHTTP(w, r)
	})
}
