package service_test

import (
	"net/http"
	"testing"

	"agentenv/httpapi"
	"agentenv/imagecache"
	"agentenv/internal/build"
	"agentenv/internal/testkit"
)

func withInit(init string) testkit.Object {
	return testkit.Object{"metadata": testkit.Object{httpapi.InitKey: init}}
}

func withWord(word string) testkit.Object {
	return testkit.Object{"envVars": testkit.Object{"WORD": word}}
}

// started returns what the sandbox's entrypoint has left in its memory.
func started(box *testkit.Sandbox) string {
	out, err := box.TryRun("cat /dev/shm/started")
	if err != nil {
		return "nothing"
	}
	return out
}

const serving = "CMD echo serving $WORD >/dev/shm/started"

func TestAnEntrypointStartsOnceForEachSetOfVariablesAndRules(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		s.Registry.Push(image, serving)
		expect := func(want string, vms int, options ...testkit.Object) {
			t.Helper()
			before := h.Fake.Started()
			s.Equal([]any{started(h.Create(append(options, of(image))...)), h.Fake.Started() - before}, []any{want, vms})
		}
		expect("nothing", 2)
		expect("nothing", 1, withInit("none"), withWord("a"))
		expect("serving", 2, withInit("entrypoint"))
		expect("serving a", 2, withInit("entrypoint"), withWord("a"))
		h.Restart()
		expect("serving a", 1, withInit("entrypoint"), withWord("a"))
		expect("serving b", 2, withInit("entrypoint"), withWord("b"))
		expect("serving b", 2, withInit("entrypoint"), withWord("b"), testkit.Object{"allow_internet_access": false})
		h.CheckAtRest()
	})
}

func TestAnInitStartsUnderTheCreatesEgressRules(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		loads := 0
		h.Fake.OnStep(func(step string) error {
			for _, vm := range h.Fake.VMs() {
				if step == "Load" {
					loads++
					s.Equal(vm.Egress.Offline, true)
				}
			}
			return nil
		})
		h.Create(withInit("systemd"), testkit.Object{"allow_internet_access": false})
		s.Equal(loads, 2)
	})
}

func TestATemplateKeepsItsInitThroughResizesRecipesAndStartsFromDisk(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		s.Registry.Push(image, serving)
		h.Do("POST", httpapi.AdminPull+"?name=app&init=entrypoint", imagecache.Remote{Reference: image}).Expect(http.StatusCreated)
		before := h.Fake.Started()
		box := h.Create(of("app"), withWord("late"))
		s.Equal([]any{started(box), h.Fake.Started() - before}, []any{"serving", 1})
		s.Equal(started(h.Create(of("app"), withInit("entrypoint"), withWord("early"))), "serving early")
		s.Equal(started(h.Create(of("app"), withInit("none"))), "nothing")
		s.Equal(started(h.Create(of("app"), testkit.Object{"cpuCount": 4})), "serving")

		h.Build("built", httpapi.BuildRequest{FromTemplate: "app", Steps: []build.Step{{Type: "RUN", Args: []string{"echo step >/file"}}}})
		s.Equal(started(h.Create(of("built"))), "serving")
		s.Equal(h.Create(of("built"), withInit("systemd")).Run("cat /file; cat /dev/shm/systemd"), "step booted")

		box.Run("echo changed >/dev/shm/started")
		snapshot := box.Snapshot("")
		s.Equal(started(h.Create(of(snapshot), withInit("entrypoint"), withWord("other"))), "changed")
		s.Equal(h.Create(of(snapshot), withInit("systemd")).Run("cat /dev/shm/systemd; echo $WORD"), "booted late")
		box.Post("pause", testkit.Object{"memory": false}).Expect(http.StatusNoContent)
		box.Resume()
		s.Equal(started(box), "serving late")
		h.CheckAtRest()
	})
}

func TestAnInitThatCannotStartIsRefusedWithItsCause(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		s.Registry.Push(image, "CMD echo the password is missing; exit 1")
		h.TryCreate(of(image), withInit("entrypoint")).Expect(http.StatusBadRequest, "the password is missing")
		h.Do("POST", httpapi.AdminPull+"?name=app&init=entrypoint", imagecache.Remote{Reference: image}).Expect(http.StatusBadRequest, "the password is missing")
		h.TryCreate(withInit("entrypoint")).Expect(http.StatusBadRequest, "neither ENTRYPOINT nor CMD")
		h.TryCreate(withInit("upstart")).Expect(http.StatusBadRequest, "agentenv.init", "upstart")
		h.Do("POST", httpapi.AdminPull+"?name=app&init=upstart", imagecache.Remote{Reference: image}).Expect(http.StatusBadRequest, "upstart")
		h.CheckAtRest()
	})
}

func TestABrokenEntrypointDoesNotLockASandboxOutOfItsDisk(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		s.Registry.Push(image, "CMD echo $WORD; exit $STATUS")
		h.Do("POST", httpapi.AdminPull+"?name=app&init=entrypoint", imagecache.Remote{Reference: image}).Expect(http.StatusCreated)
		box := h.Create(of("app"), testkit.Object{"envVars": testkit.Object{"WORD": "broken", "STATUS": "1"}})
		box.Run("echo kept >/file")
		box.Post("pause", testkit.Object{"memory": false}).Expect(http.StatusNoContent)
		box.Resume()
		s.Equal(box.Run("cat /file"), "kept")
	})
}

func TestACreateCanReplaceTheCommandAndAskForDockersDefaults(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		s.Registry.Push(image, serving)
		with := func(metadata testkit.Object) testkit.Object { return testkit.Object{"metadata": metadata} }
		other := testkit.Object{httpapi.InitKey: "entrypoint", "agentenv.cmd": `["echo other >/dev/shm/started"]`}
		for _, template := range []string{image, "base"} {
			s.Equal(started(h.Create(of(template), with(other))), "other")
			s.Equal(h.Create(of(template), with(testkit.Object{"agentenv.defaults": "docker"})).Run("whoami"), "root")
			s.Equal(h.Create(of(template)).Run("whoami"), "user")
		}
		s.Equal(started(h.Create(of(image), withInit("entrypoint"))), "serving")
		h.TryCreate(with(testkit.Object{"agentenv.cmd": `["a"]`})).Expect(http.StatusBadRequest, "needs agentenv.init")
		h.TryCreate(with(testkit.Object{"agentenv.defaults": "podman"})).Expect(http.StatusBadRequest, "can only be docker")
		h.CheckAtRest()
	})
}
