package cluster

import (
	"context"
	"time"

	etcd "go.etcd.io/etcd/client/v3"

	"agentenv/internal/localrpc"
	"agentenv/internal/sandbox"
)

// Node is where a request goes.
type Node struct {
	ID, Name, Address string
	Self              bool
	// Life ends when the node is lost. Done must be called once it has answered.
	Life context.Context
	Done func()
}

var errNoNode = localrpc.Outage("no node can start a sandbox: all are lost, draining or not set up")

func (c *Cluster) handle(n *node, done func()) Node {
	if done == nil {
		done = func() {}
	}
	return Node{n.id, n.Name, n.Address, n.id == c.id, n.life, done}
}

// Place chooses the node for a new sandbox. If none has room, that is the one to wait on.
func (c *Cluster) Place(need Need) (Node, error) {
	n, _, err := c.place(need)
	return n, err
}

func (c *Cluster) place(need Need) (_ Node, fits bool, _ error) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if n, fits, done := c.state.place(need, nil); n != nil {
		return c.handle(n, done), fits, nil
	}
	return Node{}, false, errNoNode
}

// Intent is what a request means to do with a sandbox.
type Intent int

// The intents.
const (
	// Look needs only the record.
	Look Intent = iota
	// Use needs the sandbox's owner, but starts no VM.
	Use
	Resume
	RollBack
)

// Route returns the node that is to answer for a sandbox, which must then Take it. orphan is set instead if
// it has no live owner and needs none for this.
func (c *Cluster) Route(id string, intent Intent) (_ Node, orphan bool, _ error) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	e := c.state.sandboxes[id]
	if e == nil {
		return Node{}, false, sandbox.NoSandbox(id)
	}
	owner, s := c.state.nodes[e.Node], c.state.view(e)
	starts := intent == RollBack || intent == Resume && s.State == sandbox.Paused
	switch {
	case owner.alive() && (!starts || c.takeableLocked(e) != nil):
		return c.handle(owner, nil), false, nil
	case intent == Look:
		return Node{}, true, nil
	case s.State == sandbox.Lost && !starts:
		return Node{}, false, s.Missing()
	}
	n, fits, done := c.state.place(Need{Load: s.Load(), Snapshot: s.Snapshot, Template: s.Alias}, owner)
	if !fits && owner.alive() && (n == nil || !owner.draining) {
		done()
		return c.handle(owner, nil), false, nil
	} else if n == nil {
		return Node{}, false, errNoNode
	}
	return c.handle(n, done), false, nil
}

// Shun notes that a node has not answered.
func (c *Cluster) Shun(n Node) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	c.state.placing.Lock()
	defer c.state.placing.Unlock()
	if known := c.state.nodes[n.ID]; known != nil {
		known.unreachedAt = time.Now()
	}
}

// KeeperOf returns the live node that a name falls to, which is the same on all nodes.
func (c *Cluster) KeeperOf(name string) (Node, error) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if n := c.state.keeperOf(name, (*node).alive); n != nil {
		return c.handle(n, nil), nil
	}
	return Node{}, errNoNode
}

// Builder returns the node that has a template's builds. With assign it sees that there is one that takes new builds, and otherwise falls back on this one.
func (c *Cluster) Builder(templateID string, assign bool) (found Node, err error) {
	err = c.change(func() ([]etcd.Cmp, []etcd.Op, error) {
		b := c.state.builders[templateID]
		n := c.state.nodes[b.Node]
		if !assign {
			if found = (Node{Self: true, Done: func() {}}); n.alive() {
				found = c.handle(n, nil)
			}
			return nil, nil, nil
		}
		if !n.alive() || !n.open() {
			if n = c.state.keeperOf(templateID, (*node).open); n == nil {
				return nil, nil, errNoNode
			}
		}
		if found = c.handle(n, nil); n.id == b.Node && time.Since(b.At) < builderLife/2 {
			return nil, nil, nil
		}
		name := key(buildersTable, templateID)
		return c.unchanged(name), []etcd.Op{c.put(name, builder{n.id, time.Now().UTC()})}, nil
	})
	return found, err
}

// HasBuilder reports whether an ID is that of a template that has had builds.
func (c *Cluster) HasBuilder(templateID string) bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.state.builders[templateID].Node != ""
}

// Child asks a node for the child of a fork.
type Child struct {
	Snapshot string          `json:"snapshot"`
	Sandbox  sandbox.Sandbox `json:"sandbox"`
	Timeout  time.Duration   `json:"timeout"`
}

// Spill is that of sandbox.Peers.
func (c *Cluster) Spill(ctx context.Context, snapshot string, child sandbox.Sandbox, timeout time.Duration) (s sandbox.Sandbox, err error) {
	vmm, err := c.VMM(ctx)
	if err != nil {
		return s, err
	}
	n, fits, none := c.place(Need{Load: child.Load(), Snapshot: snapshot, Template: child.Alias, VMM: vmm, Not: []string{c.id}})
	if none == nil {
		defer n.Done()
	}
	if !fits {
		return s, sandbox.ErrFull
	}
	if err = c.Archive.Upload(ctx, snapshot); err == nil {
		err = c.Call(ctx, n, CallChild, Child{snapshot, child, timeout}, &s)
	}
	if err == nil {
		s.Node = n.Name
	}
	return s, err
}

// Recall is that of sandbox.Peers.
func (c *Cluster) Recall(ctx context.Context, id string) error {
	_ = c.Sync()
	n, orphan, err := c.Route(id, Look)
	if err != nil || orphan {
		return err
	}
	return c.Call(ctx, n, CallKill, id, nil)
}
