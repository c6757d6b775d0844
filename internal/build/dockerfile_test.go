package build_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/testkit"
)

// startDockerfile takes lines in the language of the fake guest's BuildKit.
func startDockerfile(c *testkit.Client, name string, lines ...string) httpapi.Reserved {
	job := c.Reserve(testkit.Object{"name": name})
	c.Upload(job, "context", "files").Expect(http.StatusOK)
	d := &build.Dockerfile{Content: []byte(strings.Join(lines, "\n")), ContextHash: "context", Ignore: []byte("*"), Args: map[string]string{"A": "b"}}
	c.StartBuild(job, httpapi.BuildRequest{Dockerfile: d}).Expect(http.StatusAccepted)
	return job
}

// buildDockerfile returns the status, followed by the log.
func buildDockerfile(c *testkit.Client, name string, lines ...string) string {
	status, log := c.AwaitBuild(startDockerfile(c, name, lines...))
	return "status " + status.Status + "\n" + log
}

func TestADockerfileGoesOnFromTheBuilderThatTheLastOneLeft(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		first := buildDockerfile(h.Client, "app", "FROM base", "one", "two")
		s.Contains(first, "Making the template docker")
		s.Contains(first, "RAN two\n")
		s.Equal(h.Create(of("app")).Run("whoami; pwd"), "root /")
		h.Restart()
		same := buildDockerfile(h.Client, "app", "FROM base", "one", "two")
		s.Contains(same, "has this build already")
		s.Equal(strings.Count(same, "RAN"), 0)
		s.Contains(buildDockerfile(h.Client, "app", "FROM base", "one", "three"), "CACHED one\nRAN three")
		s.Contains(buildDockerfile(h.Client, "sibling", "FROM base", "one", "four"), "CACHED one\nRAN four")
		s.Contains(buildDockerfile(h.NewTeam("other", auth.Quota{}), "app", "FROM base", "one"), "RAN one")
		h.CheckAtRest()
	})
}

func TestEightRequestsForADockerfileRunItOnce(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		var jobs []httpapi.Reserved
		for _, name := range strings.Fields("a a a a a a b c") {
			jobs = append(jobs, startDockerfile(h.Client, name, "FROM base", "SLEEP 5", "work"))
		}
		ran := map[string]bool{}
		for _, job := range jobs {
			status, log := h.AwaitBuild(job)
			s.Equal(status.Status, build.Ready)
			if strings.Contains(log, "RAN work") {
				ran[job.TemplateID] = true
			}
		}
		s.Equal(len(ran), 1)
		h.Do("GET", "/v2/templates/a", nil).Expect(http.StatusOK, `"buildCount":1`)
		h.CheckAtRest()
	})
}

func TestAFailedDockerfileSaysWhyAfterARestartToo(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		h.Build("recipe", fromBase(step("RUN", "echo")))
		h.Build("theirs", fromBase())
		job := startDockerfile(h.Client, "app", "FROM base", "good", "FAIL")
		status, log := h.AwaitBuild(job)
		s.Equal(status.Reason.Message, "step [2/2] FAIL: exit code: 1\nits last words")
		h.Restart()
		_, again := h.AwaitBuild(job)
		s.Equal(again, log)
		s.Contains(buildDockerfile(h.Client, "app", "FROM base", "good"), "CACHED good")
		s.Contains(buildDockerfile(h.Client, "app", "FROM registry.test/absent"), "the registry has no such image")
		s.Contains(buildDockerfile(h.Client, "app", "FROM recipe"), "was built by an SDK")
		s.Contains(buildDockerfile(h.NewTeam("other", auth.Quota{}), "mine", "FROM app"), "the registry has no such image")
		h.CheckAtRest()
	})
}

