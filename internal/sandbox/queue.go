package sandbox

import (
	"context"
	"slices"
	"sync"
	"time"
)

// queuePoll is how often the queue looks at what reports no change: the host's memory and disk, quotas and other nodes.
const queuePoll = 100 * time.Millisecond

// queue has the starts that wait for room, oldest first. One goroutine serves it while it is not empty.
type queue struct {
	changed chan struct{}

	mu      sync.Mutex
	waiters []*waiter
	served  bool
}

type waiter struct {
	demand
	admitted chan struct{}

	// mu keeps a waiter from being admitted as it leaves.
	mu   sync.Mutex
	done bool
}

func (q *queue) empty() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.waiters) == 0
}

func (q *queue) wake() {
	select {
	case q.changed <- struct{}{}:
	default:
	}
}

// wait reports whether the VM was admitted before the patience or ctx ended.
func (a *admission) wait(ctx context.Context, d demand, patience time.Duration) bool {
	q, w := &a.queue, &waiter{demand: d, admitted: make(chan struct{})}
	q.mu.Lock()
	q.waiters = append(q.waiters, w)
	if !q.served {
		q.served = true
		go a.serveQueue()
	}
	q.mu.Unlock()
	q.wake()
	select {
	case <-w.admitted:
		return true
	case <-time.After(patience):
	case <-ctx.Done():
	}
	defer q.wake()
	w.mu.Lock()
	defer w.mu.Unlock()
	admitted := w.done
	w.done = true
	return admitted
}

func (a *admission) serveQueue() {
	q := &a.queue
	for {
		q.mu.Lock()
		q.waiters = slices.DeleteFunc(q.waiters, (*waiter).isDone)
		waiters := slices.Clone(q.waiters)
		q.served = len(waiters) > 0
		q.mu.Unlock()
		if len(waiters) == 0 {
			return
		}
		a.admitInOrder(waiters)
		select {
		case <-q.changed:
		case <-time.After(queuePoll):
		}
	}
}

// admitInOrder passes over a waiter that does not fit, so that one team's full quota holds up no other.
func (a *admission) admitInOrder(waiters []*waiter) {
	host := a.resources()
	for _, w := range waiters {
		if a.full(host) {
			return
		}
		w.mu.Lock()
		if !w.done && a.tryAdmit(w.demand, host) == "" {
			w.done = true
			close(w.admitted)
			a.queue.wake()
		}
		w.mu.Unlock()
	}
}

func (w *waiter) isDone() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.done
}
