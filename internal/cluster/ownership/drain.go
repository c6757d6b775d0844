package ownership

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/cluster"
	"agentenv/internal/cluster/membership"
	"agentenv/internal/cluster/placement"
	"agentenv/internal/sandbox"
)

// maxDrainRounds is more than one, since a start that was placed before the drain can still arrive.
const maxDrainRounds = 10

// Drainer empties this node.
type Drainer struct {
	Owner  *Owner
	Placer *placement.Placer
}

// Drain moves the running sandboxes to other nodes, and returns once all that remains is in the bucket. One that cannot move runs on here.
func (d *Drainer) Drain(ctx context.Context) error {
	ctx = context.WithoutCancel(ctx)
	notUploaded := func(snapshot string) bool { return !d.Owner.Archive.Has(snapshot) }
	for range maxDrainRounds {
		left := d.Owner.Manager.Index.List(sandbox.Query{}, func(s *sandbox.Sandbox) bool {
			return s.State == sandbox.Running || slices.ContainsFunc(s.Snapshots(), notUploaded)
		})
		if left == nil {
			return nil
		}
		if err := d.evacuate(ctx, left); err != nil {
			// Not wrapped, since the failure of a drain has an HTTP status of its own.
			return fmt.Errorf("a full drain is %w: %.2000s", membership.ErrState, err.Error())
		}
	}
	return fmt.Errorf("a full drain is %w: sandboxes keep starting on the node", membership.ErrState)
}

func (d *Drainer) evacuate(ctx context.Context, list []sandbox.Sandbox) error {
	errs := make([]error, len(list))
	var g errgroup.Group
	g.SetLimit(max(4, runtime.NumCPU()/4))
	for i, s := range list {
		step := d.upload
		if s.State == sandbox.Running {
			step = d.move
		}
		g.Go(func() error {
			d.uploadStart(ctx, s)
			if err := step(ctx, s); err != nil && !errors.Is(err, sandbox.ErrNotFound) {
				errs[i] = fmt.Errorf("sandbox %s stays: %w", s.ID, err)
			}
			return nil
		})
	}
	return errors.Join(g.Wait(), errors.Join(errs...))
}

// uploadStart may fail without keeping the sandbox here, since only a diff needs its start.
func (d *Drainer) uploadStart(ctx context.Context, s sandbox.Sandbox) {
	if s.Start != "" {
		defer d.Owner.Manager.Holds.Revive(s.Start).Close()
		_ = d.Owner.Archive.UploadIfHere(ctx, s.Start)
	}
}

// upload passes over a snapshot that the sandbox has let go of since it was listed.
func (d *Drainer) upload(ctx context.Context, listed sandbox.Sandbox) error {
	manager := d.Owner.Manager
	defer manager.Holds.Revive(listed.Snapshots()...).Close()
	now, _ := manager.Registry.Record(listed.ID)
	for _, snapshot := range listed.Snapshots() {
		if !slices.Contains(now.Snapshots(), snapshot) {
			continue
		}
		if err := d.Owner.Archive.Upload(ctx, snapshot); err != nil {
			return err
		}
	}
	return nil
}

func (d *Drainer) move(ctx context.Context, s sandbox.Sandbox) error {
	o := d.Owner
	target, err := d.Placer.PlaceElsewhere(ctx, s, s.Snapshot)
	if err != nil {
		return err
	}
	defer target.Done()
	if !target.Fits {
		return errors.New("no other node with the same VMM and CPU has room")
	}
	var paused Resumption
	err = o.Manager.MoveOut(ctx, s.ID, func(ctx context.Context, s sandbox.Sandbox) error {
		paused = Resumption{s.ID, s.Pause.Remaining}
		if err := o.Archive.Upload(ctx, s.Snapshot); err != nil {
			return err
		}
		return d.Placer.Peers.Call(ctx, target.Peer, cluster.CallResume, paused, nil)
	})
	if err == nil || paused.ID == "" {
		return err
	}
	_ = o.Publisher.view.Sync()
	switch backErr := o.Resume(ctx, paused); {
	case errors.Is(backErr, sandbox.ErrMoved): // the move succeeded, and only its answer was lost
		return nil
	case backErr != nil:
		return fmt.Errorf("%w; it is paused, and cannot be resumed here either: %w", err, backErr)
	}
	return err
}
