package httpapi

import (
	"net/http"
	"slices"
	"strings"
	"time"

	"agentenv/sandbox"
	"agentenv/templates"
)

// ready is the status of every build, since one is recorded only when it is whole.
const ready = "ready"

type buildSizes struct {
	BuildID     string `json:"buildID"`
	CPUCount    int    `json:"cpuCount"`
	MemoryMB    int    `json:"memoryMB"`
	DiskSizeMB  int    `json:"diskSizeMB"`
	EnvdVersion string `json:"envdVersion"`
}

func sizesOf(b templates.Build) buildSizes {
	return buildSizes{b.ID, b.VCPUs, b.MemoryMiB, b.DiskMiB, b.EnvdVersion}
}

type buildInfo struct {
	buildSizes
	Status     string    `json:"status"`
	Tags       []string  `json:"tags"`
	CreatedAt  time.Time `json:"createdAt"`
	UpdatedAt  time.Time `json:"updatedAt"`
	FinishedAt time.Time `json:"finishedAt"`
}

func describeBuild(b templates.Build) buildInfo {
	return buildInfo{sizesOf(b), ready, b.Tags, b.CreatedAt, b.CreatedAt, b.CreatedAt}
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

func (a *API) describeTemplate(t templates.Template) Template {
	build := t.Default()
	info := Template{
		TemplateID: t.ID, buildSizes: sizesOf(build), Names: []string{}, Aliases: []string{}, IsDefault: t.Name == templates.Base,
		BuildStatus: ready, BuildCount: len(t.Builds), CreatedAt: t.CreatedAt, UpdatedAt: newestBuild(t).build.CreatedAt,
	}
	if t.Name != "" {
		info.Names, info.Aliases = []string{templates.Team + "/" + t.Name}, []string{t.Name}
	}
	if slices.Contains(build.Tags, templates.DefaultTag) {
		info.DefaultBuild = new(describeBuild(build))
	}
	for _, s := range a.Sandboxes.List(func(s *sandbox.Sandbox) bool { return s.TemplateID == t.ID }) {
		if info.SpawnCount++; info.LastSpawnedAt == nil || s.StartedAt.After(*info.LastSpawnedAt) {
			info.LastSpawnedAt = &s.StartedAt
		}
	}
	return info
}

// madeFromImages leaves out the templates that are only snapshots, which have a list of their own.
func (a *API) madeFromImages() []templates.Template {
	return slices.DeleteFunc(a.Templates.List(), func(t templates.Template) bool {
		return !slices.ContainsFunc(t.Builds, func(b templates.Build) bool { return b.SandboxID == "" })
	})
}

func created(t templates.Template) cursor { return cursorAt(t.CreatedAt, t.ID) }

func (a *API) listTemplates(w http.ResponseWriter, r *http.Request, _ string) error {
	return writePage(w, r.URL.Query(), a.madeFromImages(), created, a.describeTemplate)
}

// listAllTemplates is the first version of the list, which has no pages.
func (a *API) listAllTemplates(w http.ResponseWriter, _ *http.Request, _ string) error {
	return writeAll(w, a.madeFromImages(), created, a.describeTemplate)
}

func (a *API) onTemplate(answer func(http.ResponseWriter, *http.Request, templates.Template) error) handler {
	return func(w http.ResponseWriter, r *http.Request, ref string) error {
		t, err := a.Templates.Find(ref)
		if err != nil {
			return err
		}
		return answer(w, r, t)
	}
}

func (a *API) getTemplate(w http.ResponseWriter, _ *http.Request, t templates.Template) error {
	return writeJSON(w, http.StatusOK, a.describeTemplate(t))
}

func getAlias(w http.ResponseWriter, _ *http.Request, t templates.Template) error {
	return writeJSON(w, http.StatusOK, map[string]any{"templateID": t.ID, "public": false})
}

func listTags(w http.ResponseWriter, _ *http.Request, t templates.Template) error {
	var tags []map[string]any
	for _, b := range t.Builds {
		for _, tag := range b.Tags {
			tags = append(tags, map[string]any{"tag": tag, "buildID": b.ID, "createdAt": b.CreatedAt})
		}
	}
	return writeJSON(w, http.StatusOK, tags)
}

func listBuilds(w http.ResponseWriter, r *http.Request, t templates.Template) error {
	// admits reports whether a filter is absent or names one of values.
	admits := func(filter string, values ...string) bool {
		wanted := strings.Join(r.URL.Query()[filter], ",")
		return wanted == "" || slices.ContainsFunc(strings.Split(wanted, ","), func(v string) bool { return slices.Contains(values, v) })
	}
	builds := slices.DeleteFunc(slices.Clone(t.Builds), func(b templates.Build) bool { return !admits("statuses", ready) || !admits("tags", b.Tags...) })
	return writePage(w, r.URL.Query(), builds, func(b templates.Build) cursor { return cursorAt(b.CreatedAt, b.ID) }, describeBuild)
}

func (a *API) deleteTemplate(w http.ResponseWriter, _ *http.Request, ref string) error {
	return noContent(w, a.Templates.Delete(ref))
}
