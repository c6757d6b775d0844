package httpapi

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"testing"
)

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
