package sandbox_test

import (
	"net/http"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/testkit"
	"agentenv/internal/testkit/fakevm"
	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

func states(boxes ...*testkit.Sandbox) string {
	var all []string
	for _, box := range boxes {
		all = append(all, box.State())
	}
	return strings.Join(all, " ")
}

func TestDeadlinesKillOrPause(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		killed, paused, extended := h.Create(testkit.Object{"timeout": 60}), h.Create(testkit.Object{"timeout": 60, "autoPause": true}), h.Create(testkit.Object{"timeout": 60})
		extended.Post("connect", testkit.Object{"timeout": 120}).Expect(http.StatusOK)
		extended.Post("connect", testkit.Object{"timeout": 1}).Expect(http.StatusOK) // a connect never shortens
		h.Restart()
		s.Pass(59 * time.Second)
		s.Equal(states(killed, paused, extended), "running running running")
		s.Pass(time.Second)
		s.Equal(states(killed, paused, extended), "gone paused running")
		paused.Post("timeout", testkit.Object{"timeout": 5}).Expect(http.StatusNotFound)
		extended.Post("timeout", testkit.Object{"timeout": 5}).Expect(http.StatusNoContent)
		s.Pass(5 * time.Second)
		s.Equal(states(extended), "gone")
		h.CheckAtRest()
	})
}

func TestAPauseThatFailsAtTheDeadlineIsTriedAgain(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create(testkit.Object{"timeout": 60, "autoPause": true})
		h.Fake.OnStep(func(step string) error { return map[string]error{"Sync": syscall.ENOSPC}[step] })
		box.Post("pause", nil).Expect(http.StatusInsufficientStorage, "still running")
		s.Pass(2 * time.Minute)
		s.Equal(box.Run("echo alive"), "alive")
		h.Fake.OnStep(nil)
		s.Pass(10 * time.Second)
		s.Equal(box.State(), "paused")
		h.CheckAtRest()
	})
}

func TestATeamsLifetimeBoundsEveryDeadline(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		team := s.AddHost().NewTeam("brief", auth.Quota{LifetimeSeconds: 100})
		team.TryCreate().Expect(http.StatusBadRequest, "from 1 to 100")
		box := team.Create(testkit.Object{"timeout": 10})
		box.Post("timeout", testkit.Object{"timeout": 1000}).Expect(http.StatusNoContent)
		s.Pass(100 * time.Second)
		s.Equal(box.State(), "gone")
	})
}

func TestRetentionDeletesOnlyWhatStaysPaused(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h, options := s.AddHost("limits.pause_under_pressure = false"), testkit.Object{"pausedRetentionSeconds": 3600, "timeout": 9000}
		running, expiring, spared := h.Create(options), h.Create(options), h.Create(options)
		expiring.Pause()
		spared.Pause()
		spared.Do("PUT", "paused-retention", "{}").Expect(http.StatusNoContent)
		h.Restart()
		s.Pass(time.Hour)
		s.Equal(states(running, expiring, spared), "running gone paused")
		h.CheckAtRest()
	})
}

func TestAStartFromDiskKeepsUnsyncedFilesAndDropsMemory(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		for _, keepMemory := range []bool{false, true} {
			box := h.Create(testkit.Object{"envVars": testkit.Object{"MINE": "yes"}})
			box.Run("echo kept >/file; echo dropped >/dev/shm/file")
			box.Post("pause", testkit.Object{"memory": keepMemory}).Expect(http.StatusNoContent)
			box.Post("connect", testkit.Object{"memory": !keepMemory}).Expect(http.StatusCreated)
			s.Equal(box.Run("cat /file; echo $MINE $E2B_SANDBOX_ID"), "kept yes "+box.ID)
			_, err := box.TryRun("cat /dev/shm/file")
			s.Equal(err != nil, true)
		}
		h.CheckAtRest()
	})
}

func TestOnAnotherVMMOnlyTheDiskComesBack(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create()
		box.Run("echo synced >/file; sync")
		box.Pause()
		for _, other := range []vmunit.Identity{{VMM: "fake", Version: "1", CPU: "Other"}, {VMM: "fake", Version: "2", CPU: "Fake 1"}, {VMM: "other", Version: "1"}} {
			h.Fake.SetIdentity(other)
			box.Post("connect", nil).Expect(http.StatusConflict, "cannot run on this host", "set memory to false")
		}
		box.Post("connect", testkit.Object{"memory": false}).Expect(http.StatusCreated)
		s.Equal(box.Run("cat /file"), "synced")
		s.Equal(h.Create().Run("echo $IMAGE"), "base")
		h.CheckAtRest()
	})
}

func TestARestartAdoptsWhatRunsAndExplainsWhatDoesNot(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		kept, lost := h.Create(), h.Create()
		record, _ := h.Node.Manager.Registry.Record(lost.ID)
		h.Stop()
		h.Fake.KillVM(record.Slot)
		h.Start()
		s.Equal(kept.Run("echo alive"), "alive")
		lost.Do("GET", "", nil).Expect(http.StatusNotFound, "killed from outside", "memory set to false")
		lost.Post("rollback", nil).Expect(http.StatusConflict, "no pause or snapshot")
		kept.Snapshot("")
		h.PowerCut()
		h.Start()
		kept.Do("GET", "", nil).Expect(http.StatusNotFound, "the host went down", "/rollback")
		h.CheckAtRest()
		h.Stop()
		s.Pass(25 * time.Hour)
		h.Start()
		s.Pass(time.Second)
		s.Equal(states(kept, lost), "lost gone")
	})
}

