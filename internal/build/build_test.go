package build_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/testkit"
	"agentenv/vmunit"
)

func step(kind string, args ...string) build.Step { return build.Step{Type: kind, Args: args} }

func fromBase(steps ...build.Step) httpapi.BuildRequest {
	return httpapi.BuildRequest{FromTemplate: "base", Steps: steps}
}

func of(template string) testkit.Object { return testkit.Object{"templateID": template} }

func TestEveryKindOfStepHasItsEffect(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		s.Registry.Push("registry.test/app", "app")
		job := h.Reserve(testkit.Object{"name": "app", "tags": []string{"v1", "app:default"}, "memoryMB": 1024, "minFreeDiskMb": 50000})
		h.Upload(job, "abc", "copied").Expect(http.StatusOK)
		h.StartBuild(job, httpapi.BuildRequest{
			FromImage: "registry.test/app", StartCmd: "sleep 3; echo started >/dev/shm/up", ReadyCmd: "cat /dev/shm/up",
			Steps: []build.Step{
				step("ENV", "DIR", "/srv/${IMAGE}"), step("USER", "app"), step("WORKDIR", "$DIR"), step("RUN", "echo $DIR >/ran; echo printed"),
				{Type: "COPY", Args: []string{"a", "~/a"}, FilesHash: "abc"}, {Type: "COPY", Args: []string{"b", "b"}, FilesHash: "abc"},
			},
		}).Expect(http.StatusAccepted)
		status, log := h.AwaitBuild(job)
		s.Equal(status.Status, build.Ready)
		s.Contains(log, "printed\n")
		box := h.Create(of("app:v1"))
		s.Equal(box.Run("whoami; pwd; cat /ran; cat /dev/shm/up; cat /home/app/a; echo; cat /srv/app/b"), "app /srv/app /srv/app started copied copied")
		s.Equal([]any{box.Get().MemoryMB, box.Get().DiskSizeMB > 50000}, []any{1024, true})

		h.Build("child", httpapi.BuildRequest{FromTemplate: "app", Steps: []build.Step{step("RUN", "echo $DIR >/again")}})
		s.Equal(h.Create(of("child")).Run("cat /again; cat /dev/shm/up"), "/srv/app started")
		h.CheckAtRest()
	})
}

func TestOnlyTheStepsAfterAChangeRunAgain(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		first, second := step("RUN", "echo one >>/log"), step("RUN", "echo two >>/log")
		h.Build("app", fromBase(first, second))
		h.Restart()
		before := h.Fake.Started()
		s.Contains(h.Build("app", fromBase(first, second)), "has this build already")
		s.Equal(h.Fake.Started(), before)
		s.Equal(strings.Count(h.Build("app", fromBase(first, step("RUN", "echo three >>/log"), second)), "CACHED"), 1)
		s.Equal(h.Create(of("app")).Run("cat /log"), "one three two")
		s.Equal(strings.Count(h.Build("app", fromBase(step("ENV", "A", "b"), first)), "CACHED"), 0)
		first.Force = true
		s.Equal(strings.Count(h.Build("app", fromBase(first, second)), "CACHED"), 0)
		first.Force = false
		s.Equal(strings.Count(h.NewTeam("other", auth.Quota{}).Build("app", fromBase(first, second)), "CACHED"), 0)
		h.CheckAtRest()
	})
}

func TestEqualRequestsShareOneRun(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		jobs := []httpapi.Reserved{h.Reserve(testkit.Object{"name": "app:a"}), h.Reserve(testkit.Object{"name": "app:b"})}
		for _, job := range jobs {
			h.StartBuild(job, fromBase(step("RUN", "sleep 5"))).Expect(http.StatusAccepted)
		}
		h.StartBuild(jobs[0], fromBase()).Expect(http.StatusConflict, "started already")
		for _, job := range jobs {
			status, _ := h.AwaitBuild(job)
			s.Equal(status.Status, build.Ready)
			h.Create(of("app:" + job.BuildID))
		}
		h.Do("GET", "/v2/templates/app", nil).Expect(http.StatusOK, `"buildCount":1`, `"spawnCount":2`)
	})
}

func TestAFailedBuildSaysWhyAndLeavesTheOldOne(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost("builds.timeout_seconds = 900")
		h.Build("app", fromBase(step("RUN", "echo old >/mark")))
		for words, recipe := range map[string]httpapi.BuildRequest{
			"step 2: failed to run command 'echo why; exit 3': exit status 3\nwhy": fromBase(step("RUN", "echo"), step("RUN", "echo why; exit 3")),
			"cannot expand":            fromBase(step("WORKDIR", "${A:1}")),
			"builds.timeout_seconds":   fromBase(step("RUN", "sleep 1000")),
			"its guest rebooted":       fromBase(step("RUN", "reboot")),
			"start command has failed": {FromTemplate: "base", StartCmd: "exit 1"},
			"not ready after 10m":      {FromTemplate: "base", ReadyCmd: "exit 1"},
			"no such image":            {FromImage: "registry.test/absent"},
			"does not exist":           {FromTemplate: "absent"},
		} {
			job := h.Reserve(testkit.Object{"name": "app"})
			h.StartBuild(job, recipe).Expect(http.StatusAccepted)
			status, _ := h.AwaitBuild(job)
			s.Contains(status.Reason.Message, words)
		}
		s.Equal(h.Create(of("app")).Run("cat /mark"), "old")
		s.Equal(strings.Count(h.Do("GET", "/templates/app/builds?statuses=error", nil).Body, "buildID"), 8)
		h.CheckAtRest()
	})
}

