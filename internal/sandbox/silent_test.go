package sandbox

import (
	"errors"
	"strings"
	"testing"
	"time"
)

func (w *world) resume(id string, fromDisk bool) error {
	_, _, err := w.Connect(w.t.Context(), id, ConnectOptions{Timeout: time.Hour, FromDisk: fromDisk})
	return err
}

// savedOnce returns a running sandbox, and the pause that it was resumed from.
func (w *world) savedOnce() (id, snapshot string) {
	id = w.mustCreate(Spec{}).ID
	w.must(errors.Join(w.Pause(w.t.Context(), id, PauseOptions{}), w.resume(id, false)))
	return id, w.vmOf(id).from
}

func TestThePauseOfAHaltedGuestLeavesTheGoodPauseBeforeIt(t *testing.T) {
	w, ctx := newWorld(t, 0, 9), t.Context()
	id, good := w.savedOnce()
	for range 2 {
		w.vmOf(id).halted = true
		w.must(w.Pause(ctx, id, PauseOptions{}))
		w.restart()
		if err := w.resume(id, false); !errors.Is(err, ErrPausedSilent) || !strings.Contains(err.Error(), "/rollback") {
			t.Fatalf("the resume gave %v", err)
		}
		w.checkAtRest()
		w.must(w.resume(id, true))
	}
	s, err := w.RollBack(ctx, id, Origin{}, ConnectOptions{}, time.Hour)
	if w.must(err); w.vmOf(id).from != good || len(s.Snapshots()) != 1 {
		t.Errorf("it went back to %s and holds %v, want only %s", w.vmOf(id).from, s.Snapshots(), good)
	}
	w.checkAtRest()
}

func TestAGuestThatWasOnlyBusyIsResumed(t *testing.T) {
	w := newWorld(t, 0, 9)
	id, earlier := w.savedOnce()
	w.vmOf(id).busy = true
	w.must(errors.Join(w.Pause(t.Context(), id, PauseOptions{}), w.resume(id, false)))
	s, _ := w.Get(id)
	if from := w.vmOf(id).from; from == earlier || s.RollbackTarget().Snapshot != from || w.collector.Holders(earlier) != 0 {
		t.Errorf("it runs from %s with the record %+v", from, s)
	}
	w.checkAtRest()
}

func TestAKillReleasesThePauseThatWasKeptToFallBackOn(t *testing.T) {
	w := newWorld(t, 0, 9)
	id, _ := w.savedOnce()
	w.vmOf(id).halted = true
	w.must(errors.Join(w.Pause(t.Context(), id, PauseOptions{}), w.Kill(t.Context(), id)))
	w.checkAtRest()
}
