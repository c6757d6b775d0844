package snapshots

import (
	"context"
	"maps"
	"regexp"
	"slices"
	"sync"

	"agentenv/internal/pace"
)

// haltLine is what a kernel prints last when it stops its CPUs without ending its VMM.
var haltLine = regexp.MustCompile(`reboot: (System halted|Power down|Power off not available)`)

// halts has the slots whose consoles have shown a haltLine, until the API service has been told.
type halts struct {
	added pace.Signal

	mu    sync.Mutex
	slots map[string]struct{}
}

func newHalts() *halts { return &halts{added: pace.NewSignal(), slots: map[string]struct{}{}} }

func (h *halts) add(slot string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.slots[slot] = struct{}{}
	h.added.Notify()
}

func (h *halts) take() []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	defer clear(h.slots)
	return slices.Collect(maps.Keys(h.slots))
}

// AwaitHalts waits until guests have said on their consoles that they have stopped, and returns their slots.
// It reports each such line once. Any program that can write to a console can print one.
func (s *Store) AwaitHalts(ctx context.Context) ([]string, error) {
	select {
	case <-s.slots.halts.added:
		return s.slots.halts.take(), nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}
