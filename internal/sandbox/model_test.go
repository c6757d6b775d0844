package sandbox_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/testkit"
	"agentenv/internal/testkit/fakeclock"
)

// modelBox is what a client may assume of one sandbox.
type modelBox struct {
	*testkit.Sandbox
	state string
	// words is the content of its memory.
	words string
	// saves has the contents that a rollback may bring back. After an operation without an answer there can be several.
	saves []string
}

// noSave stands among the saves of a sandbox that may have none.
const noSave = "(no save)"

// model makes one request at a time, of which some meet a failure or a crash at a random step.
type model struct {
	*testkit.Host
	random *rand.Rand
	boxes  []*modelBox
	writes int
}

// TestTheLifecycleAgainstAModel checks that a request which is answered has had its whole effect,
// and that one which is not has had its whole effect or none.
func TestTheLifecycleAgainstAModel(t *testing.T) {
	for seed := range fakeclock.Seeds(40) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			testkit.Run(t, func(s *testkit.Site) {
				m := &model{Host: s.AddHost(), random: rand.New(rand.NewPCG(seed, 0))}
				for range 60 {
					m.step()
					m.compare()
					if t.Failed() {
						return
					}
				}
			})
		})
	}
}

// attempt makes a request, and reports whether it was disturbed. It returns with the server running.
func (m *model) attempt(request func() testkit.Reply) (reply testkit.Reply, disturbedAt string) {
	var left atomic.Int64
	var at atomic.Value
	left.Store(1 + m.random.Int64N(50))
	crash := m.random.IntN(2) == 0
	m.Fake.OnStep(func(step string) error {
		if left.Add(-1) != 0 {
			return nil
		}
		at.Store(step)
		if crash {
			m.Crash()
		}
		return errors.New("injected failure")
	})
	reply = request()
	m.Pass(2 * time.Second)
	m.Fake.OnStep(nil)
	disturbedAt, _ = at.Load().(string)
	if crash && disturbedAt != "" {
		m.Restart()
		m.Pass(time.Second)
		return reply, "a crash at " + disturbedAt
	}
	return reply, disturbedAt
}

func (m *model) step() {
	if len(m.boxes) < 2 {
		m.create()
		return
	}
	b := m.boxes[m.random.IntN(len(m.boxes))]
	switch n := m.random.IntN(100); {
	case n < 25 && b.state == "running":
		m.writes++
		b.Run(fmt.Sprint("echo w", m.writes, " >>/dev/shm/words"))
		b.words += fmt.Sprint(" w", m.writes)
	case n < 45:
		m.change(b, "pause", b.state == "running", modelBox{state: "paused", words: b.words, saves: []string{b.words}})
	case n < 50 && b.state == "lost":
		m.restart(b)
	case n < 65:
		m.change(b, "connect", b.state != "lost", modelBox{state: "running", words: b.words, saves: b.saves})
	case n < 73:
		m.change(b, "snapshots", b.state == "running", modelBox{state: "running", words: b.words, saves: []string{b.words}})
	case n < 81:
		m.rollBack(b)
	case n < 88 && len(m.boxes) < 6:
		m.fork(b)
	case n < 94:
		m.change(b, "", true, modelBox{state: "gone"})
	case n < 97 && b.state == "running":
		_, _ = b.TryRun("reboot")
		b.state = "lost"
	case n >= 97:
		m.PowerCut()
		m.Start()
		for _, b := range m.boxes {
			b.state = strings.Replace(b.state, "running", "lost", 1)
		}
	}
}

func (m *model) create() {
	reply, disturbedAt := m.attempt(func() testkit.Reply { return m.TryCreate() })
	if reply.Status != http.StatusCreated && disturbedAt != "" {
		return
	}
	b := &modelBox{Sandbox: m.Sandbox(testkit.As[httpapi.Connection](reply.Expect(http.StatusCreated))), state: "running", words: "start", saves: []string{noSave}}
	b.Run("echo start >/dev/shm/words")
	m.boxes = append(m.boxes, b)
}

