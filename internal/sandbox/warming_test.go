package sandbox

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestAPauseAtTheDeadlineIsWarmed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 1, 1)
		w.admission.memory = func() Memory { return Memory{1 << 16, 1 << 15} }
		id := w.mustCreate(Spec{AutoPause: true}).ID
		time.Sleep(time.Hour)
		synctest.Wait()
		if s, _ := w.Get(id); s.State != Paused || !slices.Equal(w.fake.warmed, []string{s.Snapshot}) {
			t.Errorf("it is %s, and %v were warmed", s.State, w.fake.warmed)
		}
	})
}

func TestOnlyASandboxThatMaySoonResumeIsWarmed(t *testing.T) {
	for name, c := range map[string]struct {
		options      PauseOptions
		availableMiB int
		want         bool
	}{
		"asked for":       {PauseOptions{}, 1 << 15, true},
		"disk only":       {PauseOptions{DiskOnly: true}, 1 << 15, false},
		"for pressure":    {PauseOptions{interrupt: true, pressure: true}, 1 << 15, false},
		"short of memory": {PauseOptions{}, 100, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := newWorld(t, 1, 1)
				id := w.mustCreate(Spec{}).ID
				w.admission.memory = func() Memory { return Memory{1 << 16, c.availableMiB} }
				if err := w.Pause(t.Context(), id, c.options); err != nil {
					t.Fatal(err)
				}
				synctest.Wait()
				_, paused, _ := w.lookUp(id)
				if warmed := slices.Contains(w.fake.warmed, paused.Snapshot); warmed != c.want || w.Warming() != 0 {
					t.Errorf("warmed: %v, with %d still waiting", warmed, w.Warming())
				}
			})
		})
	}
}
