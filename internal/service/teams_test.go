package service_test

import (
	"net/http"
	"testing"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/sandbox"
	"agentenv/internal/testkit"
)

// fill gives a team one of each thing that it can own.
func fill(team *testkit.Client) {
	buildElastic(team)
	team.Create(object{"templateID": "elastic"}).Snapshot("kept")
	team.With("Idempotency-Key", "once").Create(object{"memoryMB": 300}).Pause()
	team.Do("POST", "/v3/templates", object{"name": "waiting"}).Expect(http.StatusAccepted)
}

func expectNothingOf(h *testkit.Host, team string) {
	h.T.Helper()
	n := h.Node
	h.Equal(len(n.Index.List(sandbox.Query{Team: team}, nil)), 0)
	h.Equal(len(n.Cache.Steps.SnapshotsOf(team)), 0)
	for _, template := range n.Catalog.List(auth.Root) {
		h.Equal(template.Team == team, false)
	}
	for _, automatic := range n.Cache.Automatics.List() {
		h.Equal(automatic.Team == team, false)
	}
	h.CheckAtRest()
}

func TestATeamIsDeletedWithAllThatItOwnsAndItsNameStartsAfresh(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		doomed, other := h.NewTeam("doomed", auth.Quota{}), h.NewTeam("other", auth.Quota{})
		fill(doomed)
		fill(other)
		other.Do("DELETE", "/teams/doomed", nil).Expect(http.StatusForbidden)
		h.Do("DELETE", "/teams/default", nil).Expect(http.StatusBadRequest)
		h.Do("DELETE", "/teams/unknown", nil).Expect(http.StatusNotFound)
		h.Do("DELETE", "/teams/doomed", nil).Expect(http.StatusNoContent)
		doomed.TryCreate().Expect(http.StatusUnauthorized)
		h.Do("POST", "/api-keys", object{"team": "doomed"}).Expect(http.StatusNotFound)
		expectNothingOf(h, "doomed")
		s.Equal(len(other.List("state=running,paused")), 2)

		h.Restart()
		s.Equal(len(h.Node.Teams.List()), 2)
		heir := h.NewTeam("doomed", auth.Quota{})
		doomed.TryCreate().Expect(http.StatusUnauthorized)
		s.Equal(h.Node.Teams.Tenant("doomed") == "doomed", false)
		fill(heir)
		s.Pass(time.Minute)
		s.Equal(len(heir.List("state=running,paused")), 2)
		heir.Create(object{"templateID": "kept"})
	})
}

func TestTheDeletionOfATeamGoesOnAfterACrash(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		fill(h.NewTeam("doomed", auth.Quota{}))
		s.Must(h.Node.Teams.Delete("doomed"))
		h.Crash()
		h.Restart()
		h.Do("POST", "/teams", object{"name": "doomed"}).Expect(http.StatusConflict, "still being deleted")
		s.Pass(10 * time.Second)
		expectNothingOf(h, "doomed")
	})
}

func TestEveryNodeDeletesWhatATeamHasThereEvenOneThatWasAway(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		nodes := []*testkit.Host{s.AddNode("a"), s.AddNode("b"), s.AddNode("c")}
		doomed := nodes[0].NewTeam("doomed", auth.Quota{})
		fill(doomed)
		for range 8 {
			doomed.Create(object{"memoryMB": 300})
		}
		away := nodes[2]
		if len(away.Node.Index.List(sandbox.Query{Team: "doomed"}, nil)) == 0 {
			t.Fatal("the node has nothing to delete")
		}
		away.Stop()
		s.Pass(3 * testkit.Lease)
		nodes[0].Do("DELETE", "/teams/doomed", nil).Expect(http.StatusNoContent)
		s.Pass(10 * time.Second)
		nodes[1].NewTeam("doomed", auth.Quota{})
		away.Start()
		s.Pass(3 * testkit.Lease)
		for _, node := range nodes {
			expectNothingOf(node, "doomed")
		}
	})
}
