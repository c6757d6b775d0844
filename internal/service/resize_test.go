package service_test

import (
	"net/http"
	"testing"

	"agentenv/httpapi"
	"agentenv/internal/admission"
	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/testkit"
)

type object = testkit.Object

func buildElastic(c *testkit.Client) {
	job := c.Reserve(object{"name": "elastic", "cpuCount": 2, "maxCpuCount": 4, "memoryMB": 512, "maxMemoryMB": 2048})
	c.StartBuild(job, httpapi.BuildRequest{FromTemplate: "base", Steps: []build.Step{{Type: "RUN", Args: []string{"echo built >/built"}}}}).Expect(http.StatusAccepted)
	c.AwaitBuild(job)
}

func sizeOf(box *testkit.Sandbox) [3]int {
	d := box.Get()
	return [3]int{d.CPUCount, d.MemoryMB, d.DiskSizeMB}
}

func TestAResizableSandboxChangesWithinItsMaximumsAndItsQuota(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		team := h.NewTeam("team", auth.Quota{MemoryMiB: 1536})
		buildElastic(team)
		team.Do("GET", "/templates", nil).Expect(http.StatusOK, `"maxCpuCount":4,"maxMemoryMB":2048`)
		team.TryCreate(object{"templateID": "elastic", "memoryMB": 384}).Expect(http.StatusBadRequest, "cannot shrink")
		started := h.Fake.Started()
		box := team.Create(object{"templateID": "elastic", "cpuCount": 1, "memoryMB": 640})
		s.Equal(h.Fake.Started(), started+1)
		box.Run("echo kept >/dev/shm/mark")
		box.Post("connect", object{"cpuCount": 4}).Expect(http.StatusOK, `"cpuCount":1`)
		box.Pause()
		for code, size := range map[string]object{
			"sandbox_cpu_count_out_of_range": {"cpuCount": 5}, "sandbox_memory_out_of_range": {"memoryMB": 700},
			"sandbox_memory_shrink_unsupported": {"memoryMB": 512}, "sandbox_disk_not_resizable": {"diskSizeMB": 30000}, "above 0": {"cpuCount": 0},
		} {
			box.Post("connect", size).Expect(http.StatusBadRequest, code)
		}
		box.Post("connect", object{"memoryMB": 2048}).Expect(http.StatusForbidden, "1536 MiB of memory")
		box.Post("connect", object{"cpuCount": 4, "memoryMB": 1024}).Expect(http.StatusCreated, `"cpuCount":4,"memoryMB":1024`)
		s.Equal(box.Run("cat /dev/shm/mark"), "kept")
		s.Equal(h.Node.Admission.Load("team"), admission.Load{Sandboxes: 1, VCPUs: 4, MemoryMiB: 1024})
		box.Do("GET", "", nil).Expect(http.StatusOK, `"maxMemoryMB":2048`)
		h.Restart()
		h.CheckAtRest()
	})
}

func TestAMaximumThatCannotWorkIsRefused(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		for _, size := range []object{{"maxCpuCount": 1}, {"maxCpuCount": 33}, {"maxMemoryMB": 600}, {"maxMemoryMB": 384}, {"maxMemoryMB": 2176}, {"maxMemoryMB": -128}} {
			size["name"] = "bad"
			h.Do("POST", "/v3/templates", size).Expect(http.StatusBadRequest, "invalid max")
		}
	})
}

func TestAResumeFromDiskTakesAnySizeAndARollbackUndoesThat(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create()
		original := sizeOf(box)
		box.Run("echo kept >/mark")
		box.Pause()
		box.Post("connect", object{"cpuCount": 1}).Expect(http.StatusBadRequest, "sandbox_cpu_count_not_resizable")
		box.Post("connect", object{"memoryMB": 640}).Expect(http.StatusBadRequest, "sandbox_memory_not_resizable")
		box.Post("connect", object{"memory": false, "diskSizeMB": 1024}).Expect(http.StatusBadRequest, "cannot shrink")
		box.Post("connect", object{"memory": false, "memoryMB": 100}).Expect(http.StatusBadRequest, "memory size")
		box.Post("connect", object{"memory": false, "cpuCount": 8, "memoryMB": 300, "diskSizeMB": 50000}).Expect(http.StatusCreated)
		s.Equal(sizeOf(box), [3]int{8, 300, 50000})
		s.Equal(box.Run("cat /mark"), "kept")
		s.Equal(sizeOf(box.Fork(1)[0]), [3]int{8, 300, 50000})
		h.Restart()
		box.Post("rollback", nil).Expect(http.StatusOK)
		s.Equal(sizeOf(box), original)

		box.Post("pause", object{"memory": false}).Expect(http.StatusNoContent)
		box.Post("connect", object{"cpuCount": 3}).Expect(http.StatusCreated)
		box.Pause()
		box.Resume()
		s.Equal(sizeOf(box)[0], 3)
		h.CheckAtRest()
	})
}