// change makes a request that leads to after if it is allowed. The empty action is a kill.
func (m *model) change(b *modelBox, action string, allowed bool, after modelBox) {
	reply, disturbedAt := m.attempt(func() testkit.Reply {
		if action == "" {
			return b.Do("DELETE", "", nil)
		}
		return b.Post(action, testkit.Object{"timeout": 3600})
	})
	succeeded, now := reply.Status/100 == 2, b.State()
	switch {
	case disturbedAt == "" && succeeded != allowed, succeeded && !allowed:
		m.T.Fatalf("%q on a sandbox that is %s gave %d %s", action, b.state, reply.Status, reply.Body)
	case succeeded && disturbedAt == "":
		b.state, b.words, b.saves = after.state, after.words, after.saves
	case !allowed:
	case now == after.state, now == b.state && !succeeded, m.mayBeLost(now, disturbedAt):
		b.state, b.saves = now, slices.Concat(b.saves, after.saves)
	default:
		m.T.Fatalf("%q gave %d after %s, and took a sandbox from %s to %s", action, reply.Status, disturbedAt, b.state, now)
	}
}

// mayBeLost allows the one failure that ends a VM: a VMM that does not go on after a capture.
func (*model) mayBeLost(state, disturbedAt string) bool {
	return state == "lost" && strings.HasPrefix(disturbedAt, "Resume")
}

func (m *model) rollBack(b *modelBox) {
	reply, disturbedAt := m.attempt(func() testkit.Reply { return b.Post("rollback", testkit.Object{"timeout": 3600}) })
	possible := b.saves
	if reply.Status != http.StatusOK {
		if disturbedAt == "" {
			reply.Expect(http.StatusConflict, "no pause or snapshot")
			m.Equal(slices.Contains(b.saves, noSave), true)
		}
		if b.state == "running" {
			possible = append(slices.Clone(b.saves), b.words)
		} else if b.State() == b.state {
			return
		}
	}
	b.state, b.words = "running", b.Run("cat /dev/shm/words")
	if !slices.Contains(possible, b.words) {
		m.T.Fatalf("a rollback gave %d and the memory %q, want one of %q", reply.Status, b.words, possible)
	}
}

// restart starts a lost sandbox from its disk, which has none of its memory. A failure leaves it lost, with its saves.
func (m *model) restart(b *modelBox) {
	kept := slices.ContainsFunc(m.List("state=lost"), func(l httpapi.Listed) bool { return l.SandboxID == b.ID && l.DiskKept })
	reply, disturbedAt := m.attempt(func() testkit.Reply { return b.Post("connect", testkit.Object{"timeout": 3600, "memory": false}) })
	if started := reply.Status == http.StatusCreated; started != kept && (started || disturbedAt == "") {
		m.T.Fatalf("a start from a disk that was kept (%v) gave %d %s", kept, reply.Status, reply.Body)
	}
	if b.State() == "running" {
		b.Run("echo restarted >/dev/shm/words")
		b.Snapshot("")
		b.state, b.words, b.saves = "running", "restarted", []string{"restarted"}
	}
}

func (m *model) fork(b *modelBox) {
	reply, disturbedAt := m.attempt(func() testkit.Reply { return b.Post("fork", testkit.Object{"count": 2, "timeout": 3600}) })
	if m.mayBeLost(b.State(), disturbedAt) {
		b.state = "lost"
	}
	if reply.Status != http.StatusCreated {
		m.Equal(b.state != "running" || disturbedAt != "", true)
		return
	}
	for _, child := range testkit.As[[]httpapi.Forked](reply) {
		if child.Error == nil {
			m.boxes = append(m.boxes, &modelBox{Sandbox: m.Sandbox(*child.Sandbox), state: "running", words: b.words, saves: []string{noSave}})
		} else if disturbedAt == "" {
			m.T.Fatal(child.Error)
		}
	}
}

// compare also kills the sandboxes whose IDs were lost with an answer.
func (m *model) compare() {
	m.boxes = slices.DeleteFunc(m.boxes, func(b *modelBox) bool {
		m.Pass(0)
		m.Equal(b.State(), b.state)
		if b.state == "running" {
			m.Equal(b.Run("cat /dev/shm/words"), b.words)
		}
		return b.state == "gone"
	})
	for _, listed := range m.List("state=running,paused,lost") {
		if !slices.ContainsFunc(m.boxes, func(b *modelBox) bool { return b.ID == listed.SandboxID }) {
			m.Do("DELETE", "/sandboxes/"+listed.SandboxID, nil).Expect(http.StatusNoContent)
		}
	}
	m.CheckAtRest()
}
