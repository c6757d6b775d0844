package httpapi

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"
)

const maxPage = 100

// cursor is an item's place in a list. A token is the cursor of a page's last item, so items that come and go shift nothing.
type cursor struct {
	unixNano int64
	id       string
}

func cursorAt(t time.Time, id string) cursor { return cursor{t.UnixNano(), id} }

func (c cursor) compare(other cursor) int {
	return cmp.Or(cmp.Compare(c.unixNano, other.unixNano), cmp.Compare(c.id, other.id))
}

func (c cursor) token() string {
	return base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, "%d %s", c.unixNano, c.id))
}

func parseToken(token string) (c cursor, err error) {
	text, err := base64.RawURLEncoding.DecodeString(token)
	if err == nil {
		_, err = fmt.Sscanf(string(text), "%d %s", &c.unixNano, &c.id)
	}
	if err != nil {
		return c, badRequest("nextToken is not one that this server gave")
	}
	return c, nil
}

// paging is the page that a query asks for, of the newest first unless it says otherwise.
type paging struct {
	limit, direction int
	after            *cursor
}

func parsePaging(query url.Values) (p paging, err error) {
	if p.limit, err = strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(maxPage))); err != nil || p.limit < 1 || p.limit > maxPage {
		return p, badRequest("limit must be from 1 to %d", maxPage)
	}
	if p.direction = map[string]int{"": -1, "desc": -1, "asc": 1}[query.Get("order")]; p.direction == 0 {
		return p, badRequest("order must be asc or desc")
	}
	if token := query.Get("nextToken"); token != "" {
		last, err := parseToken(token)
		return paging{p.limit, p.direction, &last}, err
	}
	return p, nil
}

// writePage answers with the page of items that the query asks for.
func writePage[T, Out any](w http.ResponseWriter, query url.Values, items []T, place func(T) cursor, render func(T) Out) error {
	p, err := parsePaging(query)
	if err != nil {
		return err
	}
	items = slices.DeleteFunc(items, func(item T) bool { return p.after != nil && p.direction*place(item).compare(*p.after) <= 0 })
	slices.SortFunc(items, func(a, b T) int { return p.direction * place(a).compare(place(b)) })
	if len(items) > p.limit {
		items = items[:p.limit]
		w.Header().Set("X-Next-Token", place(items[p.limit-1]).token())
	}
	return writeJSON(w, http.StatusOK, renderAll(items, render))
}

// writeAll is for the older lists, which have no pages.
func writeAll[T, Out any](w http.ResponseWriter, items []T, place func(T) cursor, render func(T) Out) error {
	slices.SortFunc(items, func(a, b T) int { return place(b).compare(place(a)) })
	return writeJSON(w, http.StatusOK, renderAll(items, render))
}

// renderAll never returns nil, which would be sent as null.
func renderAll[T, Out any](items []T, render func(T) Out) []Out {
	out := make([]Out, len(items))
	for i, item := range items {
		out[i] = render(item)
	}
	return out
}
