package cluster

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/sandbox"
)

// Resumption asks a node to take over a paused sandbox and run it.
type Resumption struct {
	ID      string        `json:"id"`
	Timeout time.Duration `json:"timeout"`
}

// Resume is this node's side of that.
func (c *Cluster) Resume(ctx context.Context, r Resumption) error {
	err := c.Take(ctx, r.ID)
	if err == nil {
		_, _, err = c.Sandboxes.Connect(ctx, r.ID, sandbox.ConnectOptions{Timeout: r.Timeout})
	}
	return err
}

// Drain moves this node's running sandboxes to others, and returns once all that remains is in the bucket. One that cannot move runs on here.
func (c *Cluster) Drain(ctx context.Context) error {
	ctx = context.WithoutCancel(ctx)
	// Again and again, since a start that was placed before the drain can still arrive.
	for range 10 {
		all := c.Sandboxes.ListWithLost(func(s *sandbox.Sandbox) bool {
			return s.State == sandbox.Running || slices.ContainsFunc(s.Snapshots(), func(id string) bool { return !c.Archive.Has(id) })
		})
		if all == nil {
			return nil
		}
		errs := make([]error, len(all))
		var g errgroup.Group
		g.SetLimit(max(4, runtime.NumCPU()/4))
		for i, s := range all {
			g.Go(func() error {
				if err := c.moveOut(ctx, s); err != nil && !errors.Is(err, sandbox.ErrNotFound) {
					errs[i] = fmt.Errorf("sandbox %s stays: %v", s.ID, err) //nolint:errorlint // the drain has a status of its own
				}
				return nil
			})
		}
		if err := errors.Join(g.Wait(), errors.Join(errs...)); err != nil {
			return fmt.Errorf("a full drain is %w: %.2000s", ErrState, err.Error())
		}
	}
	return fmt.Errorf("a full drain is %w: sandboxes keep starting on the node", ErrState)
}

func (c *Cluster) uploadSaves(ctx context.Context, s sandbox.Sandbox) (err error) {
	defer c.Collector.Release(s.Snapshots()...)
	for _, snapshot := range s.Snapshots() {
		c.Collector.Revive(snapshot)
		if now, _ := c.Sandboxes.Record(s.ID); err == nil && slices.Contains(now.Snapshots(), snapshot) {
			err = c.Archive.Upload(ctx, snapshot)
		}
	}
	return err
}

func (c *Cluster) moveOut(ctx context.Context, s sandbox.Sandbox) error {
	if s.State != sandbox.Running {
		return c.uploadSaves(ctx, s)
	}
	vmm, err := c.VMM(ctx)
	if err != nil {
		return err
	}
	n, fits, err := c.place(Need{Load: s.Load(), Snapshot: s.Snapshot, Template: s.Alias, VMM: vmm, Not: []string{c.id}})
	if err != nil {
		return err
	}
	defer n.Done()
	if !fits {
		return errors.New("no other node with the same VMM and CPU has room")
	}
	var paused Resumption
	err = c.Sandboxes.MoveOut(ctx, s.ID, func(ctx context.Context, s sandbox.Sandbox) error {
		paused = Resumption{s.ID, s.Pause.Remaining}
		if err := c.Archive.Upload(ctx, s.Snapshot); err != nil {
			return err
		}
		return c.Call(ctx, n, CallResume, paused, nil)
	})
	if err == nil || paused.ID == "" {
		return err
	}
	_ = c.Sync()
	if back := c.Resume(ctx, paused); errors.Is(back, sandbox.ErrMoved) {
		return nil // only the answer was lost
	} else if back != nil {
		return fmt.Errorf("%w; it is paused, and cannot be resumed here either: %w", err, back)
	}
	return err
}