func TestABadRequestForADockerfileIsRefusedAtOnce(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		file := []byte("FROM base")
		for words, recipe := range map[string]httpapi.BuildRequest{
			"is empty":              {Dockerfile: &build.Dockerfile{ContextHash: "a"}},
			"contextHash":           {Dockerfile: &build.Dockerfile{Content: file, ContextHash: "../a"}},
			"has not been uploaded": {Dockerfile: &build.Dockerfile{Content: file, ContextHash: "a"}},
			"build argument":        {Dockerfile: &build.Dockerfile{Content: file, ContextHash: "a", Args: map[string]string{"a=b": ""}}},
			"no fromImage":          {Dockerfile: &build.Dockerfile{Content: file, ContextHash: "a"}, StartCmd: "a"},
			"agentenv build":        {FromImage: "${BASE}"},
		} {
			h.StartBuild(h.Reserve(testkit.Object{"name": "app"}), recipe).Expect(http.StatusBadRequest, words)
		}
	})
}

func TestARunEndsWithTheLastJobThatIsCanceled(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		start := func() httpapi.Reserved { return startDockerfile(h.Client, "app", "FROM base", "SLEEP 600") }
		cancel := func(job httpapi.Reserved) {
			s.Pass(10 * time.Second)
			h.Do("POST", "/templates/"+job.TemplateID+"/builds/"+job.BuildID+"/cancel", nil).Expect(http.StatusNoContent)
			status, _ := h.AwaitBuild(job)
			s.Contains(status.Reason.Message, "canceled")
		}
		cancel(start())
		h.CheckAtRest()
		leaving, staying := start(), start()
		cancel(leaving)
		status, _ := h.AwaitBuild(staying)
		s.Equal(status.Status, build.Ready)
		h.CheckAtRest()
	})
}

func TestADockerfileThatACrashCutsOffLeavesNothing(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		job := startDockerfile(h.Client, "app", "FROM base", "SLEEP 60")
		s.Pass(10 * time.Second)
		h.Crash()
		h.Restart()
		status, log := h.AwaitBuild(job)
		s.Contains(status.Reason.Message, "the server stopped")
		s.Contains(log, "Preparing a new builder")
		h.CheckAtRest()
	})
}

func TestWhatADockerfileMakesServesEveryNode(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		a, b := s.AddNode("a"), s.AddNode("b")
		s.Contains(buildDockerfile(a.Client, "app", "FROM base", "one"), "status ready")
		s.Pass(time.Minute)
		s.Contains(buildDockerfile(b.Client, "more", "FROM app", "two"), "status ready")
		s.Pass(time.Minute)
		for range 4 {
			s.Equal(a.Create(of("more")).Run("whoami"), "root")
		}
	})
}

func TestASandboxPullsThroughItsMirrorWhileThatIsOpen(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		s.Registry.Push("registry.test:5000/app:1", "content")
		box := h.Create()
		mirror := "/sandboxes/" + box.ID + "/mirror"
		h.NewTeam("other", auth.Quota{}).Do("PUT", mirror, "{}").Expect(http.StatusNotFound)
		h.Do("PUT", mirror, `{"images":["No Image"]}`).Expect(http.StatusBadRequest)
		for range 2 {
			h.Do("PUT", mirror, `{"images":["redis"]}`).Expect(http.StatusOK, `"redis":"127.0.0.1:1/docker.io/library/redis:latest"`)
			s.Pass(time.Second)
			s.Equal(box.Run("pull registry.test:5000/app:1; echo; pull base"), "content base")
		}
		h.Do("DELETE", mirror, nil).Expect(http.StatusNoContent)
		s.Pass(time.Second)
		_, err := box.TryRun("pull base")
		s.Equal(err != nil, true)
		h.CheckAtRest()
	})
}

func TestTheLayersOfADockerfileCountTowardsTheTeamsQuota(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		team := h.NewTeam("small", auth.Quota{StoredMiB: 1})
		s.Contains(buildDockerfile(team, "app", "FROM base", strings.Repeat("x", 600<<10), "more"), "of 1 MiB stored")
	})
}
