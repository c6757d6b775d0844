package membership

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/cluster"
	"agentenv/internal/cluster/mirror"
	"agentenv/internal/localrpc"
	"agentenv/internal/pace"
)

const maxWitnesses = 4

// Fencing keeps one sandbox from running on two nodes.
//
// A node that cannot reach etcd cannot tell an outage, through which it must serve on, from being cut off, when others may
// start its sandboxes again. So it asks a few other nodes, its witnesses, whether they last saw its lease alive. It serves on while
// half of them say so. A sandbox that it ran is taken only once more than half have seen that lease gone for a while.
type Fencing struct {
	session *Session
	view    *cluster.View
	peers   *cluster.Client
}

// NewFencing returns the fencing of a node.
func NewFencing(session *Session, peers *cluster.Client) *Fencing {
	return &Fencing{session: session, view: session.view, peers: peers}
}

// Question asks about a node. With a Session it comes from that node itself.
type Question struct {
	Node    string `json:"node"`
	Session int64  `json:"session,omitempty"`
}

// confirmationTime is how long a node may serve on its witnesses' word.
func confirmationTime(lease time.Duration) time.Duration { return lease / 2 }

func confirmationsNeeded(witnesses []cluster.Witness) int { return (len(witnesses) + 1) / 2 }

// Answer says whether a node's session is alive. Without a session, it says whether the node has been lost for longer than any confirmation lasts.
func (f *Fencing) Answer(q Question) bool {
	f.view.RLock()
	defer f.view.RUnlock()
	n := f.view.State.Nodes[q.Node]
	if q.Session != 0 {
		return n.Alive() && n.Presence.Session == q.Session
	}
	return n.Listed() && !n.Alive() && time.Since(n.LostAt) > confirmationTime(n.Lease)+time.Second
}

// poll reports whether enough witnesses say yes.
func (f *Fencing) poll(ctx context.Context, witnesses []cluster.Witness, q Question, needed int) bool {
	ctx, cancel := context.WithTimeout(ctx, min(mirror.CallLimit, confirmationTime(f.session.ttl)/2))
	defer cancel()
	var yes atomic.Int32
	var wg sync.WaitGroup
	for _, w := range witnesses {
		wg.Go(func() {
			if f.ask(ctx, w, q) && int(yes.Add(1)) >= needed {
				cancel()
			}
		})
	}
	wg.Wait()
	return int(yes.Load()) >= needed
}

// ask takes no answer for a no.
func (f *Fencing) ask(ctx context.Context, w cluster.Witness, q Question) (yes bool) {
	if w.ID == f.view.State.Self {
		return f.Answer(q)
	}
	_ = f.peers.Call(ctx, cluster.Peer{ID: w.ID, Address: w.Address}, cluster.CallAnswer, q, &yes)
	return yes
}

// keepConfirmed asks the witnesses whenever the lease alone will not let the node serve for much longer.
func (f *Fencing) keepConfirmed(ctx context.Context) {
	s := f.session
	for ; ctx.Err() == nil; pace.Sleep(ctx, s.ttl/15) {
		record, began := s.Identity.Record(), time.Now()
		s.mu.Lock()
		secure := time.Until(s.servingUntil) > confirmationTime(s.ttl)
		s.mu.Unlock()
		if secure || record.Session == 0 || record.Witnesses == nil {
			continue
		}
		if f.poll(ctx, record.Witnesses, Question{record.Node, record.Session}, confirmationsNeeded(record.Witnesses)) {
			s.mu.Lock()
			s.serveUntilLocked(began.Add(confirmationTime(s.ttl)))
			s.mu.Unlock()
		}
	}
}

// candidates returns the live nodes that follow this one in a ring of IDs, so that all have about as many to answer for.
func (f *Fencing) candidates() (chosen, published []cluster.Witness) {
	f.view.RLock()
	defer f.view.RUnlock()
	state := f.view.State
	var others []cluster.Witness
	for _, n := range state.Nodes {
		if n.Alive() && n.ID != state.Self {
			others = append(others, cluster.Witness{ID: n.ID, Address: n.Address})
		}
	}
	slices.SortFunc(others, func(a, b cluster.Witness) int { return cmp.Compare(a.ID, b.ID) })
	next, _ := slices.BinarySearchFunc(others, state.Self, func(w cluster.Witness, id string) int { return cmp.Compare(w.ID, id) })
	chosen = []cluster.Witness{} // not nil, which would mean that none have been chosen yet
	for i := range min(len(others), maxWitnesses) {
		chosen = append(chosen, others[(next+i)%len(others)])
	}
	return chosen, state.Nodes[state.Self].Witnesses
}

// chooseWitnesses records them in etcd and on disk, which must agree.
func (f *Fencing) chooseWitnesses(lease int64) error {
	identity, view := f.session.Identity, f.view
	chosen, published := f.candidates()
	if saved := identity.Record().Witnesses; saved != nil && slices.Equal(chosen, saved) && slices.Equal(chosen, published) {
		return nil
	}
	// Until the write is known to have succeeded, etcd could have either list, so the node relies on neither.
	if err := identity.save(func(r *Record) { r.Witnesses = nil }); err != nil {
		return err
	}
	err := view.Update(func() (mirror.Txn, error) {
		guard, err := LeaseGuardLocked(view, lease)
		key, member := mirror.Key(cluster.MembersTable, view.State.Self), view.State.Nodes[view.State.Self].Member
		member.Witnesses = chosen
		return mirror.When(append(guard, view.UnchangedLocked(key)...), view.Put(key, member)), err
	})
	if err != nil {
		return err
	}
	return identity.save(func(r *Record) { r.Witnesses = chosen })
}

// AwaitFenced returns once a lost node is sure to have stopped serving.
func (f *Fencing) AwaitFenced(ctx context.Context, id string) error {
	f.view.RLock()
	n := f.view.State.Nodes[id]
	lost, deadline := n.Member, n.LostAt.Add(confirmationTime(n.Lease)+mirror.CallLimit)
	remaining := slices.DeleteFunc(slices.Clone(lost.Witnesses), func(w cluster.Witness) bool { return !f.view.State.Nodes[w.ID].Listed() })
	f.view.RUnlock()
	// So many must deny its lease that the rest are too few to confirm it. A witness that has been removed confirms nothing.
	needed := len(remaining) - confirmationsNeeded(lost.Witnesses) + 1
	for !lost.Removed && !f.poll(ctx, remaining, Question{Node: id}, needed) {
		if time.Now().After(deadline) || !pace.Sleep(ctx, 250*time.Millisecond) {
			return localrpc.Outage("the sandbox may still be running on %s, and too few nodes can say that it is not; "+
				"wait for more to come back, or run agentenv node remove %[1]s", lost.Name)
		}
	}
	return nil
}
