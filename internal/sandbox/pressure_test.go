package sandbox

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// underPressure runs guests of these sizes in MiB on a host that lacks so much, until others is changed.
// The host has 16 GiB, so it sheds below 512 MiB available.
func (w *world) underPressure(shortMiB int, sizes ...int) (ids []string, others *atomic.Int64) {
	total := 0
	for _, mib := range sizes {
		ids, total = append(ids, w.mustCreate(Spec{}).ID), total+mib
		w.vmOf(ids[len(ids)-1]).private = int64(mib) << 20
	}
	others = new(atomic.Int64)
	others.Store(int64(16<<10 - total - 512 + shortMiB))
	w.admission.memory = func() Memory {
		available := 16<<10 - int(others.Load())
		for _, vm := range w.fake.alive() {
			available -= int(vm.private >> 20)
		}
		return Memory{16 << 10, available}
	}
	return ids, others
}

func (w *world) relieve() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() { defer close(done); w.RelievePressure(ctx) }()
	return func() { cancel(); <-done }
}

func (w *world) expectAfter(d time.Duration, ids []string, want ...State) {
	w.t.Helper()
	time.Sleep(d)
	synctest.Wait()
	var got []State
	for _, id := range ids {
		got = append(got, w.state(id))
	}
	if !slices.Equal(got, want) {
		w.t.Errorf("the states are %v, want %v", got, want)
	}
}

func TestOthersArePausedInPlaceOfALargestGuestThatDoesNotAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 0, 9)
		w.fake.guestLimit = 20 * time.Second
		ids, others := w.underPressure(400, 4000, 300, 200, 100)
		w.vmOf(ids[0]).halted = true
		defer w.relieve()()
		w.expectAfter(2*answerGrace, ids, Running, Paused, Paused, Running)
		others.Add(100 + 50)
		w.expectAfter(w.fake.guestLimit, ids, Running, Paused, Paused, Paused)
		others.Store(0)
		w.expectAfter(2*calmPoll, ids, Running, Running, Running, Running)
	})
}

func TestSlowPausesRunTogetherAndNoMoreOfThemThanAreNeeded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 0, 9)
		w.fake.gate = func() { time.Sleep(10 * time.Second) }
		ids, others := w.underPressure(450, 100, 300, 200, 90)
		stop := w.relieve()
		w.expectAfter(11*time.Second, ids, Running, Paused, Paused, Running)
		stop()
		// A new server process finds the sandboxes that are waiting.
		others.Store(0)
		defer w.relieve()()
		w.expectAfter(calmPoll, ids, Running, Running, Running, Running)
	})
}
