package httpapi

import (
	"cmp"
	"encoding/json"
	"net/http"
	"strconv"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"

	"agentenv/imagecache"
	"agentenv/internal/build"
	"agentenv/internal/templates"
)

// buildRoutes are the routes that build and tag templates.
type buildRoutes struct {
	builder *build.Builder
	catalog *templates.Catalog
}

// Reserved is the answer to the first call of a build.
type Reserved struct {
	TemplateID string   `json:"templateID"`
	BuildID    string   `json:"buildID"`
	Names      []string `json:"names"`
	Aliases    []string `json:"aliases"`
	Tags       []string `json:"tags"`
	Public     bool     `json:"public"`
	// MaxUploadBytes lets a client refuse a large context before it has packed it.
	MaxUploadBytes int64 `json:"maxUploadBytes"`
}

type reserveRequest struct {
	Name string `json:"name"`
	// Alias is what older clients call the name.
	Alias string   `json:"alias"`
	Tags  []string `json:"tags"`
	sizes
	MaxCPUCount   int `json:"maxCpuCount"`
	MaxMemoryMB   int `json:"maxMemoryMB"`
	MinFreeDiskMB int `json:"minFreeDiskMb"`
}

func (h buildRoutes) reserve(w http.ResponseWriter, r *http.Request, _ string) error {
	req, err := readJSON[reserveRequest](w, r)
	if err != nil {
		return err
	}
	size, err := req.size(nil)
	switch {
	case err != nil:
		return err
	case req.MinFreeDiskMB < 0 || req.MinFreeDiskMB > 900<<10:
		return badRequest("minFreeDiskMb must be from 0 to %d", 900<<10)
	}
	if req.MaxCPUCount != size.VCPUs {
		size.MaxVCPUs = req.MaxCPUCount
	}
	if req.MaxMemoryMB != size.MemoryMiB {
		size.MaxMemoryMiB = req.MaxMemoryMB
	}
	job, err := h.builder.Reserve(caller(r), cmp.Or(req.Name, req.Alias), req.Tags, size, req.MinFreeDiskMB)
	if err != nil {
		return err
	}
	noteCreated(r, job.Team+"/"+job.Name+":"+job.ID)
	return writeJSON(w, http.StatusAccepted, Reserved{job.TemplateID, job.ID, []string{job.Team + "/" + job.Name}, []string{job.Name}, job.Tags, false, h.builder.MaxUploadBytes()})
}

// BuildRequest is a recipe as the SDKs send it, or else a Dockerfile.
type BuildRequest struct {
	Dockerfile   *build.Dockerfile `json:"dockerfile,omitempty"`
	FromImage    string            `json:"fromImage,omitempty"`
	FromTemplate string            `json:"fromTemplate,omitempty"`
	Registry     *registryLogin    `json:"fromImageRegistry,omitempty"`
	Steps        []build.Step      `json:"steps"`
	StartCmd     string            `json:"startCmd,omitempty"`
	ReadyCmd     string            `json:"readyCmd,omitempty"`
	Force        bool              `json:"force"`
}

type registryLogin struct {
	Type               string `json:"type"`
	Username           string `json:"username"`
	Password           string `json:"password"`
	ServiceAccountJSON string `json:"serviceAccountJson"`
}

func (l *registryLogin) auth() (*authn.AuthConfig, error) {
	switch {
	case l == nil:
		return nil, nil
	case l.Type == "registry":
		return &authn.AuthConfig{Username: l.Username, Password: l.Password}, nil
	case l.Type == "gcp" && json.Valid([]byte(l.ServiceAccountJSON)):
		return &authn.AuthConfig{Username: "_json_key", Password: l.ServiceAccountJSON}, nil
	case l.Type == "aws":
		return nil, badRequest("agentenv does not take AWS keys; give the user AWS with what aws ecr get-login-password prints, or install ECR's credential helper on the host")
	}
	return nil, badRequest("fromImageRegistry must be of the type registry, or of gcp with a service account's JSON")
}