func TestABadRecipeIsRefusedAtOnce(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		for words, recipe := range map[string]httpapi.BuildRequest{
			"either fromImage or fromTemplate": {},
			"there is no type":                 fromBase(step("ADD", "a")),
			"RUN takes":                        fromBase(step("RUN")),
			"ENV takes":                        fromBase(step("ENV", "A")),
			"USER takes":                       fromBase(step("USER", "")),
			"COPY takes":                       fromBase(step("COPY", "a", "b")),
			"has a NUL":                        fromBase(step("RUN", "\x00")),
			"have not been uploaded":           fromBase(build.Step{Type: "COPY", Args: []string{"a", "b"}, FilesHash: "abc"}),
		} {
			h.StartBuild(h.Reserve(testkit.Object{"name": "app"}), recipe).Expect(http.StatusBadRequest, words)
		}
		for _, request := range []string{`{"name":"a b"}`, `{"name":"a","tags":["b:c"]}`, `{"name":"a","cpuCount":99}`, `{"name":"a","maxCpuCount":99}`, `{"name":"a","minFreeDiskMb":-1}`} {
			h.Do("POST", "/v3/templates", request).Expect(http.StatusBadRequest)
		}
	})
}

func TestABuildThatIsCutOffGoesOnFromItsLastStep(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		job, recipe := h.Reserve(testkit.Object{"name": "app"}), fromBase(step("RUN", "echo"), step("RUN", "sleep 10"))
		h.StartBuild(job, recipe)
		s.Pass(time.Second)
		h.Crash()
		h.Restart()
		status, _ := h.AwaitBuild(job)
		s.Contains(status.Reason.Message, "the server stopped")
		s.Contains(h.Build("app", recipe), "CACHED [1/2]")
		h.CheckAtRest()
	})
}

func TestDeletingATemplateEndsItsBuildAndFreesItsSteps(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		before := h.Fake.Snapshots()
		h.StartBuild(h.Reserve(testkit.Object{"name": "app"}), fromBase(step("RUN", "echo"), step("RUN", "sleep 100")))
		s.Pass(time.Second)
		h.Do("DELETE", "/templates/app", nil).Expect(http.StatusNoContent)
		h.CheckAtRest()
		s.Equal(h.Fake.Snapshots(), before)
		h.Do("DELETE", "/templates/app", nil).Expect(http.StatusNotFound)
	})
}

func TestBuildsWaitForRoomAndKeepToTheirQuota(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost("builds.parallel = 1", "limits.max_running = 1")
		team, box := h.NewTeam("team", auth.Quota{Builds: 2}), h.Create()
		var jobs []httpapi.Reserved
		for i, status := range []int{http.StatusAccepted, http.StatusAccepted, http.StatusTooManyRequests} {
			jobs = append(jobs, team.Reserve(testkit.Object{"name": fmt.Sprint("app", i)}))
			team.StartBuild(jobs[i], fromBase()).Expect(status)
			s.Pass(10 * time.Second)
		}
		box.Kill()
		for i, words := range []string{"Waiting, because the host is full", "Waiting for one of 1 other builds"} {
			_, log := team.AwaitBuild(jobs[i])
			s.Contains(log, words)
			s.Contains(log, "The template is ready")
		}
	})
}

func TestUploadsAreBoundedAndKeptForTheBuildsThatNeedThem(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost(`builds.max_uploads_size = "1MiB"`)
		half, first, second := strings.Repeat("x", 600<<10), h.Reserve(testkit.Object{"name": "first"}), h.Reserve(testkit.Object{"name": "second"})
		h.Upload(first, "big", half+half).Expect(http.StatusRequestEntityTooLarge)
		h.Upload(first, "a", half).Expect(http.StatusOK)
		h.Upload(second, "b", half).Expect(http.StatusInsufficientStorage, "unfinished builds")
		h.Do("GET", "/templates/"+first.TemplateID+"/files/a", nil).Expect(http.StatusCreated, `"present":true`)
		h.StartBuild(first, fromBase())
		h.AwaitBuild(first)
		h.Upload(second, "b", half).Expect(http.StatusOK)
		h.Do("PUT", "/uploads/"+second.TemplateID+"/c/9999999999/?signature=wrong", "x").Expect(http.StatusUnauthorized)
	})
}

func TestABuiltTemplateIsMadeAgainForAnotherVMM(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		h.Build("app", httpapi.BuildRequest{FromTemplate: "base", Steps: []build.Step{step("RUN", "echo built >/mark")}, StartCmd: "echo started >/dev/shm/up"})
		h.Fake.SetIdentity(vmunit.Identity{VMM: "other", Version: "1"})
		s.Equal(h.Create(of("app")).Run("cat /mark; cat /dev/shm/up"), "built started")
		h.CheckAtRest()
	})
}
