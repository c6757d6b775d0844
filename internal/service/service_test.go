package service_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"agentenv/httpapi"
	"agentenv/imagecache"
	"agentenv/internal/testkit"
	"agentenv/internal/testkit/fakevm"
)

const image = "registry.test/app:1"

func of(template string) testkit.Object { return testkit.Object{"templateID": template} }

func TestCreatesFromOneImageShareItsPreparation(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		h.TryCreate(of(image)).Expect(http.StatusNotFound, "no such image")
		s.Registry.Push(image, "first")
		var pulls atomic.Int32
		h.Fake.OnStep(func(step string) error {
			if step == "Pull" {
				pulls.Add(1)
				time.Sleep(time.Minute)
			}
			return nil
		})
		impatient, cancel := context.WithTimeout(s.T.Context(), time.Second)
		defer cancel()
		h.DoContext(impatient, "POST", "/sandboxes", of(image)).Expect(0)
		var callers sync.WaitGroup
		for range 3 {
			callers.Go(func() { s.Equal(h.TryCreate(of(image)).Status, http.StatusCreated) })
		}
		callers.Wait()
		h.Restart()
		s.Equal([]any{h.Create(of(image)).Run("echo $IMAGE"), pulls.Load()}, []any{"first", int32(1)})

		s.Registry.Push(image, "second")
		h.Do("POST", httpapi.AdminPull, imagecache.Remote{Reference: image}).Expect(http.StatusNoContent)
		s.Equal(h.Create(of(image)).Run("echo $IMAGE"), "second")
		h.CheckAtRest()
	})
}

func TestAnImageStaysWhileAnythingUsesIt(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		s.Registry.Push(image, "app")
		usual := len(h.Fake.Images())
		more := func() int {
			h.Do("POST", "/gc", nil).Expect(http.StatusNoContent)
			return len(h.Fake.Images()) - usual
		}
		h.Do("POST", httpapi.AdminPull+"?name=app&memory=256", imagecache.Remote{Reference: image}).Expect(http.StatusCreated)
		box := h.Create(of("app"))
		for _, name := range []string{image, "app", box.ID} {
			h.Do("POST", httpapi.AdminPins, imagecache.Remote{Reference: name}).Expect(http.StatusCreated, fmt.Sprintf("%x", sha256.Sum256([]byte("app"))))
			h.Do("DELETE", httpapi.AdminPins+"?name="+name, nil).Expect(http.StatusNoContent)
		}
		snapshot := box.Snapshot("")
		h.Do("DELETE", "/templates/app", nil).Expect(http.StatusBadRequest, "in use by 1", box.ID)
		box.Kill()
		h.Do("DELETE", "/templates/app", nil).Expect(http.StatusNoContent)
		s.Equal(more(), 1)
		h.Do("DELETE", "/templates/"+snapshot, nil).Expect(http.StatusNoContent)
		s.Equal(more(), 0)
	})
}

func TestTheCacheDropsTheLeastRecentlyUsedTemplates(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		h.Node.Cache.TemplateBytes = 2 * fakevm.SnapshotBytes
		startsVMs := func(name string) int {
			s.Registry.Push("registry.test/"+name, name)
			before := h.Fake.Started()
			h.Create(of("registry.test/" + name)).Kill()
			h.CheckAtRest()
			return h.Fake.Started() - before
		}
		s.Equal([]int{startsVMs("a"), startsVMs("b"), startsVMs("a"), startsVMs("c"), startsVMs("a"), startsVMs("b")}, []int{2, 2, 1, 2, 1, 2})
		h.Do("DELETE", httpapi.AdminCache, nil).Expect(http.StatusNoContent)
		s.Equal(startsVMs("b"), 2)
	})
}

func TestOnlyATemplateOfAnImageCanBeResized(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create(testkit.Object{"metadata": testkit.Object{"agentenv.cpus": "4"}, "diskSizeMB": 300})
		s.Equal([]int{box.Get().CPUCount, box.Get().MemoryMB, box.Get().DiskSizeMB}, []int{4, 512, 300})
		h.TryCreate(of(box.Snapshot("big")), testkit.Object{"cpuCount": 1}).Expect(http.StatusBadRequest, "cannot be resized")
		h.TryCreate(testkit.Object{"memoryMB": 257}).Expect(http.StatusBadRequest, "even number")
		h.CheckAtRest()
	})
}

func TestAPoolHandsOutRestoredVMsAndRefills(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost("sandbox.pools = { base = 2 }")
		standing := func() int {
			s.Pass(time.Minute)
			return testkit.As[httpapi.Status](h.Do("GET", httpapi.AdminStatus, nil)).Standby
		}
		s.Equal(standing(), 2)
		before := h.Fake.Started()
		box := h.Create(testkit.Object{"envVars": testkit.Object{"MINE": "yes"}})
		s.Equal([]any{h.Fake.Started(), box.Run("echo $MINE")}, []any{before, "yes"})
		box.Snapshot("mine")
		h.Do("PUT", httpapi.AdminPools, map[string]int{"base": 1, "mine": 2}).Expect(http.StatusNoContent)
		s.Equal(standing(), 3)
		h.Do("DELETE", "/templates/mine", nil).Expect(http.StatusNoContent)
		s.Equal(standing(), 1)
		h.Fake.SetOthersMiB(fakevm.TotalMiB - 1500)
		s.Equal(standing(), 0)
		h.CheckAtRest()
	})
}

func TestARepairMakesDamagedSnapshotsAgain(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		damaged := slices.Collect(maps.Keys(h.Fake.Snapshots()))
		h.Do("POST", httpapi.AdminForget, damaged).Expect(http.StatusNoContent)
		h.CheckAtRest()
		for id := range h.Fake.Snapshots() {
			s.Equal(slices.Contains(damaged, id), false)
		}
		s.Equal(h.Fake.Snapshots()[testkit.As[string](h.Do("GET", httpapi.AdminSnapshot+"?template=base", nil))], true)
	})
}

func TestAHostThatIsNotSetUpSaysSo(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddEmptyHost()
		h.Start()
		for _, reply := range []testkit.Reply{h.TryCreate(), h.TryCreate(of(image)), h.Do("POST", "/v3/templates", `{"name":"app"}`)} {
			reply.Expect(http.StatusServiceUnavailable, "agentenv setup")
		}
		h.Do("POST", httpapi.AdminKernel+"?id=absent", "").Expect(http.StatusBadRequest)
		h.SetUp()
		h.TryCreate(of("code-interpreter-v1")).Expect(http.StatusNotFound, "--code-interpreter")
		h.TryCreate(of("docker")).Expect(http.StatusNotFound, "setup --docker")
		h.TryCreate(of("mcp-gateway")).Expect(http.StatusNotFound, "setup --mcp")
		h.TryCreate(of("desktop")).Expect(http.StatusNotFound, "setup --desktop")
		h.SetUp() // a new kernel replaces the old one's blank
		s.Equal(len(h.Node.Launcher.Blanks.List()), 1)
		h.CheckAtRest()
	})
}
