package membership

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/mirror"
	"agentenv/internal/localrpc"
	"agentenv/internal/pace"
	"agentenv/internal/sandbox"
)

const tidyInterval = time.Minute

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
	admission.Room
	Running admission.Load `json:"running"`
	Paused  int            `json:"paused"`
}

// Nodes is what an operator can do with the nodes of a cluster.
type Nodes struct{ view *cluster.View }

// NewNodes acts through one node's view.
func NewNodes(view *cluster.View) Nodes { return Nodes{view} }

// List returns the nodes in the order of their names.
func (ns Nodes) List() (list []Info) {
	ns.view.RLock()
	defer ns.view.RUnlock()
	for _, n := range ns.view.State.Nodes {
		if !n.Listed() {
			continue
		}
		info := Info{ID: n.ID, Name: n.Name, Address: n.Address, State: stateOf(n), Running: n.Running, Paused: n.Paused}
		if n.Alive() {
			info.VMM, info.Room = n.Presence.VMM, n.Presence.Room
		}
		list = append(list, info)
	}
	slices.SortFunc(list, func(a, b Info) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID)) })
	return list
}

func stateOf(n *cluster.Node) string {
	switch p := n.Presence; {
	case p == nil:
		return "lost"
	case n.Draining:
		return "draining"
	case p.VMM == "":
		return "starting"
	case p.Full != "" || n.Running.Sandboxes >= p.Capacity.Sandboxes:
		return "full"
	}
	return "ready"
}

// findLocked takes an ID or a name. Of two nodes with one name, it takes the one that is alive or lost as wanted.
func (ns Nodes) findLocked(name string, alive bool) (*cluster.Node, error) {
	var found []*cluster.Node
	for _, n := range ns.view.State.Nodes {
		if n.Listed() && (n.ID == name || n.Name == name) {
			found = append(found, n)
		}
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("node %.64q was %w", name, sandbox.ErrNotFound)
	}
	if len(found) > 1 {
		found = slices.DeleteFunc(found, func(n *cluster.Node) bool { return n.Alive() != alive })
	}
	if len(found) != 1 {
		return nil, fmt.Errorf("%w: several nodes are called %.64q; give an ID", ErrState, name)
	}
	return found[0], nil
}

// SetDraining keeps new sandboxes off a node, or lets them on again.
func (ns Nodes) SetDraining(name string, draining bool) (found cluster.Peer, err error) {
	err = ns.view.Update(func() (mirror.Txn, error) {
		n, err := ns.findLocked(name, true)
		if err != nil {
			return mirror.Txn{}, err
		}
		found = ns.view.State.Peer(n)
		key := mirror.Key(cluster.DrainingTable, n.ID)
		if !draining {
			return mirror.Always(ns.view.Delete(key)), nil
		}
		if !n.Alive() {
			return mirror.Txn{}, fmt.Errorf("%w: the node %s is lost, and has nothing to move", ErrState, n.Name)
		}
		return mirror.Always(ns.view.Put(key, true)), nil
	})
	return found, err
}

// Remove gives a lost node up for good. What only it had is then lost, and what only it needed can be swept from the bucket.
func (ns Nodes) Remove(name string) error {
	view := ns.view
	err := view.Update(func() (mirror.Txn, error) {
		n, err := ns.findLocked(name, false)
		if err != nil {
			return mirror.Txn{}, err
		}
		if n.Alive() {
			return mirror.Txn{}, fmt.Errorf("%w: the node %s is alive; drain it, stop it, and wait until it is listed as lost", ErrState, n.Name)
		}
		key := mirror.Key(cluster.MembersTable, n.ID)
		return mirror.When(view.UnchangedLocked(key, mirror.Key(cluster.PresenceTable, n.ID)),
			view.Put(key, cluster.Member{Name: n.Name, Removed: true}), view.Delete(mirror.Key(cluster.DrainingTable, n.ID))), nil
	})
	if err != nil {
		return err
	}
	return ns.tidy()
}

func (ns Nodes) keepTidy(ctx context.Context, s *Session) {
	for pace.Sleep(ctx, tidyInterval) {
		if s.Ready() != nil || !ns.view.Leads() {
			continue
		}
		if err := ns.tidy(); err != nil && !errors.Is(err, localrpc.ErrOutage) {
			slog.Warn("cannot tidy the cluster's records", "error", err)
		}
	}
}

// tidy deletes the expired sandboxes of lost nodes, the holds of removed nodes, and old assignments of builds.
func (ns Nodes) tidy() error {
	view, state := ns.view, ns.view.State
	var drops []mirror.Txn
	drop := func(key string, alsoUnchanged ...string) {
		drops = append(drops, mirror.When(view.UnchangedLocked(append(alsoUnchanged, key)...), view.Delete(key)))
	}
	view.RLock()
	for id, e := range state.Sandboxes {
		if due := state.Report(e).Due(); !state.Nodes[e.Node].Alive() && !due.IsZero() && time.Now().After(due) {
			drop(mirror.Key(cluster.SandboxesTable, id), mirror.Key(cluster.PresenceTable, e.Node))
		}
	}
	for id, b := range state.Builders {
		if time.Since(b.At) > cluster.BuilderLife {
			drop(mirror.Key(cluster.BuildersTable, id))
		}
	}
	for _, n := range state.Nodes {
		for snapshot := range n.Held {
			if n.Removed {
				drop(mirror.Key(cluster.HoldsTable, snapshot, n.ID))
			}
		}
	}
	view.RUnlock()
	return view.WriteEach(drops)
}
