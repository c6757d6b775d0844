package httpapi

import (
	"net/http"
	"slices"
	"time"

	"agentenv/imagecache"
	"agentenv/internal/admission"
	"agentenv/internal/build"
	"agentenv/internal/cluster"
	"agentenv/internal/service"
	"agentenv/vmunit"
)

// overviewRoutes sum up in one answer what would otherwise take many.
type overviewRoutes struct{ *Config }

func (h overviewRoutes) tree(w http.ResponseWriter, r *http.Request, _ string) error {
	forest := service.Forest{Histories: h.Histories, Catalog: h.Catalog}
	return writeJSON(w, http.StatusOK, forest.Tree(r.Context(), caller(r).Team, r.URL.Query().Get("of")))
}

// Job is a build in the list of all of a team's.
type Job struct {
	TemplateID string    `json:"templateID"`
	BuildID    string    `json:"buildID"`
	Name       string    `json:"name"`
	Status     string    `json:"status"`
	CreatedAt  time.Time `json:"createdAt"`
	UpdatedAt  time.Time `json:"updatedAt"`
}

func (h overviewRoutes) jobs(w http.ResponseWriter, r *http.Request, _ string) error {
	team := caller(r).Team
	others := service.AskOthers[[]build.Job](r.Context(), h.Histories, cluster.CallJobs, team)
	return writePage(w, r.URL.Query(), slices.Concat(append(others, h.Builder.Jobs.Of(team))...),
		func(j build.Job) cursor { return cursorAt(j.CreatedAt, j.ID) },
		func(j build.Job) Job { return Job{j.TemplateID, j.ID, j.Name, j.Status, j.CreatedAt, j.UpdatedAt} })
}

// HostInfo describes the host that has answered.
type HostInfo struct {
	Release string          `json:"release"`
	VMM     vmunit.Identity `json:"vmm"`
	admission.Room
	Running int              `json:"running"`
	Paused  int              `json:"paused"`
	Cache   imagecache.Usage `json:"cache"`
}

func (h overviewRoutes) host(w http.ResponseWriter, r *http.Request, _ string) error {
	status, err := h.Host.Status(r.Context())
	if err != nil {
		return err
	}
	cache, err := h.Templates.ImageCache.Usage(r.Context())
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, HostInfo{status.Release, status.VMM, h.Manager.Admission.Room(), status.Running, status.Paused, cache})
}
