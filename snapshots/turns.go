package snapshots

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"agentenv/internal/keyed"
)

const (
	// contendedTime is how long the disks count as shared after a request of one team has followed that of another.
	contendedTime = time.Second
	// maxWaitForTurn keeps a few reads that wait for the bucket from holding up all their team's others.
	maxWaitForTurn = 250 * time.Millisecond
)

// turns shares the disks among teams. While several use them, each has the same number of requests under way, however many VMs it has.
type turns struct {
	perTeam int64
	gates   keyed.Locks
	last    atomic.Pointer[string]
	// changedAt is when last was changed, in Unix nanoseconds.
	changedAt atomic.Int64
}

func newTurns() *turns { return &turns{perTeam: int64(max(2, runtime.NumCPU()/2))} }

// take waits until a team may make a request.
func (t *turns) take(team *string) (done func()) {
	if *team == "" { // the VMs of builds have no team here, and are few
		return func() {}
	}
	now := time.Now().UnixNano()
	if last := t.last.Load(); last == nil {
		t.last.Store(team)
	} else if *last != *team {
		t.last.Store(team)
		t.changedAt.Store(now)
	}
	if now-t.changedAt.Load() < int64(contendedTime) {
		ctx, cancel := context.WithTimeout(context.Background(), maxWaitForTurn)
		defer cancel()
		if leave, err := t.gates.Enter(ctx, *team, t.perTeam); err == nil {
			return leave
		}
	}
	return func() {}
}
