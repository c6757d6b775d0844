package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// checkAtRest verifies that memory, the records, the VMs, the holds and the count of running sandboxes agree.
func (w *world) checkAtRest() {
	w.t.Helper()
	stored, err := w.table.All()
	if err != nil {
		w.t.Fatal(err)
	}
	holds, slots := map[string]int{template: 1}, map[string]bool{}
	for id, e := range w.entries {
		inMemory, _ := json.Marshal(e.record)
		onDisk, _ := json.Marshal(stored[id])
		if string(inMemory) != string(onDisk) {
			w.t.Errorf("in memory %s, on disk %s", inMemory, onDisk)
		}
		if running := e.record.State == Running; running != (e.vm != nil) || running && slots[e.record.Slot] {
			w.t.Errorf("%s is %s with the VM %v", id, e.record.State, e.vm)
		} else if running {
			slots[e.record.Slot] = true
		}
		for _, snapshot := range e.record.Snapshots() {
			holds[snapshot]++
		}
		if (e.record.State == Paused || e.record.Snapshot != "") && !w.fake.synced[e.record.Snapshot] {
			w.t.Errorf("%s is %s, but its snapshot is not on disk", id, e.record.State)
		}
	}
	for _, vm := range w.fake.alive() {
		if !slots[vm.name] || vm.stopped {
			w.t.Errorf("%s has no sandbox, or was left stopped (%v)", vm.name, vm.stopped)
		}
	}
	listed := slices.Collect(w.Select(Query{}))
	if len(listed) != len(stored) || len(w.Running()) != len(slots) || slices.ContainsFunc(listed, func(s *Sandbox) bool { return s.State != stored[s.ID].State }) {
		w.t.Errorf("the index has %d of %d sandboxes, or an old state of one", len(listed), len(stored))
	}
	if len(stored) != len(w.entries) || w.admission.all.Sandboxes != len(slots) || !maps.Equal(holds, w.collector.heldNow()) {
		w.t.Errorf("%d records for %d sandboxes; %d counted for %d running; holds %v, want %v",
			len(stored), len(w.entries), w.admission.all.Sandboxes, len(slots), w.collector.heldNow(), holds)
	}
}

// history is what the callers of one sandbox were told.
type history struct {
	id                      string
	pauses, resumes, killed atomic.Int32
	// unattended is set once a deadline, traffic or a dying VM may have acted on it too.
	unattended atomic.Bool
}

// TestRandomSchedules has several callers do everything at once to a few sandboxes, while VMs fail and die.
func TestRandomSchedules(t *testing.T) {
	for seed := range uint64(40) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			w := newWorld(t, seed, 6)
			var all []*history
			for i := range 3 {
				all = append(all, &history{id: w.mustCreate(Spec{AutoPause: i == 0, AutoResume: time.Duration(i/2) * time.Hour}).ID})
			}
			w.fake.failures = 10
			var wg sync.WaitGroup
			for caller := range uint64(5) {
				wg.Go(func() {
					r := rand.New(rand.NewPCG(seed, 2+caller))
					for range 25 {
						w.randomCall(r, all[r.IntN(len(all))])
					}
				})
			}
			wg.Wait()
			w.Close()
			w.checkAtRest()
			for _, h := range all {
				// Told in some order, pauses and resumes must alternate and end in the state that it has.
				ahead, state := h.pauses.Load()-h.resumes.Load(), w.state(h.id)
				if h.killed.Load() > 1 || h.killed.Load() == 1 && state != absent ||
					!h.unattended.Load() && state != absent && ahead != map[State]int32{Running: 0, Paused: 1}[state] {
					t.Errorf("%s is %q after %d more pauses than resumes and %d kills", h.id, state, ahead, h.killed.Load())
				}
			}
			w.open(6)
		})
	}
}

