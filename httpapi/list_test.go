package httpapi

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"agentenv/records"
	"agentenv/sandbox"
)

// BenchmarkPausedRecords shows that a page of the list, and a get, cost the same however many sandboxes there are.
func BenchmarkPausedRecords(b *testing.B) {
	for _, count := range []int{1000, 10000} {
		db, err := records.Open(filepath.Join(b.TempDir(), "records.db"))
		if err != nil {
			b.Fatal(err)
		}
		var writers sync.WaitGroup
		for i := range count {
			writers.Go(func() {
				s := sandbox.Sandbox{ID: fmt.Sprint("id", i), Spec: sandbox.Spec{Team: "team"}, State: sandbox.Paused, StartedAt: time.Now(), Snapshot: fmt.Sprint("snapshot", i)}
				if err := sandbox.Table(db).Put(s.ID, s); err != nil {
					b.Error(err)
				}
			})
		}
		writers.Wait()
		sandboxes, err := sandbox.Open(db, &sandbox.Launcher{LauncherConfig: sandbox.LauncherConfig{Collector: sandbox.NewCollector(nil, nil)}}, sandbox.Limits{})
		if err != nil {
			b.Fatal(err)
		}
		handler := New(Config{Sandboxes: sandboxes}).Admin()
		for name, path := range map[string]string{"list": "/v2/sandboxes", "get": "/sandboxes/id500"} {
			b.Run(fmt.Sprint(name, "/", count), func(b *testing.B) {
				for b.Loop() {
					w := httptest.NewRecorder()
					if handler.ServeHTTP(w, httptest.NewRequestWithContext(b.Context(), http.MethodGet, path, nil)); w.Code != http.StatusOK {
						b.Fatal(w.Body)
					}
				}
			})
		}
		sandboxes.Close()
		_ = db.Close()
	}
}
