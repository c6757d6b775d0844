package httpapi

import (
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"agentenv/auth"
	"agentenv/sandbox"
)

// filter is the conditions of a list call. Zero fields, but for who, match all.
type filter struct {
	who          auth.Caller
	metadata     map[string]string
	states       []sandbox.State
	template     string
	startedAfter time.Time
}

func (f filter) match(s *sandbox.Sandbox) bool {
	for key, want := range f.metadata {
		if value, ok := s.Metadata[key]; !ok || value != want {
			return false
		}
	}
	return f.who.Owns(s.Team) && (f.states == nil && s.State != sandbox.Lost || slices.Contains(f.states, s.State)) &&
		(f.template == "" || s.TemplateID == f.template) && !s.StartedAt.Before(f.startedAfter)
}

// parseMetadata undoes the two further encodings that the SDKs put on each key and value.
func parseMetadata(encoded string) (map[string]string, error) {
	pairs, err := url.ParseQuery(encoded)
	if err != nil {
		return nil, badRequest("metadata must be key=value pairs joined by '&': %v", err)
	}
	// A hand-made query is encoded less, and may not survive another round.
	unescape := func(text string) string {
		if plain, err := url.PathUnescape(text); err == nil {
			return plain
		}
		return text
	}
	metadata := map[string]string{}
	for key, values := range pairs {
		metadata[unescape(key)] = unescape(values[0])
	}
	return metadata, nil
}

func (a *API) parseFilter(r *http.Request) (f filter, err error) {
	query := r.URL.Query()
	f.who = caller(r)
	if f.metadata, err = parseMetadata(query.Get("metadata")); err != nil {
		return f, err
	}
	for name := range strings.SplitSeq(strings.Join(query["state"], ","), ",") {
		switch state := sandbox.State(name); state {
		case sandbox.Running, sandbox.Paused, sandbox.Lost:
			f.states = append(f.states, state)
		case "":
		default:
			return f, badRequest("state must be running, paused, lost or several of them, not %.40q", name)
		}
	}
	if f.template = query.Get("template"); f.template != "" {
		if t, err := a.Templates.Find(f.who, f.template); err == nil {
			f.template = t.ID
		}
	}
	if after := query.Get("startedAfter"); after != "" {
		if f.startedAfter, err = time.Parse(time.RFC3339, after); err != nil {
			return f, badRequest("startedAfter must be an RFC 3339 time, not %.40q", after)
		}
	}
	return f, nil
}

func started(s sandbox.Sandbox) cursor { return cursorAt(s.StartedAt, s.ID) }

func (a *API) list(w http.ResponseWriter, r *http.Request, _ string) error {
	f, err := a.parseFilter(r)
	if err != nil {
		return err
	}
	p, err := parsePaging(r.URL.Query())
	if err != nil {
		return err
	}
	var after *sandbox.Place
	if p.after != nil {
		after = &sandbox.Place{UnixNano: p.after.unixNano, ID: p.after.id}
	}
	// One more, to know whether there is a next page.
	return writePage(w, r.URL.Query(), a.directory.Page(f.match, after, p.direction, p.limit+1), started, a.listed)
}

// listRunning is the first version of list, which has no pages and no paused sandboxes.
func (a *API) listRunning(w http.ResponseWriter, r *http.Request, _ string) error {
	f, err := a.parseFilter(r)
	if err != nil {
		return err
	}
	f.states = []sandbox.State{sandbox.Running}
	return writeAll(w, a.directory.List(f.match), started, a.listed)
}
