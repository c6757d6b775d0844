package httpapi

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"agentenv/auth"
	"agentenv/records"
)

// TestEveryRouteNeedsAKey goes by the table of routes, so a new one cannot be forgotten.
// The API has nothing behind it here, and a request that got through would panic.
func TestEveryRouteNeedsAKey(t *testing.T) {
	db, err := records.Open(filepath.Join(t.TempDir(), "records.db"))
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	keys, err := auth.Open(db)
	if err != nil {
		t.Fatal(err)
	}
	valid, err := keys.Create()
	if err != nil {
		t.Fatal(err)
	}
	a := New(Config{Keys: keys})
	expect := func(rt route, key string, want int) {
		req := httptest.NewRequestWithContext(t.Context(), rt.method, strings.NewReplacer("{", "", "}", "").Replace(rt.path), nil)
		req.Header.Set("X-API-Key", key)
		w := httptest.NewRecorder()
		a.Public().ServeHTTP(w, req)
		var body Error
		if err := json.NewDecoder(w.Body).Decode(&body); err != nil || w.Code != want || body.Code != want || body.Message == "" {
			t.Errorf("%s %s with the key %q gave %d %+v", rt.method, rt.path, key, w.Code, body)
		}
	}
	for _, rt := range slices.Concat(a.routes(), a.adminRoutes(), []route{{method: "GET", path: "/unknown"}, {method: "POST", path: "/health"}}) {
		for _, key := range []string{"", "e2b_0123", valid[:len(valid)-1], strings.ToUpper(valid)} {
			expect(rt, key, http.StatusUnauthorized)
		}
	}
	for _, rt := range a.adminRoutes() {
		expect(rt, valid, http.StatusNotFound)
	}
}

func TestMetadataSurvivesTheSDKsEncodings(t *testing.T) {
	r, alphabet := rand.New(rand.NewPCG(1, 0)), []rune("a +&=%20;/é\"")
	text := func() string {
		out := []rune{'k'}
		for range r.IntN(8) {
			out = append(out, alphabet[r.IntN(len(alphabet))])
		}
		return string(out)
	}
	component := func(s string) string { return strings.ReplaceAll(url.QueryEscape(s), "+", "%20") }
	for range 500 {
		key, value := text(), text()
		got, err := parseMetadata(url.Values{component(key): {component(value)}}.Encode())
		if err != nil || len(got) != 1 || got[key] != value {
			t.Fatalf("%q=%q came back as %q, %v", key, value, got, err)
		}
	}
}

// TestPagesMissNothing removes and adds items between pages, as a busy server does.
func TestPagesMissNothing(t *testing.T) {
	for seed := range uint64(50) {
		r := rand.New(rand.NewPCG(seed, 0))
		random := func(prefix string, i int) cursor { return cursor{r.Int64N(10), fmt.Sprint(prefix, i)} }
		var stable []cursor
		for i := range r.IntN(40) {
			stable = append(stable, random("stable", i))
		}
		query, seen := url.Values{"limit": {fmt.Sprint(1 + r.IntN(7))}, "order": {[]string{"asc", "desc"}[seed%2]}}, []string{}
		for more := true; more; {
			w := httptest.NewRecorder()
			items := append(slices.Clone(stable), random("passing", len(seen)))
			var page []string
			if err := writePage(w, query, items, func(c cursor) cursor { return c }, func(c cursor) string { return c.id }); err != nil {
				t.Fatal(err)
			}
			if err := json.NewDecoder(w.Body).Decode(&page); err != nil {
				t.Fatal(err)
			}
			seen = append(seen, page...)
			query.Set("nextToken", w.Header().Get("X-Next-Token"))
			more = query.Get("nextToken") != ""
		}
		slices.SortFunc(stable, cursor.compare)
		if query.Get("order") == "desc" {
			slices.Reverse(stable)
		}
		seen = slices.DeleteFunc(seen, func(id string) bool { return strings.HasPrefix(id, "passing") })
		if want := renderAll(stable, func(c cursor) string { return c.id }); !slices.Equal(seen, want) {
			t.Fatalf("seed %d: the pages had %v, want %v", seed, seen, want)
		}
	}
}
