package admission_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/admission"
	"agentenv/internal/auth"
	"agentenv/internal/testkit"
	"agentenv/internal/testkit/fakevm"
)

const full = "maximum number of concurrent sandboxes"

// createSoon starts a create that may have to wait, and returns once it has ended or does wait.
func createSoon(ctx context.Context, c *testkit.Client) <-chan testkit.Reply {
	reply := make(chan testkit.Reply, 1)
	go func() { reply <- c.DoContext(ctx, "POST", "/v2/sandboxes", testkit.Object{"templateID": "base"}) }()
	synctest.Wait()
	return reply
}

func TestEachLimitRefusesAndNamesItself(t *testing.T) {
	for setting, words := range map[string]string{
		"limits.max_running = 2": "limits.max_running", "limits.max_vcpus = 5": "limits.max_vcpus", "limits.memory_overcommit = 0.1\nsandbox.memory_mib = 700": "limits.memory_overcommit",
	} {
		testkit.Run(t, func(s *testkit.Site) {
			h := s.AddHost(setting)
			first, _ := h.Create(), h.Create()
			h.TryCreate().Expect(http.StatusTooManyRequests, full, words)
			first.Post("fork", nil).Expect(http.StatusCreated, words)
			first.Pause()
			h.Create()
			first.Post("connect", nil).Expect(http.StatusTooManyRequests, words)
			h.CheckAtRest()
		})
	}
}

func TestTheHostKeepsMemoryAndDiskFree(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		h.Fake.SetOthersMiB(fakevm.TotalMiB - 1000)
		h.TryCreate().Expect(http.StatusTooManyRequests, "1000 MiB are available")
		s.Equal(h.Node.Admission.Room().Full, "its memory is full")
		h.Fake.SetOthersMiB(0)
		h.Fake.SetFreeDisk(2 << 30)
		h.Create().Run("allocate 2000")
		s.Pass(time.Second)
		h.TryCreate().Expect(http.StatusTooManyRequests, "are kept for pauses")
		s.Equal(h.Node.Admission.Room().Full, "its disk is full")
	})
}

func TestQuotasCountWhatRunsAndWhatIsStored(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		team := s.AddHost().NewTeam("small", auth.Quota{MemoryMiB: 1024, StoredMiB: 2 * fakevm.SnapshotBytes >> 20})
		team.TryCreate(testkit.Object{"memoryMB": 2048}).Expect(http.StatusForbidden, "1024 MiB of memory")
		first, second := team.Create(), team.Create()
		team.TryCreate().Expect(http.StatusTooManyRequests, "the team's quota")
		first.Pause()
		second.Snapshot("kept")
		s.Pass(time.Second)
		team.TryCreate().Expect(http.StatusForbidden, "20 MiB stored")
		second.Post("fork", nil).Expect(http.StatusForbidden, "stored")
		first.Kill()
		s.Pass(time.Second)
		team.Create()
		team.Do("GET", "/teams", nil).Expect(http.StatusOK, `"sandboxes":2`, `"storedMiB":10`)
	})
}

func TestStartsThatWaitGetRoomInOrderAndAtOnce(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h, ctx := s.AddHost("limits.max_running = 1", "limits.queue_seconds = 50"), s.T.Context()
		box, began := h.Create(), time.Now()
		leaving, leave := context.WithCancel(ctx)
		createSoon(leaving, h.Client)
		var replies []<-chan testkit.Reply
		for range 10 {
			replies = append(replies, createSoon(ctx, h.Client))
		}
		last := createSoon(ctx, h.Client)
		leave()
		s.Pass(0)
		for _, reply := range replies {
			box.Kill()
			box = h.Sandbox(testkit.As[httpapi.Connection]((<-reply).Expect(http.StatusCreated)))
		}
		s.Equal(time.Since(began), time.Duration(0))
		(<-last).Expect(http.StatusTooManyRequests, full)
		s.Equal(time.Since(began), 50*time.Second)
		h.CheckAtRest()
	})
}

func TestAFullQuotaHoldsUpNoOtherTeamAndFreedMemoryIsNoticed(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		team := h.NewTeam("full", auth.Quota{Sandboxes: 1})
		team.Create()
		h.Fake.SetOthersMiB(fakevm.TotalMiB)
		first, second := createSoon(s.T.Context(), team), createSoon(s.T.Context(), h.Client)
		h.Fake.SetOthersMiB(0)
		(<-second).Expect(http.StatusCreated)
		s.Equal(len(first), 0)
		(<-first).Expect(http.StatusTooManyRequests)
	})
}