func (w *world) randomCall(r *rand.Rand, h *history) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if r.IntN(8) == 0 {
		go cancel()
	}
	count := func(n *atomic.Int32, err error) error {
		if err == nil {
			n.Add(1)
		}
		return err
	}
	var err error
	switch op := r.IntN(200); {
	case op < 60:
		err = count(&h.pauses, w.Pause(ctx, h.id, PauseOptions{}))
	case op < 130:
		var resumed bool
		if _, resumed, err = w.Connect(ctx, h.id, ConnectOptions{Timeout: time.Hour}); resumed {
			err = count(&h.resumes, err)
		}
	case op < 136:
		h.unattended.Store(true)
		if _, err = w.RollBack(ctx, h.id, Origin{}, ConnectOptions{}, time.Hour); errors.Is(err, ErrNothingSaved) {
			err = nil
		}
	case op < 165:
		var children []Forked
		children, err = w.Fork(ctx, h.id, 1+r.IntN(3), time.Hour)
		for _, child := range children {
			if child.Err == nil && r.IntN(8) > 0 {
				err = w.Kill(ctx, child.Sandbox.ID)
			}
		}
	case op < 172:
		err = w.SetRetention(ctx, h.id, time.Hour)
	case op < 180:
		var s Sandbox
		if s, err = w.Wake(ctx, h.id); s.AutoResume != 0 || err != nil {
			h.unattended.Store(true)
		}
	case op < 192:
		err = w.Snapshot(ctx, h.id, false, func(Sandbox, string) error { return nil })
	case op < 196:
		h.unattended.Store(true)
		err = w.SetTimeout(ctx, h.id, time.Duration(r.IntN(200))*time.Microsecond)
	case op < 198:
		h.unattended.Store(true)
		if _, _, vm := w.lookUp(h.id); vm != nil {
			vm.Kill()
		}
	default:
		err = count(&h.killed, w.Kill(ctx, h.id))
	}
	_, wrongState := errors.AsType[*StateError](err)
	if err != nil && !wrongState && !errors.Is(err, errInjected) && !errors.Is(err, ErrNotFound) && !errors.Is(err, ErrFull) && !errors.Is(err, context.Canceled) {
		w.t.Errorf("a caller got the undefined outcome %v", err)
	}
}

// duringCapture runs first, and once that is inside its capture, starts second.
func (w *world) duringCapture(first, second func() error) (firstErr, secondErr error) {
	var wg sync.WaitGroup
	w.fake.gate = sync.OnceFunc(func() {
		wg.Go(func() { secondErr = second() })
		time.Sleep(20 * time.Millisecond) // lets it queue; the outcome is the same if it comes later
	})
	firstErr = first()
	wg.Wait()
	return firstErr, secondErr
}

func TestAKillDuringAPauseComesAfterIt(t *testing.T) {
	w, ctx := newWorld(t, 0, 9), t.Context()
	id := w.mustCreate(Spec{}).ID
	paused, killed := w.duringCapture(func() error { return w.Pause(ctx, id, PauseOptions{}) }, func() error { return w.Kill(ctx, id) })
	if paused != nil || killed != nil || w.state(id) != absent {
		t.Errorf("pause: %v; kill: %v; state %q", paused, killed, w.state(id))
	}
	w.checkAtRest()
}

func TestAForkUnderWayAtTheDeadlineFinishes(t *testing.T) {
	w, ctx := newWorld(t, 0, 9), t.Context()
	id := w.mustCreate(Spec{}).ID
	var children []Forked
	forked, _ := w.duringCapture(
		func() (err error) { children, err = w.Fork(ctx, id, 2, time.Hour); return err },
		func() error { return w.SetTimeout(ctx, id, 0) })
	w.await("the source expires", func() bool { return w.state(id) == absent })
	if forked != nil || w.state(children[0].Sandbox.ID) != Running || children[1].Sandbox.ParentID != id {
		t.Errorf("fork: %v, %+v", forked, children)
	}
}

func TestOfManyResumesOneStartsAVM(t *testing.T) {
	w := newWorld(t, 0, 9)
	id := w.mustCreate(Spec{}).ID
	if err := w.Pause(t.Context(), id, PauseOptions{}); err != nil {
		t.Fatal(err)
	}
	var wg sync.WaitGroup
	var resumes atomic.Int32
	for range 8 {
		wg.Go(func() {
			if _, resumed, err := w.Connect(t.Context(), id, ConnectOptions{Timeout: time.Hour}); err != nil {
				t.Error(err)
			} else if resumed {
				resumes.Add(1)
			}
		})
	}
	wg.Wait()
	if resumes.Load() != 1 {
		t.Errorf("%d callers were told that they resumed it", resumes.Load())
	}
	w.checkAtRest()
}

