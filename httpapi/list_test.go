package httpapi_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/auth"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
)

// BenchmarkPausedRecords shows that a request costs the same however many sandboxes there are.
func BenchmarkPausedRecords(b *testing.B) {
	for _, count := range []int{1000, 100000} {
		s := newSite(b, func(db *records.DB) {
			var writers errgroup.Group
			writers.SetLimit(5000)
			for i := range count {
				id := fmt.Sprint("id", i)
				spec := sandbox.Spec{Team: "victim", TemplateID: "hiddenid", Metadata: map[string]string{"task": id}, Request: "victim/" + id + " sum"}
				writers.Go(func() error {
					return sandbox.Table(db).Put(id, sandbox.Sandbox{ID: id, Spec: spec, State: sandbox.Paused, StartedAt: time.Now(), Snapshot: id})
				})
			}
			if err := writers.Wait(); err != nil {
				b.Fatal(err)
			}
		})
		_, owner := s.newKey("victim", auth.Member)
		_, other := s.newKey("other", auth.Member)
		handler := s.API().Public()
		for _, c := range []struct {
			name, key, method, path string
			status                  int
		}{
			{"get", owner, http.MethodGet, "/sandboxes/id500", http.StatusOK},
			{"list", owner, http.MethodGet, "/v2/sandboxes", http.StatusOK},
			{"list running", owner, http.MethodGet, "/sandboxes", http.StatusOK},
			{"list by metadata", owner, http.MethodGet, "/v2/sandboxes?metadata=task%3Did500", http.StatusOK},
			{"list of another team", other, http.MethodGet, "/v2/sandboxes", http.StatusOK},
			{"templates", owner, http.MethodGet, "/v2/templates", http.StatusOK},
			{"delete a template in use", owner, http.MethodDelete, "/templates/hiddenid", http.StatusBadRequest},
			// The template is missing, so this ends just where the VM would start.
			{"create with a new key", owner, http.MethodPost, "/v2/sandboxes", http.StatusNotFound},
		} {
			b.Run(fmt.Sprint(c.name, "/", count), func(b *testing.B) {
				for b.Loop() {
					w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(b.Context(), c.method, c.path, strings.NewReader(`{"templateID":"none"}`))
					r.Header.Set("X-API-Key", c.key)
					r.Header.Set("Idempotency-Key", "new")
					if handler.ServeHTTP(w, r); w.Code != c.status {
						b.Fatal(w.Code, w.Body)
					}
					s.Audit.Take()
				}
			})
		}
		s.Stop()
	}
}
