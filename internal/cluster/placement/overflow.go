package placement

import (
	"context"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/archive"
	"agentenv/internal/sandbox"
)

// Child asks a node for the child of a fork.
type Child struct {
	Snapshot string          `json:"snapshot"`
	Sandbox  sandbox.Sandbox `json:"sandbox"`
	Timeout  time.Duration   `json:"timeout"`
}

// Overflow starts on other nodes the children of a fork that this node has no room for.
type Overflow struct {
	Placer  *Placer
	Archive *archive.Archive
}

// StartElsewhere implements sandbox.Peers.
func (o Overflow) StartElsewhere(ctx context.Context, snapshot string, child sandbox.Sandbox, timeout time.Duration) (s sandbox.Sandbox, err error) {
	target, err := o.Placer.PlaceElsewhere(ctx, child, snapshot)
	if err != nil {
		return s, err
	}
	defer target.Done()
	if !target.Fits {
		return s, admission.ErrFull
	}
	if err := o.Archive.Upload(ctx, snapshot); err != nil {
		return s, err
	}
	if err := o.Placer.Peers.Call(ctx, target.Peer, cluster.CallChild, Child{snapshot, child, timeout}, &s); err != nil {
		return s, err
	}
	s.Node = target.Name
	return s, nil
}

// KillElsewhere implements sandbox.Peers.
func (o Overflow) KillElsewhere(ctx context.Context, id string) error {
	_ = o.Placer.View.Sync()
	target, orphan, err := o.Placer.Route(id, Look)
	if err != nil || orphan {
		return err
	}
	return o.Placer.Peers.Call(ctx, target.Peer, cluster.CallKill, id, nil)
}