func TestACreateThatItsCallerLeftLeavesNoOrphan(t *testing.T) {
	w := newWorld(t, 0, 9)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := w.Create(ctx, template, Spec{}, time.Hour); !errors.Is(err, context.Canceled) || len(w.entries) != 0 {
		t.Errorf("Create = %v, leaving %d sandboxes", err, len(w.entries))
	}
	w.checkAtRest()
}

func TestARestartAdoptsWhatRunsAndRecordsWhatDoesNot(t *testing.T) {
	w := newWorld(t, 0, 9)
	kept, lost := w.mustCreate(Spec{}), w.mustCreate(Spec{})
	w.Close()
	w.fake.vms[0].stopped = true // the server died in a capture
	w.fake.vms[1].Kill()
	w.open(9)
	w.restart()
	if _, _, err := w.Connect(t.Context(), kept.ID, ConnectOptions{Timeout: time.Minute}); err != nil {
		t.Error(err)
	}
	if _, err := w.Get(lost.ID); !errors.Is(err, ErrNotFound) || !strings.Contains(err.Error(), "while the server was not running") {
		t.Errorf("Get of the lost sandbox = %v", err)
	}
	w.checkAtRest()
}

func TestTrafficDuringAPauseWaitsAndResumes(t *testing.T) {
	w, ctx := newWorld(t, 0, 9), t.Context()
	before := w.mustCreate(Spec{AutoResume: time.Hour})
	var after Sandbox
	paused, woken := w.duringCapture(
		func() error { return w.Pause(ctx, before.ID, PauseOptions{}) },
		func() (err error) { after, err = w.Wake(ctx, before.ID); return err })
	if paused != nil || woken != nil || after.State != Running || after.Slot == before.Slot {
		t.Errorf("pause: %v; wake: %v; now %s in %s", paused, woken, after.State, after.Slot)
	}
}

func TestRetentionDeletesOnlyWhatStaysPaused(t *testing.T) {
	w, ctx := newWorld(t, 0, 9), t.Context()
	running, expiring, spared := w.mustCreate(Spec{Retention: 1}), w.mustCreate(Spec{Retention: time.Hour}), w.mustCreate(Spec{Retention: time.Hour})
	if err := errors.Join(w.Pause(ctx, expiring.ID, PauseOptions{}), w.Pause(ctx, spared.ID, PauseOptions{}),
		w.SetRetention(ctx, spared.ID, 0), w.SetRetention(ctx, expiring.ID, 50*time.Millisecond)); err != nil {
		t.Fatal(err)
	}
	w.restart()
	w.await("the retention runs out", func() bool { return w.state(expiring.ID) == absent })
	if kept, _ := w.Get(spared.ID); w.state(running.ID) != Running || kept.State != Paused || !kept.ExpiresAt().IsZero() {
		t.Errorf("the others are %s and %+v", w.state(running.ID), kept)
	}
}

func TestInterruptedSandboxesResumeWithTheTimeTheyHadLeft(t *testing.T) {
	w, ctx := newWorld(t, 0, 10), t.Context()
	waiting, visited, paused, old := w.mustCreate(Spec{}), w.mustCreate(Spec{}), w.mustCreate(Spec{}), w.mustCreate(Spec{})
	if err := errors.Join(w.Pause(ctx, paused.ID, PauseOptions{}), w.Interrupt(ctx)); err != nil {
		t.Fatal(err)
	}
	if s, err := w.Wake(ctx, visited.ID); err != nil || s.State != Running || w.state(waiting.ID) != Paused {
		t.Fatalf("traffic found a sandbox %s (%v), and the other is %s", s.State, err, w.state(waiting.ID))
	}
	record, _ := w.Get(old.ID)
	record.Boot = "an earlier boot"
	if err := w.table.Put(old.ID, record); err != nil {
		t.Fatal(err)
	}
	w.restart()
	if err := w.ResumeInterrupted(ctx); err != nil {
		t.Fatal(err)
	}
	if got := []State{w.state(waiting.ID), w.state(paused.ID), w.state(old.ID)}; !slices.Equal(got, []State{Running, Paused, Paused}) {
		t.Errorf("the states are %v", got)
	}
	if now, _ := w.Get(waiting.ID); now.EndAt.Before(waiting.EndAt) || now.EndAt.After(time.Now().Add(time.Hour)) {
		t.Errorf("the deadline moved from %s to %s", waiting.EndAt, now.EndAt)
	}
}
