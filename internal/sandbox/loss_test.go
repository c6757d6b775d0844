package sandbox_test

import (
	"errors"
	"net/http"
	"testing"
	"time"

	"agentenv/internal/testkit"
)

var fromDisk = testkit.Object{"memory": false}

func TestALostSandboxStartsFromWhatItHadSynced(t *testing.T) {
	for command, reason := range map[string]string{"reboot": "rebooted", "poweroff": "powered off"} {
		testkit.Run(t, func(s *testkit.Site) {
			h := s.AddHost()
			box := h.Create(testkit.Object{"timeout": 3600})
			box.Run("echo kept >/file; sync; echo dropped >/file")
			_, _ = box.TryRun(command)
			s.Pass(5 * time.Second)
			h.Restart()
			h.CheckAtRest()
			box.Post("connect", nil).Expect(http.StatusNotFound, reason, "memory set to false")
			box.Post("rollback", nil).Expect(http.StatusConflict, "no pause or snapshot")
			listed := h.List("state=lost")[0]
			s.Equal([]bool{listed.DiskKept, listed.SavedAt.IsZero()}, []bool{true, true})
			box.Post("connect", fromDisk).Expect(http.StatusCreated)
			s.Equal(box.Run("cat /file"), "kept")
			s.Equal(box.Get().DiskKept, false)
			h.CheckAtRest()
		})
	}
}

func TestASalvagedDiskLeavesTheRollbackAsItWas(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create()
		box.Run("echo saved >/dev/shm/mark")
		box.Pause()
		box.Resume()
		for range 2 {
			_, _ = box.TryRun("echo later >/dev/shm/mark; reboot")
			h.CheckAtRest()
			s.Pass(48 * time.Hour)
			box.Post("rollback", nil).Expect(http.StatusOK)
			s.Equal(box.Run("cat /dev/shm/mark"), "saved")
			h.CheckAtRest()
		}
	})
}

func TestASalvagedDiskAloneIsKeptForADay(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create()
		_, _ = box.TryRun("reboot")
		s.Pass(23 * time.Hour)
		s.Equal(box.State(), "lost")
		s.Pass(2 * time.Hour)
		s.Equal(box.State(), "gone")
		h.CheckAtRest()
	})
}

func TestADiskThatCannotBeSalvagedIsNotOffered(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create()
		h.Fake.OnStep(func(step string) error {
			if step == "Sync" {
				return errors.New("injected failure")
			}
			return nil
		})
		_, _ = box.TryRun("reboot")
		h.CheckAtRest()
		box.Post("connect", fromDisk).Expect(http.StatusNotFound, "rebooted")
	})
}

func TestAGuestThatOnlyPrintsAHaltRunsOn(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		box := s.AddHost().Create(testkit.Object{"timeout": 3600})
		box.Run("console reboot: System halted")
		s.Pass(time.Minute)
		s.Equal(box.Run("echo alive"), "alive")
	})
}

func TestRequestsToAGuestThatAnswersNothingFailWithTheCause(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create(testkit.Object{"timeout": 3600})
		s.Equal(box.Run("sleep 120; echo patient"), "patient")
		box.Snapshot("")
		box.Run("halt")
		for _, limit := range []time.Duration{20 * time.Second, 3 * time.Second} {
			began := time.Now()
			box.Visit(8080).Expect(http.StatusBadGateway, "its network device is down")
			s.Equal(time.Since(began) < limit, true)
		}
		box.Post("rollback", nil).Expect(http.StatusOK)
		s.Equal(box.Run("echo back"), "back")
		h.CheckAtRest()
	})
}