// allocate starts guests that use so many MiB each, and returns what tells their states.
func allocate(h *testkit.Host, sizes ...int) (boxes []*testkit.Sandbox, states func() string) {
	for _, mib := range sizes {
		boxes = append(boxes, h.Create())
		boxes[len(boxes)-1].Run(fmt.Sprint("allocate ", mib))
	}
	return boxes, func() string {
		var all []string
		for _, box := range boxes {
			all = append(all, box.State())
		}
		return strings.Join(all, " ")
	}
}

// lack leaves the host so many MiB below the point at which it pauses sandboxes, which is a 32nd of its memory.
func lack(h *testkit.Host, mib int) {
	h.Fake.SetOthersMiB(fakevm.TotalMiB - int(h.Fake.PrivateBytes()>>20) - fakevm.TotalMiB/32 + mib)
}

func TestOthersArePausedInPlaceOfALargestGuestThatDoesNotAnswer(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		boxes, states := allocate(h, 4000, 300, 200, 100)
		boxes[0].Run("halt")
		lack(h, 400)
		s.Pass(3 * time.Second)
		s.Equal(states(), "running paused paused running")
		lack(h, 50)
		s.Pass(30 * time.Second)
		s.Equal(states(), "running paused paused paused")
		h.Fake.SetOthersMiB(0)
		s.Pass(2 * time.Second)
		s.Equal(states(), "running running running running")
	})
}

func TestSlowPausesRunTogetherAndNoMoreOfThemThanAreNeeded(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		_, states := allocate(h, 100, 300, 200, 90)
		h.Fake.OnStep(func(step string) error {
			if step == "Save" {
				time.Sleep(10 * time.Second)
			}
			return nil
		})
		lack(h, 450)
		s.Pass(12 * time.Second)
		s.Equal(states(), "running paused paused running")
		h.Restart()
		s.Equal(states(), "running paused paused running")
		h.Fake.SetOthersMiB(0)
		s.Pass(2 * time.Second)
		s.Equal(states(), "running running running running")
	})
}

func TestTheLocalHostHasMemoryAndADisk(t *testing.T) {
	host := admission.LocalHost{DataDir: t.TempDir()}
	disk, err := host.Disk()
	if memory := host.Memory(); err != nil || memory.AvailableMiB <= 0 || memory.AvailableMiB > memory.TotalMiB || disk.FreeBytes > disk.TotalBytes {
		t.Errorf("it has %+v and %+v: %v", memory, disk, err)
	}
}

func TestTheQueueServesTheTeamThatRunsLeast(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost("limits.max_running = 3", "limits.queue_seconds = 50")
		crowd, single := h.NewTeam("crowd", auth.Quota{}), h.NewTeam("single", auth.Quota{})
		first, _, _ := crowd.Create(), crowd.Create(), crowd.Create()
		ctx, cancel := context.WithCancel(s.T.Context())
		defer cancel()
		for range 5 {
			createSoon(ctx, crowd)
		}
		last := createSoon(ctx, single)
		first.Kill()
		(<-last).Expect(http.StatusCreated)
	})
}

func TestAQuotaRefusesAPauseAndLosesNothing(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		team := h.NewTeam("small", auth.Quota{StoredMiB: 2*fakevm.SnapshotBytes>>20 + 1})
		var all []*testkit.Sandbox
		replies := make(chan testkit.Reply)
		for range 5 {
			all = append(all, team.Create(testkit.Object{"autoPause": true, "timeout": 60}))
			all[len(all)-1].Run("echo kept >/dev/shm/mark")
		}
		for _, box := range all {
			go func() { replies <- box.Post("pause", nil) }()
		}
		for range all {
			if reply := <-replies; reply.Status != http.StatusNoContent {
				reply.Expect(http.StatusForbidden, "21 MiB stored", "still running")
			}
		}
		s.Equal(len(team.List("state=paused")), 2)
		h.CheckAtRest()
		// A pause at the deadline cannot be refused, and one that replaces another adds nothing.
		s.Pass(time.Minute)
		s.Equal(len(team.List("state=paused")), 5)
		for _, box := range all {
			box.Resume()
			s.Equal(box.Run("cat /dev/shm/mark"), "kept")
			box.Pause()
		}
		h.CheckAtRest()
	})
}