func TestInterruptedSandboxesResumeWithTheTimeTheyHadLeft(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		waiting, visited, paused := h.Create(), h.Create(), h.Create()
		paused.Pause()
		h.Do("POST", httpapi.AdminInterrupt, nil).Expect(http.StatusNoContent)
		s.Pass(10 * time.Minute)
		visited.Run("echo")
		s.Equal(states(waiting, visited, paused), "paused running paused")
		h.Restart()
		s.Equal(states(waiting, visited, paused), "running running paused")
		s.Equal(time.Until(waiting.Get().EndAt), time.Hour)

		h.Do("POST", httpapi.AdminInterrupt, nil).Expect(http.StatusNoContent)
		h.PowerCut()
		h.Start()
		h.Do("DELETE", httpapi.AdminInterrupt, nil).Expect(http.StatusNoContent)
		s.Equal(states(waiting, visited), "paused paused")
	})
}

func TestARollbackToASnapshotTakesItsSizeAndKeepsTheDeadline(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost("limits.max_running = 1")
		small := h.Create(testkit.Object{"memoryMB": 256})
		small.Run("echo small >/dev/shm/name")
		name := small.Snapshot("small")
		small.Kill()
		box := h.Create()
		end := box.Get().EndAt
		box.Post("rollback", testkit.Object{"snapshotID": "absent"}).Expect(http.StatusNotFound)
		box.Post("rollback", testkit.Object{"snapshotID": name}).Expect(http.StatusOK)
		s.Equal([]any{box.Run("cat /dev/shm/name"), box.Get().MemoryMB, box.Get().EndAt}, []any{"small", 256, end})
		h.CheckAtRest()
	})
}

func TestThePauseOfAHaltedGuestLeavesTheGoodPauseBeforeIt(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create()
		box.Run("echo good >/dev/shm/mark")
		box.Pause()
		box.Resume()
		for range 2 {
			box.Run("halt")
			box.Post("pause", testkit.Object{"requireHealthyGuest": true}).Expect(http.StatusServiceUnavailable)
			box.Pause()
			h.Restart()
			box.Post("connect", nil).Expect(http.StatusConflict, "still does not", "/rollback")
			h.CheckAtRest()
			box.Post("connect", testkit.Object{"memory": false}).Expect(http.StatusCreated)
		}
		box.Post("rollback", nil).Expect(http.StatusOK)
		s.Equal(box.Run("cat /dev/shm/mark"), "good")
		h.CheckAtRest()
	})
}

func TestAGuestThatWasOnlyBusyIsResumed(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create(testkit.Object{"autoPause": true, "autoPauseMemory": false})
		box.Snapshot("")
		box.Run("echo latest >/dev/shm/mark; busy")
		box.Post("timeout", testkit.Object{"timeout": 0})
		s.Pass(time.Minute)
		s.Equal([]any{box.Get().PauseMode, box.Get().EnvdUnresponsiveAtPause}, []any{"full", true})
		box.Resume()
		box.Post("rollback", nil).Expect(http.StatusOK)
		s.Equal(box.Run("cat /dev/shm/mark"), "latest")
		h.CheckAtRest()
	})
}

func TestOnlyASandboxThatMaySoonResumeIsWarmed(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		warmedBy := func(pause func(*testkit.Sandbox)) int {
			before := len(h.Fake.Warmed())
			pause(h.Create(testkit.Object{"autoPause": true}))
			s.Pass(time.Second)
			return len(h.Fake.Warmed()) - before
		}
		s.Equal(warmedBy((*testkit.Sandbox).Pause), 1)
		s.Equal(warmedBy(func(box *testkit.Sandbox) { box.Post("timeout", testkit.Object{"timeout": 0}) }), 1)
		s.Equal(warmedBy(func(box *testkit.Sandbox) { box.Post("pause", testkit.Object{"memory": false}) }), 0)
		s.Equal(warmedBy(func(*testkit.Sandbox) { s.Must(h.Node.Bulk.PauseAll(s.T.Context())) }), 0)
		s.Equal(warmedBy(func(box *testkit.Sandbox) { h.Fake.SetOthersMiB(fakevm.TotalMiB - 1500); box.Pause() }), 0)
	})
}

func TestEgressRulesReachTheVMAndOutlastAPause(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create(testkit.Object{"allow_internet_access": false})
		egress := func() network.Egress {
			record, _ := h.Node.Manager.Registry.Record(box.ID)
			return h.Fake.VMs()[record.Slot].Egress
		}
		s.Equal(egress().Offline, true)
		rules := testkit.Object{"allowOut": []string{"192.0.2.1", "*.a.test"}, "denyOut": []string{"0.0.0.0/0"}, "dnsServers": []string{"192.0.2.53"}}
		box.Do("PUT", "network", rules).Expect(http.StatusNoContent)
		s.Equal(egress().Domains, []string{"*.a.test"})
		box.Pause()
		box.Resume()
		s.Equal([]any{egress().Offline, egress().Domains, box.Get().Network.AllowOut}, []any{false, []string{"*.a.test"}, rules["allowOut"]})
	})
}

func TestTheLogHasStatesConsoleAndCommandsInOrder(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		box := s.AddHost().Create()
		for _, step := range []func(){func() { box.Run("echo one") }, box.Pause, box.Resume} {
			s.Pass(time.Second)
			step()
		}
		log := box.Do("GET", "logs", nil).Expect(http.StatusOK).Body
		s.Equal(regexp.MustCompile(`created from template.*console: running.*ran echo one.*sandbox paused.*sandbox resumed`).MatchString(log), true)
		box.Do("GET", "metrics", nil).Expect(http.StatusOK, `"cpuCount":2`)
		box.Do("GET", "metrics?start=-1", nil).Expect(http.StatusBadRequest)
	})
}
