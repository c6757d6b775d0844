package admission

import (
	"context"
	"slices"
	"sync"
	"time"

	"agentenv/internal/pace"
)

// queuePoll is how often the queue looks at what cannot notify it: the host's memory and disk, quotas and other nodes.
const queuePoll = 100 * time.Millisecond

// queue has the starts that wait for room. One goroutine serves it while it is not empty.
type queue struct {
	controller *Controller
	changed    pace.Signal

	mu      sync.Mutex
	waiters []*waiter
	serving bool
}

type waiter struct {
	Request
	admitted chan struct{}

	// mu keeps a waiter from being admitted as it gives up.
	mu    sync.Mutex
	done  bool
	grant *Grant
}

func newQueue(c *Controller) *queue { return &queue{controller: c, changed: pace.NewSignal()} }

func (q *queue) empty() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.waiters) == 0
}

// wait returns nil if the limit or ctx ends before there is room.
func (q *queue) wait(ctx context.Context, r Request, limit time.Duration) *Grant {
	w := &waiter{Request: r, admitted: make(chan struct{})}
	q.mu.Lock()
	q.waiters = append(q.waiters, w)
	if !q.serving {
		q.serving = true
		go q.serve()
	}
	q.mu.Unlock()
	q.changed.Notify()
	select {
	case <-w.admitted:
	case <-time.After(limit):
	case <-ctx.Done():
	}
	defer q.changed.Notify()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.done = true
	return w.grant
}

func (q *queue) serve() {
	for {
		q.mu.Lock()
		q.waiters = slices.DeleteFunc(q.waiters, (*waiter).isDone)
		serving := len(q.waiters) > 0
		q.serving = serving
		q.mu.Unlock()
		if !serving {
			return
		}
		q.admitWaiting()
		select {
		case <-q.changed:
		case <-time.After(queuePoll):
		}
	}
}

// inOrder puts first the waiters whose teams would then run the fewest sandboxes, and among those the oldest.
func (q *queue) inOrder() []*waiter {
	q.mu.Lock()
	waiters := slices.Clone(q.waiters)
	q.mu.Unlock()
	waiters = slices.DeleteFunc(waiters, (*waiter).isDone)
	ahead, rank := map[string]int{}, map[*waiter]int{}
	for _, w := range waiters {
		rank[w] = q.controller.Load(w.Team).Sandboxes + ahead[w.Team]
		ahead[w.Team]++
	}
	slices.SortStableFunc(waiters, func(a, b *waiter) int { return rank[a] - rank[b] })
	return waiters
}

// admitWaiting passes over a waiter that does not fit, so that one team's full quota holds up no other team.
func (q *queue) admitWaiting() {
	waiters := q.inOrder()
	if len(waiters) == 0 {
		return
	}
	host := q.controller.readHost()
	for _, w := range waiters {
		if q.controller.full(host) {
			return
		}
		w.tryAdmit(q.controller, host)
	}
}

func (w *waiter) tryAdmit(c *Controller, host hostState) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.done {
		return
	}
	if grant, err := c.tryAdmit(w.Request, host); err == nil {
		w.grant, w.done = grant, true
		close(w.admitted)
	}
}

func (w *waiter) isDone() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.done
}
