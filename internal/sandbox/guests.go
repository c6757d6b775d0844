package sandbox

import (
	"context"
	"errors"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/byterange"
	"agentenv/internal/engine"
)

// runningGuest implements admission.Guest.
type runningGuest struct {
	*engine.Resources
	registry *Registry
	vm       *runningVM
	id, team string
}

// Guest returns a sandbox as the host's monitor sees it, or nil if it is not running here.
func (r *Registry) Guest(id string) admission.Guest {
	if _, s, vm := r.lookUp(id); vm != nil {
		return runningGuest{vm.Resources, r, vm, id, s.Team}
	}
	return nil
}

// Guests returns all that are running.
func (r *Registry) Guests() (all []admission.Guest) {
	for s := range r.index.Select(Query{States: []State{Running}}) {
		if guest := r.Guest(s.ID); guest != nil {
			all = append(all, guest)
		}
	}
	return all
}

func (g runningGuest) Team() string      { return g.team }
func (g runningGuest) UsedAt() time.Time { return time.Unix(0, g.vm.usedAt.Load()) }

var errOccupied = errors.New("the sandbox is in another operation")

// Release does not wait behind another operation, which is likely to make its pages out of date.
func (g runningGuest) Release(ctx context.Context, pages byterange.Set) error {
	if e, _, _ := g.registry.lookUp(g.id); e == nil || len(e.lock) > 0 {
		return errOccupied
	}
	if err := g.registry.withSandbox(ctx, g.id, func(ctx context.Context, e *entry) error {
		if e.vm != g.vm {
			return errOccupied
		}
		return g.Resources.Release(ctx, pages)
	}); err != nil {
		return err
	}
	return g.CorrectClock(ctx)
}
