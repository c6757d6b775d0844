package cluster_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/testkit"
	"agentenv/internal/testkit/fakevm"
)

// nodes is a cluster of the nodes a, b and c.
type nodes struct {
	*testkit.Site
	byName map[string]*testkit.Host
}

func runCluster(t *testing.T, test func(nodes), settings ...string) {
	t.Parallel()
	testkit.Run(t, func(s *testkit.Site) {
		c := nodes{s, map[string]*testkit.Host{}}
		for _, name := range []string{"a", "b", "c"} {
			c.byName[name] = s.AddNode(name, settings...)
		}
		test(c)
	})
}

// create returns a sandbox as seen through a node that does not own it, with its owner and that other node.
func (c nodes) create(options ...testkit.Object) (box *testkit.Sandbox, owner, other *testkit.Host) {
	box = c.byName["a"].Create(options...)
	name := box.Get().Node
	other = c.byName[map[string]string{"a": "b", "b": "c", "c": "a"}[name]]
	return box.Through(other), c.byName[name], other
}

func (c nodes) vms() (n int) {
	for _, h := range c.byName {
		n += len(h.Fake.VMs())
	}
	return n
}

func (c nodes) checkAtRest() {
	c.T.Helper()
	for _, h := range c.byName {
		h.CheckAtRest()
	}
}

func TestEveryNodeAnswersForEverySandbox(t *testing.T) {
	runCluster(t, func(c nodes) {
		team := c.byName["a"].NewTeam("team", auth.Quota{})
		source := team.Through(c.byName["b"]).Create()
		source.Run("echo shared >/dev/shm/mark")
		source.Snapshot("app")
		used := map[string]bool{}
		for _, h := range c.byName {
			box := team.Through(h).Create(testkit.Object{"templateID": "app"})
			used[box.Get().Node] = true
			for _, gateway := range c.byName {
				box.Through(gateway).Pause()
				box.Through(gateway).Resume()
				c.Equal(box.Through(gateway).Run("cat /dev/shm/mark"), "shared")
			}
		}
		c.Equal([]any{len(used) > 1, len(team.List(""))}, []any{true, 4})
		team.Do("DELETE", "/templates/app", nil).Expect(http.StatusBadRequest, "in use by 3")
		team.Do("GET", "/teams", nil).Expect(http.StatusOK, `"sandboxes":4`)
		c.checkAtRest()
	}, "limits.max_running = 2")
}

func TestAQuotaHoldsAcrossNodes(t *testing.T) {
	runCluster(t, func(c nodes) {
		team := c.byName["a"].NewTeam("team", auth.Quota{Sandboxes: 2})
		for _, h := range c.byName { // so that all nodes admit their starts before any is on record
			h.Fake.OnStep(func(step string) error {
				if step == "Load" {
					time.Sleep(time.Second)
				}
				return nil
			})
		}
		var callers sync.WaitGroup
		for range 6 {
			callers.Go(func() { team.TryCreate() })
		}
		callers.Wait()
		c.Equal([]int{len(team.List("")), c.vms()}, []int{2, 2})
	}, "limits.max_running = 2")
}

func TestOneIdempotencyKeyMakesOneSandbox(t *testing.T) {
	runCluster(t, func(c nodes) {
		for _, h := range c.byName {
			h.With("Idempotency-Key", "once").Create()
		}
		c.Equal(c.vms(), 1)
	})
}

func TestAForkOverflowsToOtherNodes(t *testing.T) {
	runCluster(t, func(c nodes) {
		source, _, _ := c.create()
		source.Run("echo parent >/dev/shm/mark")
		for _, child := range source.Fork(5) {
			c.Equal(child.Run("cat /dev/shm/mark; echo $E2B_SANDBOX_ID"), "parent "+child.ID)
		}
		source.Post("fork", nil).Expect(http.StatusCreated, "the host is full")
		c.checkAtRest()
	}, "limits.max_running = 2")
}

