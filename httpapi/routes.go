package httpapi

import (
	"net/http"
	"strings"

	"agentenv/internal/auth"
	"agentenv/internal/cluster/placement"
)

// handler answers a request, or returns the error to answer with. name is the path's {id} or {ref}.
type handler func(w http.ResponseWriter, r *http.Request, name string) error

type route struct {
	method, path string
	handle       handler
}

// routes are those of docs/openapi.yaml. Of those with a {ref}, the first that fits is taken.
func (a *API) routes() []route {
	g, c := a.gateway, &a.Config
	creates, sandboxes, templates, builds := a.creates, sandboxRoutes{c}, templateRoutes{c}, buildRoutes{a.Builder, a.Catalog}
	teams, nodes := teamRoutes{c}, nodeRoutes{a.Cluster}
	secrets, volumes, overview := secretRoutes{c}, volumeRoutes{a.Volumes}, overviewRoutes{c}
	routes := []route{
		{http.MethodPost, "/sandboxes", g.byIdempotencyKey(creates.create(v1Timeout))},
		{http.MethodPost, "/v2/sandboxes", g.byIdempotencyKey(creates.create(v2Timeout))},
		{http.MethodGet, "/sandboxes", sandboxes.listRunning},
		{http.MethodGet, "/v2/sandboxes", sandboxes.list},
		{http.MethodGet, "/sandboxes/{id}", sandboxes.get},
		{http.MethodDelete, "/sandboxes/{id}", sandboxes.kill},
		{http.MethodPost, "/sandboxes/{id}/connect", sandboxes.connect},
		{http.MethodPost, "/v2/sandboxes/{id}/connect", sandboxes.connect},
		{http.MethodPost, "/sandboxes/{id}/timeout", sandboxes.setTimeout},
		{http.MethodPost, "/sandboxes/{id}/pause", sandboxes.pause},
		{http.MethodPut, "/sandboxes/{id}/paused-retention", sandboxes.setRetention},
		{http.MethodPost, "/sandboxes/{id}/fork", sandboxes.fork},
		{http.MethodPost, "/sandboxes/{id}/rollback", sandboxes.rollBack},
		{http.MethodPut, "/sandboxes/{id}/network", sandboxes.updateNetwork},
		{http.MethodPut, "/sandboxes/{id}/mirror", sandboxes.openMirror},
		{http.MethodDelete, "/sandboxes/{id}/mirror", sandboxes.closeMirror},
		{http.MethodGet, "/sandboxes/{id}/metrics", sandboxes.metrics},
		{http.MethodGet, "/sandboxes/{id}/cost", sandboxes.cost},
		{http.MethodGet, "/sandboxes/{id}/logs", sandboxes.logs},
		{http.MethodGet, "/sandboxes/{id}/commands", a.reading(sandboxes.commands)},
		{http.MethodGet, "/sandboxes/{id}/diff", needsRole(auth.Member, a.reading(sandboxes.diff))},
		{http.MethodGet, "/sandboxes/{id}/archive", needsRole(auth.Member, a.reading(sandboxes.archive))},
		{http.MethodGet, "/sandboxes/{id}/export", needsRole(auth.Member, a.reading(sandboxes.export))},
		{http.MethodGet, "/sandboxes/{id}/ending", notEnded},
		{http.MethodPatch, "/sandboxes/{id}/metadata", sandboxes.label},
		{http.MethodPost, "/sandboxes/{id}/snapshots", sandboxes.snapshot},
		{http.MethodGet, "/snapshots", templates.listSnapshots},
		{http.MethodGet, "/templates", templates.listAll},
		{http.MethodGet, "/v2/templates", templates.list},
		{http.MethodGet, "/v2/templates/{ref}", templates.withTemplate(templates.get)},
		{http.MethodGet, "/templates/aliases/{ref}", templates.withTemplate(getAlias)},
		{http.MethodGet, "/templates/{ref}/tags", templates.withTemplate(listTags)},
		{http.MethodGet, "/templates/{ref}/archive", needsRole(auth.Member, a.reading(templates.archive))},
		{http.MethodGet, "/templates/{ref}/export", needsRole(auth.Member, a.reading(templates.export))},
		{http.MethodGet, "/templates/{ref}/builds", g.atBuilder(templates.withTemplate(templates.listBuilds))},
		{http.MethodPost, "/v3/templates", g.atNewBuilder(builds.reserve)},
		{http.MethodGet, "/templates/{ref}/files/{hash}", needsRole(auth.Member, g.atBuilder(a.uploads.link))},
		{http.MethodPost, "/v2/templates/{ref}/builds/{buildID}", g.atBuilder(builds.start)},
		{http.MethodGet, "/templates/{ref}/builds/{buildID}/status", g.atBuilder(builds.status)},
		{http.MethodPost, "/templates/{ref}/builds/{buildID}/cancel", g.atBuilder(builds.cancel)},
		{http.MethodPost, "/templates/tags", builds.assignTags},
		{http.MethodDelete, "/templates/tags", builds.removeTags},
		{http.MethodDelete, "/templates/{ref}", g.atBuilder(templates.delete)},
		{http.MethodGet, "/secrets", secrets.list},
		{http.MethodPost, "/secrets", secrets.create},
		{http.MethodGet, "/secrets/{id}", secrets.get},
		{http.MethodPost, "/secrets/{id}", secrets.update},
		{http.MethodDelete, "/secrets/{id}", secrets.delete},
		{http.MethodGet, "/volumes", volumes.list},
		{http.MethodPost, "/volumes", g.atNewHome(volumes.create)},
		{http.MethodGet, "/volumes/{id}", volumes.get},
		{http.MethodPatch, "/volumes/{id}", g.atHome(a.Volumes, volumes.resize)},
		{http.MethodDelete, "/volumes/{id}", volumes.delete},
		{http.MethodGet, "/tree", a.reading(overview.tree)},
		{http.MethodGet, "/builds", overview.jobs},
		{http.MethodGet, "/host", needsOperator(overview.host)},
		{http.MethodGet, "/metrics", needsDefaultTeam(adminRoutes{c}.metrics)},
		{http.MethodPost, "/gc", needsDefaultTeam(adminRoutes{c}.collect)},
		{http.MethodGet, "/nodes", needsDefaultTeam(nodes.inCluster(nodes.list))},
		{http.MethodPost, "/nodes/{id}/drain", needsOperator(nodes.inCluster(nodes.drain))},
		{http.MethodDelete, "/nodes/{id}/drain", needsOperator(nodes.inCluster(nodes.undrain))},
		{http.MethodDelete, "/nodes/{id}", needsOperator(nodes.inCluster(nodes.remove))},
		{http.MethodGet, "/teams", teams.listTeams},
		{http.MethodPost, "/teams", needsOperator(teams.createTeam)},
		{http.MethodDelete, "/teams/{id}", needsOperator(teams.deleteTeam)},
		{http.MethodPut, "/teams/{id}/quota", needsOperator(teams.setQuota)},
		{http.MethodGet, "/api-keys", needsRole(auth.Admin, teams.listKeys)},
		{http.MethodPost, "/api-keys", needsRole(auth.Admin, teams.createKey)},
		{http.MethodDelete, "/api-keys/{id}", needsRole(auth.Admin, teams.revokeKey)},
	}
	// These guards follow from a route's form, so that a new route cannot be left without them.
	for i, rt := range routes {
		if _, action, ok := strings.Cut(rt.path, "/sandboxes/{id}"); ok {
			ended := sandboxes.afterEnd(action)
			if action == "/commands" {
				ended = a.reading(ended)
			}
			routes[i].handle = needsOwnSandbox(a.Directory, g.atOwner(intentOf(action), rt.handle), ended)
		}
		if rt.method != http.MethodGet {
			routes[i].handle = needsRole(auth.Member, routes[i].handle)
		}
	}
	return routes
}

// intentOf takes the part of a route's path that follows the sandbox's ID.
func intentOf(action string) placement.Intent {
	switch action {
	case "", "/cost", "/commands", "/ending":
		return placement.Look
	case "/connect":
		return placement.Resume
	case "/rollback":
		return placement.RollBack
	}
	return placement.Use
}
