package httpapi

import (
	"net/http"
	"slices"
	"strings"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/sandbox"
	"agentenv/internal/templates"
)

// templateRoutes are the routes that read and delete templates and snapshots.
type templateRoutes struct{ *Config }

type buildSizes struct {
	BuildID     string `json:"buildID"`
	CPUCount    int    `json:"cpuCount"`
	MemoryMB    int    `json:"memoryMB"`
	DiskSizeMB  int    `json:"diskSizeMB"`
	EnvdVersion string `json:"envdVersion"`
	maximums
}

func sizesOf(b templates.Build) buildSizes {
	return buildSizes{b.ID, b.VCPUs, b.MemoryMiB, b.DiskMiB, b.EnvdVersion, maximums{b.MaxVCPUs, b.MaxMemoryMiB}}
}

type buildInfo struct {
	buildSizes
	Status     string    `json:"status"`
	Tags       []string  `json:"tags"`
	CreatedAt  time.Time `json:"createdAt"`
	UpdatedAt  time.Time `json:"updatedAt"`
	FinishedAt time.Time `json:"finishedAt,omitzero"`
}

func describeBuild(b templates.Build) buildInfo {
	return buildInfo{sizesOf(b), build.Ready, append([]string{}, b.Tags...), b.CreatedAt, b.CreatedAt, b.CreatedAt}
}

func describeJob(j build.Job) buildInfo {
	info := buildInfo{buildSizes{BuildID: j.ID, CPUCount: j.Size.VCPUs, MemoryMB: j.Size.MemoryMiB}, j.Status, j.Tags, j.CreatedAt, j.UpdatedAt, time.Time{}}
	if j.Status == build.Failed {
		info.FinishedAt = j.UpdatedAt
	}
	return info
}

// Template has the fields of both of E2B's shapes for a template.
type Template struct {
	TemplateID string `json:"templateID"`
	buildSizes
	Names         []string   `json:"names"`
	Aliases       []string   `json:"aliases"`
	Public        bool       `json:"public"`
	IsDefault     bool       `json:"isDefault"`
	BuildStatus   string     `json:"buildStatus"`
	BuildCount    int        `json:"buildCount"`
	DefaultBuild  *buildInfo `json:"defaultBuild,omitempty"`
	SpawnCount    int        `json:"spawnCount"`
	LastSpawnedAt *time.Time `json:"lastSpawnedAt"`
	CreatedAt     time.Time  `json:"createdAt"`
	UpdatedAt     time.Time  `json:"updatedAt"`
	CreatedBy     *struct{}  `json:"createdBy"`
}

func (h templateRoutes) describeTemplate(who auth.Caller, t templates.Template) Template {
	b := t.Default()
	info := Template{
		TemplateID: t.ID, buildSizes: sizesOf(b), Names: []string{}, Aliases: []string{}, IsDefault: t.Name == templates.Base, Public: t.Team == auth.SharedTeam,
		BuildStatus: build.Ready, BuildCount: len(t.Builds), CreatedAt: t.CreatedAt, UpdatedAt: newestBuild(t).build.CreatedAt,
	}
	if t.Name != "" {
		info.Names, info.Aliases = []string{t.Team + "/" + t.Name}, []string{t.Name}
	}
	if slices.Contains(b.Tags, templates.DefaultTag) {
		info.DefaultBuild = new(describeBuild(b))
	}
	info.SpawnCount = h.Directory.CountExisting(visibleTeam(who), t.ID)
	for _, s := range first(h.Directory, sandbox.Query{States: sandbox.Existing, Team: visibleTeam(who), TemplateID: t.ID, NewestFirst: true}, 1) {
		info.LastSpawnedAt = &s.StartedAt
	}
	return info
}

// madeFromImages leaves out the templates that are only snapshots, which have a list of their own.
func (h templateRoutes) madeFromImages(r *http.Request) []templates.Template {
	return slices.DeleteFunc(h.Catalog.List(caller(r)), func(t templates.Template) bool {
		return !slices.ContainsFunc(t.Builds, func(b templates.Build) bool { return b.SandboxID == "" })
	})
}

func created(t templates.Template) cursor { return cursorAt(t.CreatedAt, t.ID) }

func (h templateRoutes) list(w http.ResponseWriter, r *http.Request, _ string) error {
	return writePage(w, r.URL.Query(), h.madeFromImages(r), created, func(t templates.Template) Template { return h.describeTemplate(caller(r), t) })
}

// listAll is the first version of the list, which has no pages.
func (h templateRoutes) listAll(w http.ResponseWriter, r *http.Request, _ string) error {
	return writeAll(w, h.madeFromImages(r), created, func(t templates.Template) Template { return h.describeTemplate(caller(r), t) })
}

func (h templateRoutes) withTemplate(answer func(http.ResponseWriter, *http.Request, templates.Template) error) handler {
	return func(w http.ResponseWriter, r *http.Request, ref string) error {
		t, err := h.Catalog.Find(caller(r), ref)
		if err != nil {
			return err
		}
		return answer(w, r, t)
	}
}

func (h templateRoutes) get(w http.ResponseWriter, r *http.Request, t templates.Template) error {
	return writeJSON(w, http.StatusOK, h.describeTemplate(caller(r), t))
}

func getAlias(w http.ResponseWriter, _ *http.Request, t templates.Template) error {
	return writeJSON(w, http.StatusOK, map[string]any{"templateID": t.ID, "public": t.Team == auth.SharedTeam})
}

func listTags(w http.ResponseWriter, _ *http.Request, t templates.Template) error {
	tags := []map[string]any{}
	for _, b := range t.Builds {
		for _, tag := range b.Tags {
			tags = append(tags, map[string]any{"tag": tag, "buildID": b.ID, "createdAt": b.CreatedAt})
		}
	}
	return writeJSON(w, http.StatusOK, tags)
}

func (h templateRoutes) listBuilds(w http.ResponseWriter, r *http.Request, t templates.Template) error {
	// admits reports whether a filter is absent or names one of values.
	admits := func(filter string, values ...string) bool {
		wanted := strings.Join(r.URL.Query()[filter], ",")
		return wanted == "" || slices.ContainsFunc(strings.Split(wanted, ","), func(v string) bool { return slices.Contains(values, v) })
	}
	builds := slices.Concat(renderAll(t.Builds, describeBuild), renderAll(h.Builder.Jobs.Unbuilt(caller(r), t), describeJob))
	builds = slices.DeleteFunc(builds, func(b buildInfo) bool { return !admits("statuses", b.Status) || !admits("tags", b.Tags...) })
	return writePage(w, r.URL.Query(), builds, func(b buildInfo) cursor { return cursorAt(b.CreatedAt, b.BuildID) }, func(b buildInfo) buildInfo { return b })
}

func (h templateRoutes) delete(w http.ResponseWriter, r *http.Request, ref string) error {
	return noContent(w, h.Templates.Delete(caller(r), ref))
}