func TestAPausedSandboxOutlastsItsNode(t *testing.T) {
	runCluster(t, func(c nodes) {
		box, owner, _ := c.create(testkit.Object{"autoResume": testkit.Object{"enabled": true}, "envVars": testkit.Object{"MINE": "yes"}})
		box.Run("echo kept >/dev/shm/mark")
		box.Pause()
		c.Pass(time.Second)
		c.Equal(*box.Get().Uploaded, true)
		owner.PowerCut()
		c.Pass(2 * testkit.Lease)
		c.Equal(box.Run("cat /dev/shm/mark; echo $MINE"), "kept yes")
		owner.Start()
		c.Pass(time.Second)
		_, stale := owner.Node.Manager.Registry.Record(box.ID)
		c.Equal([]any{stale, box.Through(owner).Run("echo reached")}, []any{false, "reached"})
		c.checkAtRest()
	})
}

func TestAPauseThatWasNotUploadedFallsBackToOneThatWas(t *testing.T) {
	runCluster(t, func(c nodes) {
		box, owner, _ := c.create()
		box.Run("echo first >/dev/shm/mark")
		box.Pause()
		c.Pass(time.Second)
		box.Resume()
		box.Run("echo second >/dev/shm/mark")
		c.S3.Down.Store(true)
		box.Pause()
		owner.PowerCut()
		c.S3.Down.Store(false)
		c.Pass(2 * testkit.Lease)
		box.Post("connect", nil).Expect(http.StatusNotFound, "before its pause had been uploaded")
		box.Post("rollback", nil).Expect(http.StatusOK)
		c.Equal(box.Run("cat /dev/shm/mark"), "first")
	})
}

func TestANodeThatIsCutOffStopsServingBeforeAnotherStarts(t *testing.T) {
	runCluster(t, func(c nodes) {
		box, owner, other := c.create()
		box.Snapshot("")
		owner.Isolate(true)
		for box.State() != "lost" {
			c.Pass(100 * time.Millisecond)
		}
		for _, h := range c.byName {
			h.Fake.OnStep(func(step string) error {
				if step == "Load" {
					c.Equal(box.Through(owner).Visit(fakevm.WebPort).Status, http.StatusServiceUnavailable)
				}
				return nil
			})
		}
		box.Post("rollback", nil).Expect(http.StatusOK)
		owner.Do("GET", "/health", nil).Expect(http.StatusServiceUnavailable)
		other.Do("GET", "/nodes", nil).Expect(http.StatusOK, `"lost"`)
		c.Etcd.Compact()
		owner.Isolate(false)
		c.Pass(testkit.Lease)
		c.Equal([]any{len(owner.Fake.VMs()), c.vms(), box.Through(owner).Run("echo one")}, []any{0, 1, "one"})
	})
}

func TestASandboxIsNotTakenWhileTooFewNodesKnowItsOwnerIsLost(t *testing.T) {
	runCluster(t, func(c nodes) {
		box, owner, other := c.create()
		box.Snapshot("")
		name := box.Get().Node
		for _, h := range c.byName {
			h.Isolate(h != other)
		}
		c.Pass(2 * testkit.Lease)
		box.Post("rollback", nil).Expect(http.StatusServiceUnavailable, "may still be running")
		other.Do("DELETE", "/nodes/"+name, nil).Expect(http.StatusNoContent)
		box.Post("rollback", nil).Expect(http.StatusOK)
		owner.Isolate(false)
		c.Pass(testkit.Lease)
		owner.Do("GET", "/health", nil).Expect(http.StatusServiceUnavailable, "has been removed")
		c.Equal(c.vms(), 1)
	})
}

