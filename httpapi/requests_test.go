package httpapi_test

import (
	"errors"
	"fmt"
	"net/http"
	"testing"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/testkit"
)

func TestARepeatedCreateGivesTheSameSandboxWhereverTheServerCrashed(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		for i, crashAt := range []string{"never", "Claim", "Load done", "after the record"} {
			key := fmt.Sprint("key-", i)
			h.Fake.OnStep(func(step string) error {
				if step == crashAt {
					h.Crash()
				}
				return nil
			})
			first := h.With("Idempotency-Key", key).TryCreate()
			h.Fake.OnStep(nil)
			h.Stop()
			if crashAt == "after the record" {
				db := h.OpenRecords()
				s.Must(errors.Join(httpapi.ReplayTable(db).Delete("default/"+key), db.Close()))
			}
			h.Start()
			again := h.With("Idempotency-Key", key).TryCreate().Expect(http.StatusCreated)
			s.Equal([]any{first.Status == 0 || again.Body == first.Body, len(h.List(""))}, []any{true, i + 1})
			h.With("Idempotency-Key", key).TryCreate(testkit.Object{"timeout": 5}).Expect(http.StatusConflict, "idempotency_request_mismatch")
		}
		h.CheckAtRest()
	})
}

func TestListsFilterAndPage(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		names := map[string]string{}
		for _, name := range []string{"a", "b", "c"} {
			s.Pass(time.Second)
			box := h.Create(testkit.Object{"metadata": testkit.Object{"name": name}})
			names[box.ID] = name
			if name == "b" {
				box.Pause()
			}
		}
		list := func(query string) (found string) {
			for _, listed := range h.List(query) {
				found += names[listed.SandboxID]
			}
			return found
		}
		next := "limit=2&nextToken=" + h.Do("GET", "/v2/sandboxes?limit=2", nil).Header.Get("X-Next-Token")
		for query, want := range map[string]string{
			"": "cba", "order=asc": "abc", "state=paused": "b", "metadata=name%3Dc": "c", "template=base&limit=2": "cb", next: "a", "template=other": "",
			"startedAfter=" + time.Now().UTC().Add(-time.Second).Format(time.RFC3339): "cb",
		} {
			s.Equal(query+" "+list(query), query+" "+want)
		}
		s.Equal(len(testkit.As[[]httpapi.Listed](h.Do("GET", "/sandboxes", nil))), 2)
		for _, query := range []string{"state=odd", "limit=0", "order=up", "nextToken=x", "startedAfter=today"} {
			h.Do("GET", "/v2/sandboxes?"+query, nil).Expect(http.StatusBadRequest)
		}
	})
}

func TestKeysAndQuotasTakeEffectAtOnce(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost("limits.queue_seconds = 0")
		team := h.NewTeam("team", auth.Quota{})
		h.Do("PUT", "/teams/team/quota", `{"sandbox":1}`).Expect(http.StatusBadRequest, "sandbox")
		h.Do("PUT", "/teams/team/quota", auth.Quota{RequestsPerSecond: 1}).Expect(http.StatusNoContent)
		box := team.Create()
		s.Contains(h.Audit.Take(), "made="+box.ID)
		team.Do("GET", "/sandboxes", nil).Expect(http.StatusTooManyRequests, "1 requests a second")
		s.Pass(time.Second)
		h.Do("DELETE", "/api-keys/"+testkit.As[[]auth.Key](h.Do("GET", "/api-keys?team=team", nil))[0].ID, nil).Expect(http.StatusNoContent)
		team.Do("GET", "/sandboxes", nil).Expect(http.StatusUnauthorized)
	})
}

func TestGuessingKeysIsSlowedAndARightKeyIsNot(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		for range 100 {
			h.WithKey("wrong").Do("GET", "/sandboxes", nil).Expect(http.StatusUnauthorized)
		}
		h.WithKey(h.NewKey("default", auth.Member)).Do("GET", "/sandboxes", nil).Expect(http.StatusOK)
		h.WithKey("wrong").Do("GET", "/sandboxes", nil).Expect(http.StatusTooManyRequests)
	})
}
