package httpapi

import (
	"net/http"
	"slices"
	"time"

	"agentenv/internal/sandbox"
	"agentenv/internal/templates"
)

// Snapshot is one build of a template, by the reference that starts or deletes it.
type Snapshot struct {
	SnapshotID string   `json:"snapshotID"`
	Names      []string `json:"names"`
	// These are our extensions.
	SandboxID string            `json:"sandboxID,omitempty"`
	Metadata  map[string]string `json:"metadata,omitempty"`
	CreatedAt time.Time         `json:"createdAt"`
}

type taggedBuild struct {
	template templates.Template
	build    templates.Build
}

func newestBuild(t templates.Template) taggedBuild { return taggedBuild{t, t.Builds[len(t.Builds)-1]} }

func (b taggedBuild) snapshot() Snapshot {
	s := Snapshot{SnapshotID: b.template.Reference(b.build.Label()), Names: []string{}, SandboxID: b.build.SandboxID, Metadata: b.build.Metadata, CreatedAt: b.build.CreatedAt}
	if b.template.Name != "" {
		s.Names = renderAll(b.build.Tags, b.template.Reference)
	}
	return s
}

func (h sandboxRoutes) snapshot(w http.ResponseWriter, r *http.Request, id string) error {
	req, err := readJSON[struct {
		Name   string `json:"name"`
		Memory *bool  `json:"memory"`
		copyOptions
	}](w, r)
	if err != nil {
		return err
	}
	t, err := h.Sandboxes.Snapshot(r.Context(), id, req.Name, sandbox.CaptureOptions{DiskOnly: isFalse(req.Memory), AllowPaused: req.AllowPaused}, req.Metadata)
	if err != nil {
		return notFoundIfPaused(err)
	}
	noteCreated(r, newestBuild(t).snapshot().SnapshotID)
	return writeJSON(w, http.StatusCreated, newestBuild(t).snapshot())
}

func (h templateRoutes) listSnapshots(w http.ResponseWriter, r *http.Request, _ string) error {
	query := r.URL.Query()
	source, name := query.Get("sandboxID"), templates.SplitName(caller(r), query.Get("name"))
	labels, err := parseMetadata(query.Get("metadata"))
	if err != nil {
		return err
	}
	var found []taggedBuild
	for _, t := range h.Catalog.List(caller(r)) {
		for _, b := range t.Builds {
			if b.SandboxID != "" && (source == "" || source == b.SandboxID) && sandbox.HasAll(b.Metadata, labels) &&
				(name.Name == "" || name.Name == t.Name && name.Team == t.Team || name.Name == t.ID) && (name.Tag == "" || slices.Contains(b.Tags, name.Tag)) {
				found = append(found, taggedBuild{t, b})
			}
		}
	}
	return writePage(w, query, found, func(b taggedBuild) cursor { return cursorAt(b.build.CreatedAt, b.build.ID) }, taggedBuild.snapshot)
}