func (h buildRoutes) start(w http.ResponseWriter, r *http.Request, templateID string) error {
	req, err := readJSON[BuildRequest](w, r)
	if err != nil {
		return err
	}
	recipe := build.Recipe{Dockerfile: req.Dockerfile, Template: req.FromTemplate, Steps: req.Steps, Start: req.StartCmd, Ready: req.ReadyCmd, Force: req.Force}
	if req.Dockerfile != nil && req.Registry != nil {
		return badRequest("a dockerfile takes its logins in dockerfile.logins, not in fromImageRegistry")
	}
	if req.FromImage != "" {
		recipe.Image = &imagecache.Remote{Reference: req.FromImage}
		recipe.Image.Auth, err = req.Registry.auth()
	}
	if err == nil {
		err = h.builder.Start(caller(r), templateID, r.PathValue("buildID"), recipe)
	}
	if err == nil {
		w.WriteHeader(http.StatusAccepted)
	}
	return err
}

func (h buildRoutes) cancel(w http.ResponseWriter, r *http.Request, templateID string) error {
	return noContent(w, h.builder.Cancel(caller(r), templateID, r.PathValue("buildID")))
}

// BuildStatus is a build's state with a page of its log.
type BuildStatus struct {
	TemplateID string           `json:"templateID"`
	BuildID    string           `json:"buildID"`
	Status     string           `json:"status"`
	Logs       []string         `json:"logs"`
	LogEntries []build.LogEntry `json:"logEntries"`
	Reason     *buildFailure    `json:"reason,omitempty"`
}

type buildFailure struct {
	Message string `json:"message"`
	Step    string `json:"step,omitempty"`
}

func (h buildRoutes) status(w http.ResponseWriter, r *http.Request, templateID string) error {
	query := r.URL.Query()
	offset, badOffset := strconv.ParseUint(cmp.Or(query.Get("logsOffset"), "0"), 10, 31)
	limit, badLimit := strconv.ParseUint(cmp.Or(query.Get("limit"), "100"), 10, 31)
	if badOffset != nil || badLimit != nil {
		return badRequest("logsOffset and limit must be whole numbers from 0")
	}
	if level := strings.ToLower(query.Get("level")); level != "" && level != "debug" && level != "info" {
		return unsupported("filtering a build's log by level")
	}
	job, entries, err := h.builder.Jobs.Status(caller(r), templateID, r.PathValue("buildID"), int(offset), int(min(limit, 1000)))
	if err != nil {
		return err
	}
	status := BuildStatus{TemplateID: job.TemplateID, BuildID: job.ID, Status: job.Status, Logs: []string{}, LogEntries: entries}
	if job.Status == build.Failed {
		status.Reason = &buildFailure{job.Reason, job.Step}
	}
	return writeJSON(w, http.StatusOK, status)
}

func (h buildRoutes) assignTags(w http.ResponseWriter, r *http.Request, _ string) error {
	req, err := readJSON[struct {
		Target string   `json:"target"`
		Tags   []string `json:"tags"`
	}](w, r)
	if err != nil {
		return err
	} else if len(req.Tags) == 0 {
		return badRequest("tags must have at least one")
	}
	tagged, tags, err := h.catalog.Tag(caller(r), req.Target, req.Tags)
	if err != nil {
		return err
	}
	noteCreated(r, tagged.ID)
	return writeJSON(w, http.StatusCreated, map[string]any{"buildID": tagged.ID, "tags": tags})
}

func (h buildRoutes) removeTags(w http.ResponseWriter, r *http.Request, _ string) error {
	req, err := readJSON[struct {
		Name string   `json:"name"`
		Tags []string `json:"tags"`
	}](w, r)
	if err != nil {
		return err
	}
	return noContent(w, h.catalog.Untag(caller(r), req.Name, req.Tags))
}
