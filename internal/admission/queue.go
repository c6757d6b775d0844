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

// queue has the starts that wait for room, oldest first. One goroutine serves it while it is not empty.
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
		waiters := slices.Clone(q.waiters)
		q.serving = len(waiters) > 0
		q.mu.Unlock()
		if len(waiters) == 0 {
			return
		}
		q.admitInOrder(waiters)
		select {
		case <-q.changed:
		case <-time.After(queuePoll):
		}
	}
}

// admitInOrder passes over a waiter that does not fit, so that one team's full quota holds up no other team.
func (q *queue) admitInOrder(waiters []*waiter) {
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
