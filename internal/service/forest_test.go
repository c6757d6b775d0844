package service_test

import (
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/service"
	"agentenv/internal/testkit"
)

func TestATreeKeepsEndedAncestorsAndSnapshotsInPlace(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		one, two := s.AddNode("one", "history.keep_seconds = 600"), s.AddNode("two", "history.keep_seconds = 600")
		red, blue := one.NewTeam("red", auth.Quota{}), one.NewTeam("blue", auth.Quota{})
		root, alone := red.Create(), red.Create()
		forks := root.Fork(2)
		leaf := forks[0].Fork(1)[0]
		saved := leaf.Snapshot("saved")
		copied := red.Create(testkit.Object{"templateID": saved})
		forks[1].Do("PATCH", "metadata", `{"reward":"1"}`).Expect(http.StatusOK)
		root.Kill()
		forks[0].Kill()
		forks[1].Kill()
		names := strings.NewReplacer(root.ID, "root", forks[0].ID, "a", forks[1].ID, "b", leaf.ID, "leaf", saved, "saved", copied.ID, "copied", alone.ID, "alone")
		tree := func(c *testkit.Client, query string) string {
			var lines []string
			for _, n := range testkit.As[service.Tree](c.Do("GET", "/tree"+query, nil).Expect(http.StatusOK)).Nodes {
				lines = append(lines, names.Replace(n.ParentID+">"+n.ID+" "+n.State+n.Metadata["reward"]))
			}
			slices.Sort(lines)
			return strings.Join(lines, ", ")
		}
		const living = ">root ended, a>leaf running, leaf>saved snapshot, root>a ended, "
		one.Restart()
		s.Pass(time.Second)
		for _, h := range []*testkit.Host{one, two} {
			s.Equal(tree(red.Through(h), ""), living+"root>b ended1, saved>copied running")
		}
		s.Equal(tree(red, "?of="+alone.ID), ">alone running")
		s.Equal(tree(blue, "")+tree(blue, "?of="+leaf.ID), "")
		s.Pass(11 * time.Minute)
		s.Equal(tree(red, "?of="+copied.ID), living+"saved>copied running")
	})
}

func TestATeamsJobsAreListedFromEveryNode(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		one, two := s.AddNode("one"), s.AddNode("two")
		red, blue := one.NewTeam("red", auth.Quota{}), one.NewTeam("blue", auth.Quota{})
		job := red.Reserve(testkit.Object{"name": "new"})
		for _, h := range []*testkit.Host{one, two} {
			red.Through(h).Do("GET", "/builds", nil).Expect(http.StatusOK, job.BuildID)
			blue.Through(h).Do("GET", "/builds", nil).Expect(http.StatusOK, "[]")
		}
	})
}
