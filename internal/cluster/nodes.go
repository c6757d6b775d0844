package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	etcd "go.etcd.io/etcd/client/v3"

	"agentenv/internal/localrpc"
	"agentenv/internal/sandbox"
)

const (
	tidyInterval = time.Minute
	builderLife  = 14 * 24 * time.Hour
)

// ErrState refuses what cannot be done to a node as it is.
var ErrState = errors.New("not possible")

// Info describes a node.
type Info struct {
	ID      string `json:"nodeID"`
	Name    string `json:"name"`
	Address string `json:"address"`
	// State is ready, full, starting, draining or lost.
	State string `json:"state"`
	VMM   string `json:"vmm,omitempty"`
	sandbox.Room
	Running sandbox.Load `json:"running"`
	Paused  int          `json:"paused"`
}

// Nodes lists them by name.
func (c *Cluster) Nodes() (list []Info) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, n := range c.state.nodes {
		if !n.listed() {
			continue
		}
		info := Info{ID: n.id, Name: n.Name, Address: n.Address, State: "lost", Running: n.running, Paused: n.paused}
		if p := n.presence; p != nil {
			switch info.VMM, info.Room, info.State = p.VMM, p.Room, "ready"; {
			case n.draining:
				info.State = "draining"
			case p.VMM == "":
				info.State = "starting"
			case p.Full != "" || n.running.Sandboxes >= p.Capacity.Sandboxes:
				info.State = "full"
			}
		}
		list = append(list, info)
	}
	slices.SortFunc(list, func(a, b Info) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID)) })
	return list
}

// findLocked takes an ID or a name. Of two with one name, it takes the one that is alive or lost as wanted.
func (c *Cluster) findLocked(name string, alive bool) (*node, error) {
	var found []*node
	for _, n := range c.state.nodes {
		if n.listed() && (n.id == name || n.Name == name) {
			found = append(found, n)
		}
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("node %.64q was %w", name, sandbox.ErrNotFound)
	} else if len(found) > 1 {
		found = slices.DeleteFunc(found, func(n *node) bool { return n.alive() != alive })
	}
	if len(found) != 1 {
		return nil, fmt.Errorf("%w: several nodes are called %.64q; give an ID", ErrState, name)
	}
	return found[0], nil
}

// SetDraining keeps new sandboxes off a node, or lets them on again.
func (c *Cluster) SetDraining(name string, draining bool) (found Node, err error) {
	err = c.change(func() ([]etcd.Cmp, []etcd.Op, error) {
		n, err := c.findLocked(name, true)
		switch {
		case err != nil:
			return nil, nil, err
		case !draining:
			return nil, []etcd.Op{c.remove(key(drainingTable, n.id))}, nil
		case !n.alive():
			return nil, nil, fmt.Errorf("%w: the node %s is lost, and has nothing to move", ErrState, n.Name)
		}
		found = c.handle(n, nil)
		return nil, []etcd.Op{c.put(key(drainingTable, n.id), true)}, nil
	})
	return found, err
}

// Remove gives a lost node up for good. What only it had is then lost, and what only it needed can be swept.
func (c *Cluster) Remove(name string) error {
	return c.change(func() ([]etcd.Cmp, []etcd.Op, error) {
		n, err := c.findLocked(name, false)
		if err != nil {
			return nil, nil, err
		} else if n.alive() {
			return nil, nil, fmt.Errorf("%w: the node %s is alive; drain it, stop it, and wait until it is listed as lost", ErrState, n.Name)
		}
		return c.unchanged(key(membersTable, n.id), key(presenceTable, n.id)),
			[]etcd.Op{c.put(key(membersTable, n.id), member{Name: n.Name, Removed: true}), c.remove(key(drainingTable, n.id))}, nil
	})
}

// leads is true of one node, or for a moment of two, which does no harm.
func (c *Cluster) leads() bool {
	n, err := c.KeeperOf("")
	return err == nil && n.Self
}

func (c *Cluster) keepTidy(ctx context.Context) {
	for sleep(ctx, tidyInterval) {
		if c.Ready() == nil && c.leads() {
			if err := c.Tidy(); err != nil && !errors.Is(err, localrpc.ErrOutage) {
				slog.Warn("cannot tidy the cluster's records", "error", err)
			}
		}
	}
}

// Tidy does for lost nodes what they would have done themselves.
func (c *Cluster) Tidy() error {
	var drops []etcd.Op
	drop := func(name string, also ...string) {
		drops = append(drops, etcd.OpTxn(c.unchanged(append(also, name)...), []etcd.Op{c.remove(name)}, nil))
	}
	c.mu.RLock()
	for id, e := range c.state.sandboxes {
		if due := c.state.view(e).Due(); !c.state.nodes[e.Node].alive() && !due.IsZero() && time.Now().After(due) {
			drop(key(sandboxesTable, id), key(presenceTable, e.Node))
		}
	}
	for id, b := range c.state.builders {
		if time.Since(b.At) > builderLife {
			drop(key(buildersTable, id))
		}
	}
	for _, n := range c.state.nodes {
		for snapshot := range n.held {
			if n.Removed {
				drop(key(holdsTable, snapshot, n.id))
			}
		}
	}
	c.mu.RUnlock()
	for some := range slices.Chunk(drops, maxOps) {
		if _, err := c.write(nil, some...); err != nil {
			return err
		}
	}
	return nil
}
