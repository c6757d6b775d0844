package sandbox

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"agentenv/internal/auth"
)

// createSoon starts a create that may have to wait, and returns once it has ended or does wait.
func (w *world) createSoon(ctx context.Context, team string) <-chan Forked {
	result := make(chan Forked, 1)
	go func() {
		s, err := w.Create(ctx, template, Spec{Team: team}, time.Hour)
		result <- Forked{s, err}
	}()
	synctest.Wait()
	return result
}

func TestStartsThatWaitGetRoomInOrderAndAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, ctx := newWorld(t, 0, 1), t.Context()
		w.admission.Queue = time.Minute
		id, began := w.mustCreate(Spec{}).ID, time.Now()
		leaving, leave := context.WithCancel(ctx)
		left := w.createSoon(leaving, "")
		var results []<-chan Forked
		for range 20 {
			results = append(results, w.createSoon(ctx, ""))
		}
		last := w.createSoon(ctx, "")
		leave()
		if err := (<-left).Err; !errors.Is(err, context.Canceled) {
			t.Errorf("the create that was left gave %v", err)
		}
		for i, result := range results {
			w.must(w.Kill(ctx, id))
			next := <-result
			if w.must(next.Err); time.Since(began) != 0 {
				t.Fatalf("start %d had to wait for a timer", i)
			}
			id = next.Sandbox.ID
		}
		if err := (<-last).Err; !errors.Is(err, ErrFull) || time.Since(began) != time.Minute {
			t.Errorf("the last gave %v after %s", err, time.Since(began))
		}
		w.checkAtRest()
	})
}

func TestAFullQuotaHoldsUpNoOtherTeamAndFreedMemoryIsNoticed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, ctx := newWorld(t, 0, 9), t.Context()
		var available atomic.Int64
		available.Store(1 << 15)
		w.admission.Queue = time.Minute
		w.admission.Quota = func(string) auth.Quota { return auth.Quota{Sandboxes: 1} }
		w.admission.memory = func() Memory { return Memory{1 << 16, int(available.Load())} }
		w.mustCreate(Spec{Team: "full"})
		available.Store(1)
		first, second := w.createSoon(ctx, "full"), w.createSoon(ctx, "other")
		available.Store(1 << 15)
		if w.must((<-second).Err); len(first) != 0 {
			t.Error("the other team's start waited for the first to give up")
		}
		if err := (<-first).Err; !errors.Is(err, ErrFull) {
			t.Errorf("the start over its quota gave %v", err)
		}
	})
}

func TestTheRecordsOfATeamHaveALimit(t *testing.T) {
	defer func(old int) { MaxWeight = old }(MaxWeight)
	MaxWeight = 1 << 20
	w, heavy := newWorld(t, 0, 9), Spec{Team: "heavy", Metadata: map[string]string{"text": strings.Repeat("x", 600<<10)}}
	first := w.mustCreate(heavy)
	if err := w.checkWeight(&heavy); !errors.Is(err, ErrQuota) {
		t.Errorf("a second gave %v", err)
	}
	w.mustCreate(Spec{Team: "other", Metadata: heavy.Metadata})
	w.must(w.Kill(t.Context(), first.ID))
	w.mustCreate(heavy)
}
