package sandbox_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"agentenv/internal/testkit"
	"agentenv/internal/testkit/fakeclock"
	"agentenv/internal/testkit/fakevm"
)

// tally is what the callers of one sandbox were told.
type tally struct {
	*testkit.Sandbox
	pauses, resumes, kills atomic.Int32
	// unattended is set once a deadline, a rollback or a dying VM may have changed its state too.
	unattended atomic.Bool
}

// TestRandomSchedules has several callers do everything at once to a few sandboxes, while calls to the host fail.
func TestRandomSchedules(t *testing.T) {
	for seed := range fakeclock.Seeds(20) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			testkit.Run(t, func(s *testkit.Site) {
				h := s.AddHost("limits.max_running = 6")
				all := []*tally{{Sandbox: h.Create(testkit.Object{"autoPause": true})}, {Sandbox: h.Create()}, {Sandbox: h.Create()}}
				var mu sync.Mutex
				steps := rand.New(rand.NewPCG(seed, 0))
				h.Fake.OnStep(func(step string) error {
					mu.Lock()
					yields, fails := steps.IntN(20), steps.IntN(60) == 0
					mu.Unlock()
					for range yields {
						runtime.Gosched()
					}
					if fails && !strings.HasPrefix(step, "Resume") {
						return errors.New("injected failure")
					}
					return nil
				})
				var callers sync.WaitGroup
				for caller := range uint64(5) {
					callers.Go(func() {
						r := rand.New(rand.NewPCG(seed, 1+caller))
						for range 25 {
							randomCall(h, r, all[r.IntN(len(all))])
						}
					})
				}
				callers.Wait()
				h.Fake.OnStep(nil)
				s.Pass(time.Minute)
				h.CheckAtRest()
				for _, it := range all {
					// In whatever order they were answered, pauses and resumes must alternate, and end in the state that it has.
					ahead, state := it.pauses.Load()-it.resumes.Load(), it.State()
					wrongKills := it.kills.Load() > 1 || it.kills.Load() == 1 && state != "gone"
					if wrongKills || !it.unattended.Load() && state != "gone" && ahead != map[string]int32{"running": 0, "paused": 1}[state] {
						s.T.Errorf("it is %s after %d more pauses than resumes, and %d kills", state, ahead, it.kills.Load())
					}
				}
			})
		})
	}
}

func randomCall(h *testkit.Host, r *rand.Rand, it *tally) {
	count := func(n *atomic.Int32, reply testkit.Reply, status int) testkit.Reply {
		if reply.Status == status {
			n.Add(1)
		}
		return reply
	}
	var reply testkit.Reply
	switch n := r.IntN(200); {
	case n < 60:
		reply = count(&it.pauses, it.Post("pause", nil), http.StatusNoContent)
	case n < 130:
		reply = count(&it.resumes, it.Post("connect", nil), http.StatusCreated)
	case n < 140:
		it.unattended.Store(true)
		reply = it.Post("rollback", nil)
	case n < 165:
		ctx, cancel := context.WithCancel(h.T.Context())
		defer cancel()
		if r.IntN(3) == 0 {
			go cancel()
		}
		reply = h.DoContext(ctx, "POST", "/sandboxes/"+it.ID+"/fork", testkit.Object{"count": 1 + r.IntN(3), "timeout": 1})
	case n < 175:
		reply = it.Do("PUT", "paused-retention", testkit.Object{"pausedRetentionSeconds": 7200})
	case n < 192:
		reply = it.Post("snapshots", nil)
	case n < 196:
		it.unattended.Store(true)
		reply = it.Post("timeout", testkit.Object{"timeout": 0})
	case n < 198:
		it.unattended.Store(true)
		record, _ := h.Node.Manager.Registry.Record(it.ID)
		h.Fake.KillVM(record.Slot)
	default:
		reply = count(&it.kills, it.Do("DELETE", "", nil), http.StatusNoContent)
	}
	if reply.Status >= 500 && !strings.Contains(reply.Body, "injected") {
		h.T.Errorf("a caller got %d %s", reply.Status, reply.Body)
	}
}

// duringCapture runs first, and once that has stopped the VM, starts second. It returns when both have ended.
func duringCapture(h *testkit.Host, first, second func()) {
	var other sync.WaitGroup
	var begun atomic.Bool
	h.Fake.OnStep(func(step string) error {
		if step == "Save" && !begun.Swap(true) {
			other.Go(second)
			time.Sleep(time.Second)
		}
		return nil
	})
	first()
	other.Wait()
}

func TestAKillDuringAPauseComesAfterIt(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create()
		duringCapture(h, box.Pause, box.Kill)
		s.Equal(box.State(), "gone")
		h.CheckAtRest()
	})
}

func TestAKillEndsAVMWhoseCaptureHangs(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost("sandbox.guest_timeout_seconds = 100")
		box := h.Create()
		box.Run("busy")
		go box.Post("pause", nil)
		s.Pass(time.Second)
		began := time.Now()
		box.Kill()
		s.Equal(time.Since(began), 10*time.Second)
		h.CheckAtRest()
	})
}

func TestAForkUnderWayAtTheDeadlineFinishes(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		source := h.Create()
		var children []*testkit.Sandbox
		duringCapture(h, func() { children = source.Fork(2) }, func() { source.Post("timeout", testkit.Object{"timeout": 0}) })
		s.Pass(time.Second)
		s.Equal([]string{source.State(), children[0].State(), children[1].Get().ParentID}, []string{"gone", "running", source.ID})
	})
}

func TestTrafficDuringAPauseWaitsAndResumes(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create(testkit.Object{"autoResume": testkit.Object{"enabled": true}})
		duringCapture(h, box.Pause, func() { s.Equal(box.Visit(fakevm.WebPort).Status, http.StatusOK) })
		s.Equal(box.State(), "running")
	})
}

func TestOfManyResumesOneStartsAVM(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create()
		box.Pause()
		before, statuses := h.Fake.Started(), make([]int, 4)
		var callers sync.WaitGroup
		for i := range statuses {
			callers.Go(func() { statuses[i] = box.Post("connect", nil).Status })
		}
		callers.Wait()
		slices.Sort(statuses)
		s.Equal(statuses, []int{200, 200, 200, 201})
		s.Equal(h.Fake.Started(), before+1)
	})
}

func TestAClientThatLeavesGetsNoSandbox(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		source := h.Create()
		h.Fake.OnStep(func(step string) error {
			if step == "Load" {
				time.Sleep(2 * time.Second)
			}
			return nil
		})
		for _, path := range []string{"/v2/sandboxes", "/sandboxes/" + source.ID + "/fork"} {
			ctx, cancel := context.WithTimeout(s.T.Context(), time.Second)
			h.DoContext(ctx, "POST", path, testkit.Object{"templateID": "base"}).Expect(0)
			cancel()
			s.Pass(5 * time.Second)
			s.Equal(len(h.List("")), 1)
		}
		h.CheckAtRest()
	})
}
