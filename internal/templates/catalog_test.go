package templates_test

import (
	"net/http"
	"strings"
	"testing"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/testkit"
)

func TestTagsMoveBetweenBuilds(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		source := h.Create()
		for _, tag := range []string{"v1", "v2"} {
			source.Run("echo " + tag + " >/version")
			s.Equal(source.Snapshot("App:"+tag), "default/app:"+tag)
		}
		version := func(reference string) string {
			box := h.Create(testkit.Object{"templateID": reference})
			defer box.Kill()
			return box.Run("cat /version")
		}
		h.TryCreate(testkit.Object{"templateID": "app"}).Expect(http.StatusNotFound, "that tag does not exist")
		for _, target := range []string{"v1", "v2"} {
			h.Do("POST", "/templates/tags", testkit.Object{"target": "app:" + target, "tags": []string{"default", "app:stable"}}).Expect(http.StatusCreated)
			s.Equal([]string{version("app"), version("default/app:stable")}, []string{target, target})
		}
		h.Do("DELETE", "/templates/tags", `{"name":"app","tags":["default"]}`).Expect(http.StatusBadRequest, "cannot be removed")
		h.Do("DELETE", "/templates/tags", `{"name":"app","tags":["v1","absent"]}`).Expect(http.StatusNoContent)
		s.Equal(len(testkit.As[[]httpapi.Snapshot](h.Do("GET", "/snapshots?name=app", nil))), 1)
		s.Equal(strings.Count(h.Do("GET", "/templates/app/tags", nil).Body, "buildID"), 3)
		h.Restart()
		s.Equal(version("app:v2"), "v2")
		h.CheckAtRest()
	})
}

func TestATeamsTemplateHidesASharedOneFromThatTeamAlone(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		team := h.NewTeam("team", auth.Quota{})
		team.Do("DELETE", "/templates/base", nil).Expect(http.StatusForbidden, "shared")
		source := team.Create()
		source.Run("echo mine >/mark")
		source.Post("snapshots", `{"name":"shared/base"}`).Expect(http.StatusBadRequest, "your own team")
		source.Snapshot("base")
		s.Equal(team.Create().Run("cat /mark"), "mine")
		for _, box := range []*testkit.Sandbox{h.Create(), team.Create(testkit.Object{"templateID": "shared/base"})} {
			_, err := box.TryRun("cat /mark")
			s.Equal(err != nil, true)
		}
		team.Do("GET", "/templates/aliases/base", nil).Expect(http.StatusOK, `"public":false`)
		s.Equal(len(testkit.As[[]httpapi.Template](team.Do("GET", "/templates", nil))), 1)
	})
}
