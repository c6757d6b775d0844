package cluster

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	etcd "go.etcd.io/etcd/client/v3"

	"agentenv/internal/localrpc"
)

// A node that cannot reach etcd cannot tell an outage, through which it must serve on, from being cut off, when others may
// start its sandboxes again. So it asks a few other nodes, its jury, whether they last saw its lease alive. It serves on while
// half of them say so, and a sandbox that it ran is taken only once more than half have long seen that lease gone.

const maxJury = 4

// Juror is a node that is asked about another's lease.
type Juror struct {
	ID      string `json:"id"`
	Address string `json:"address"`
}

// Question asks about a node. With a Session it comes from that node itself.
type Question struct {
	Node    string `json:"node"`
	Session int64  `json:"session,omitempty"`
}

// vouchTime is how long a jury's word lasts.
func vouchTime(lease time.Duration) time.Duration { return lease / 2 }

func vouchesNeeded(jury []Juror) int { return (len(jury) + 1) / 2 }

// Answer says whether a node's session is alive, or without one whether the node has been lost for longer than any word for it lasts.
func (c *Cluster) Answer(q Question) bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	n := c.state.nodes[q.Node]
	if q.Session != 0 {
		return n.alive() && n.presence.Session == q.Session
	}
	return n.listed() && !n.alive() && time.Since(n.lostAt) > vouchTime(n.Lease)+time.Second
}

// poll reports whether enough jurors say yes.
func (c *Cluster) poll(ctx context.Context, jury []Juror, q Question, needed int) bool {
	ctx, cancel := context.WithTimeout(ctx, min(callLimit, vouchTime(c.Lease)/2))
	defer cancel()
	var yes atomic.Int32
	var wg sync.WaitGroup
	for _, juror := range jury {
		wg.Go(func() {
			agrees := juror.ID == c.id && c.Answer(q)
			if juror.ID != c.id {
				_ = c.Call(ctx, Node{ID: juror.ID, Address: juror.Address}, CallAnswer, q, &agrees) // silence is no
			}
			if agrees && int(yes.Add(1)) >= needed {
				cancel()
			}
		})
	}
	wg.Wait()
	return int(yes.Load()) >= needed
}

func (c *Cluster) keepVouched(ctx context.Context) {
	s := &c.session
	for ; ctx.Err() == nil; sleep(ctx, c.Lease/15) {
		s.mu.Lock()
		m, began, secure := s.saved, time.Now(), time.Until(s.until) > vouchTime(c.Lease)
		s.mu.Unlock()
		if secure || m.Session == 0 || m.Jury == nil || !c.poll(ctx, m.Jury, Question{c.id, m.Session}, vouchesNeeded(m.Jury)) {
			continue
		}
		s.mu.Lock()
		s.serveUntilLocked(began.Add(vouchTime(c.Lease)))
		s.mu.Unlock()
	}
}

// chooseJury takes the live nodes that follow this one, so that all have about as much to answer.
func (c *Cluster) chooseJury(lease int64) error {
	jury := []Juror{}
	c.mu.RLock()
	for _, n := range c.state.nodes {
		if n.alive() && n.id != c.id {
			jury = append(jury, Juror{n.id, n.Address})
		}
	}
	published := c.state.nodes[c.id].Jury
	c.mu.RUnlock()
	place := func(j Juror) string { return map[bool]string{true: "0", false: "1"}[j.ID > c.id] + j.ID }
	slices.SortFunc(jury, func(a, b Juror) int { return cmp.Compare(place(a), place(b)) })
	jury = jury[:min(len(jury), maxJury)]
	if saved := c.membership().Jury; saved != nil && slices.Equal(jury, saved) && slices.Equal(jury, published) {
		return nil
	}
	// Without one while it is unknown which etcd has.
	if err := c.save(func(m *Membership) { m.Jury = nil }); err != nil {
		return err
	}
	if err := c.change(func() ([]etcd.Cmp, []etcd.Op, error) {
		self := c.state.nodes[c.id]
		if !self.alive() || self.presence.Session != lease {
			return nil, nil, outage("this node's lease has run out")
		}
		now := self.member
		now.Jury = jury
		return append(c.under(lease), c.unchanged(key(membersTable, c.id))...), []etcd.Op{c.put(key(membersTable, c.id), now)}, nil
	}); err != nil {
		return err
	}
	return c.save(func(m *Membership) { m.Jury = jury })
}

// awaitFenced returns once a lost node is sure to have stopped serving.
func (c *Cluster) awaitFenced(ctx context.Context, id string) error {
	c.mu.RLock()
	n := c.state.nodes[id]
	lost, deadline := n.member, n.lostAt.Add(vouchTime(n.Lease)+callLimit)
	needed := len(lost.Jury) - vouchesNeeded(lost.Jury) + 1
	jury := slices.DeleteFunc(slices.Clone(lost.Jury), func(j Juror) bool { return !c.state.nodes[j.ID].listed() })
	c.mu.RUnlock()
	// A juror that has been removed vouches for nobody.
	for needed -= len(lost.Jury) - len(jury); !lost.Removed && !c.poll(ctx, jury, Question{Node: id}, needed); {
		if time.Now().After(deadline) || !sleep(ctx, 250*time.Millisecond) {
			return localrpc.Outage("the sandbox may still be running on %s, and too few nodes can say that it is not; "+
				"wait for more to come back, or run agentenv node remove %[1]s", lost.Name)
		}
	}
	return nil
}