func TestANodeThatComesBackFindsItsSandboxesAsTheyWere(t *testing.T) {
	runCluster(t, func(c nodes) {
		box, owner, other := c.create()
		box.Run("echo kept >/dev/shm/mark")
		child := box.Fork(1)[0]
		owner.Stop()
		c.Pass(2 * testkit.Lease)
		c.Equal(len(other.List("state=lost")), 2)
		other.Do("GET", "/v2/templates/base", nil).Expect(http.StatusOK, `"spawnCount":0`)
		box.Post("rollback", nil).Expect(http.StatusConflict, "no pause or snapshot")
		child.Kill()
		owner.Start()
		c.Equal([]any{box.Run("cat /dev/shm/mark"), child.State(), c.vms()}, []any{"kept", "gone", 1})
	})
}

func TestARequestWaitsForANodeThatIsRestarting(t *testing.T) {
	runCluster(t, func(c nodes) {
		box, owner, _ := c.create()
		owner.Stop()
		c.Pass(0) // until the other nodes have seen their connections close
		status := make(chan int)
		go func() { status <- box.Post("pause", nil).Status }()
		c.Pass(2 * time.Second)
		owner.Start()
		c.Equal(<-status, http.StatusNoContent)
	})
}

func TestSandboxesRunOnWhileEtcdIsAwayAndAKillIsNotForgotten(t *testing.T) {
	runCluster(t, func(c nodes) {
		box, owner, other := c.create()
		killed, paused := box.Fork(1)[0], box.Fork(1)[0]
		killed.Snapshot("")
		c.Etcd.SetDown(true)
		c.Pass(5 * testkit.Lease)
		c.Equal(box.Run("echo alive"), "alive")
		other.TryCreate().Expect(http.StatusServiceUnavailable, "etcd")
		killed.Kill()
		killed.Through(owner).Do("GET", "", nil).Expect(http.StatusNotFound)
		c.Equal(len(owner.List("")), 2)
		paused.Pause()
		c.Equal([]int{len(owner.List("state=running")), len(owner.List("state=paused"))}, []int{1, 1})
		owner.Restart()
		c.Equal(box.Run("echo alive"), "alive")
		c.Etcd.SetDown(false)
		c.Pass(testkit.Lease)
		c.Equal([]string{box.State(), killed.State(), paused.State()}, []string{"running", "gone", "paused"})
		c.checkAtRest()
	})
}

func TestADrainMovesSandboxesWithTheirMemory(t *testing.T) {
	runCluster(t, func(c nodes) {
		box, owner, other := c.create()
		box.Run("echo kept >/dev/shm/mark")
		name, paused := box.Get().Node, box.Fork(1)[0]
		c.S3.Down.Store(true)
		paused.Pause()
		other.Do("POST", "/nodes/"+name+"/drain", nil).Expect(http.StatusConflict, box.ID+" stays")
		c.Equal([]any{box.State(), len(owner.Fake.VMs())}, []any{"running", 1})
		c.S3.Down.Store(false)
		other.Do("POST", "/nodes/"+name+"/drain", nil).Expect(http.StatusNoContent)
		paused.Resume()
		owner.Create()
		c.Equal([]any{box.Run("cat /dev/shm/mark"), len(owner.Fake.VMs())}, []any{"kept", 0})
		other.Do("DELETE", "/nodes/"+name, nil).Expect(http.StatusConflict, "is alive")
		other.Do("DELETE", "/nodes/"+name+"/drain", nil).Expect(http.StatusNoContent)
		c.Equal(strings.Count(other.Do("GET", "/nodes", nil).Body, `"ready"`), 3)
		c.checkAtRest()
	})
}

func TestABuildIsFollowedThroughAnyNode(t *testing.T) {
	runCluster(t, func(c nodes) {
		a, b := c.byName["a"], c.byName["b"]
		job := a.Reserve(testkit.Object{"name": "app"})
		for _, h := range c.byName {
			h.Upload(job, "abc", "copied").Expect(http.StatusOK)
		}
		recipe := httpapi.BuildRequest{FromTemplate: "base", Steps: []build.Step{{Type: "COPY", Args: []string{"a", "/a"}, FilesHash: "abc"}}}
		b.StartBuild(job, recipe).Expect(http.StatusAccepted)
		c.byName["c"].AwaitBuild(job)
		c.Contains(b.Build("app", recipe), "CACHED")
		c.Equal(a.Create(testkit.Object{"templateID": "app"}).Run("cat /a"), "copied")
	})
}

