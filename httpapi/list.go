package httpapi

import (
	"math"
	"net/http"
	"net/url"
	"strings"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/sandbox"
	"agentenv/internal/service"
)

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

// visibleTeam is the team to which a caller's queries keep. The local socket has none.
func visibleTeam(who auth.Caller) string {
	if who.Local {
		return ""
	}
	return who.Team
}

func (h sandboxRoutes) parseFilter(r *http.Request) (q sandbox.Query, err error) {
	query := r.URL.Query()
	q.Team, q.IDPrefix = visibleTeam(caller(r)), query.Get("idPrefix")
	if q.Metadata, err = parseMetadata(query.Get("metadata")); err != nil {
		return q, err
	}
	for name := range strings.SplitSeq(strings.Join(query["state"], ","), ",") {
		switch state := sandbox.State(name); state {
		case sandbox.Running, sandbox.Paused, sandbox.Lost:
			q.States = append(q.States, state)
		case "":
		default:
			return q, badRequest("state must be running, paused, lost or several of them, not %.40q", name)
		}
	}
	if q.States == nil {
		q.States = sandbox.Existing
	}
	q.TemplateID = query.Get("template")
	if q.TemplateID != "" {
		if t, err := h.Catalog.Find(caller(r), q.TemplateID); err == nil {
			q.TemplateID = t.ID
		}
	}
	if after := query.Get("startedAfter"); after != "" {
		if q.StartedAfter, err = time.Parse(time.RFC3339, after); err != nil {
			return q, badRequest("startedAfter must be an RFC 3339 time, not %.40q", after)
		}
	}
	return q, nil
}

func started(s sandbox.Sandbox) cursor { return cursorAt(s.StartedAt, s.ID) }

// first returns up to limit of the sandboxes that a query selects.
func first(directory service.Directory, q sandbox.Query, limit int) (found []sandbox.Sandbox) {
	for s := range directory.Select(q) {
		if found = append(found, *s); len(found) == limit {
			break
		}
	}
	return found
}

func (h sandboxRoutes) list(w http.ResponseWriter, r *http.Request, _ string) error {
	q, err := h.parseFilter(r)
	if err != nil {
		return err
	}
	p, err := parsePaging(r.URL.Query())
	if err != nil {
		return err
	}
	q.NewestFirst = p.direction < 0
	if p.after != nil {
		q.After = &sandbox.Place{UnixNano: p.after.unixNano, ID: p.after.id}
	}
	// One more, to know whether there is a next page.
	return writePage(w, r.URL.Query(), first(h.Directory, q, p.limit+1), started, h.listed)
}

// listRunning is the first version of list, which has no pages and no paused sandboxes.
func (h sandboxRoutes) listRunning(w http.ResponseWriter, r *http.Request, _ string) error {
	q, err := h.parseFilter(r)
	if err != nil {
		return err
	}
	q.States = []sandbox.State{sandbox.Running}
	return writeAll(w, first(h.Directory, q, math.MaxInt), started, h.listed)
}