func TestTheBucketKeepsOnlyWhatSomethingNames(t *testing.T) {
	runCluster(t, func(c nodes) {
		collect := func() int {
			c.Pass(10 * time.Second)
			for range 2 {
				for _, h := range c.byName {
					h.Do("POST", "/gc", nil).Expect(http.StatusNoContent)
				}
			}
			return c.S3.Count()
		}
		before := collect()
		box, owner, other := c.create()
		box.Pause()
		c.Equal(collect() > before, true)
		owner.PowerCut()
		c.Pass(2 * testkit.Lease)
		other.Do("POST", "/gc", nil).Expect(http.StatusNoContent)
		box.Resume()
		box.Kill()
		owner.Start()
		c.Equal(collect(), before)
	})
}

func TestAHostJoinsWithWhatItHad(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		first, second := s.AddHost(testkit.WithBucket), s.AddHost()
		var boxes []*testkit.Sandbox
		for i, h := range []*testkit.Host{first, second} {
			box := h.Create()
			box.Run(fmt.Sprint("echo host", i, " >/mark"))
			box.Snapshot("app")
			s.Pass(5 * time.Second)
			h.Configure(testkit.WithBucket, testkit.NodeSettings(fmt.Sprint("n", i)))
			h.Restart()
			boxes = append(boxes, box.Through(first))
		}
		boxes = append(boxes, second.Create(testkit.Object{"templateID": "app"}), first.Create(testkit.Object{"templateID": "app:default-n1"}))
		for i, box := range boxes {
			s.Equal(box.Run("cat /mark"), fmt.Sprint("host", i%2))
		}
	})
}

func TestALostNodesSandboxesExpireWithoutIt(t *testing.T) {
	runCluster(t, func(c nodes) {
		box, owner, _ := c.create(testkit.Object{"pausedRetentionSeconds": 3600})
		box.Pause()
		c.Pass(time.Second)
		owner.PowerCut()
		for _, h := range c.byName { // an hour of heartbeats would only slow the test
			h.Stop()
		}
		c.Pass(time.Hour)
		for _, h := range c.byName {
			if h != owner {
				h.Start()
			}
		}
		c.Equal(box.State(), "paused")
		c.Pass(2 * time.Minute)
		c.Equal(box.State(), "gone")
	})
}

func TestASalvagedDiskStartsOnAnotherNodeOnceItsOwnIsLost(t *testing.T) {
	runCluster(t, func(c nodes) {
		box, _, _ := c.create(testkit.Object{"timeout": 3600})
		fromDisk := testkit.Object{"memory": false, "timeout": 3600}
		_, _ = box.TryRun("echo first >/file; sync; poweroff")
		c.Pass(time.Minute)
		box.Post("connect", nil).Expect(http.StatusNotFound, "powered off", "memory set to false")
		box.Post("rollback", nil).Expect(http.StatusConflict, "no pause or snapshot")
		box.Post("connect", fromDisk).Expect(http.StatusCreated)

		owner := c.byName[box.Get().Node]
		for _, h := range c.byName {
			if h != owner {
				box = box.Through(h)
			}
		}
		_, _ = box.TryRun("echo second >>/file; sync; reboot")
		c.Pass(time.Minute)
		owner.PowerCut()
		c.Pass(time.Minute)
		box.Post("connect", fromDisk).Expect(http.StatusCreated)
		c.Equal(box.Run("cat /file"), "first second")
		owner.Start()
		c.Pass(time.Minute)
		c.checkAtRest()
	})
}
