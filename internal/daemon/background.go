package daemon

import (
	"context"
	"errors"
	"log/slog"
	"sync"

	"agentenv/internal/admission"
	"agentenv/internal/sandbox"
	"agentenv/snapshots"
)

// Start begins the node's background work. It returns once requests can be answered.
func (n *Node) Start(starting context.Context) {
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	n.stopBackground = func() { cancel(); wg.Wait() }
	wg.Go(func() { n.Collector.Run(ctx) })
	wg.Go(func() { n.Pools.Run(ctx) })
	wg.Go(func() { n.TeamService.Run(ctx) })
	wg.Go(func() { n.VolumeService.Run(ctx) })
	wg.Go(func() { n.Histories.Run(ctx) })
	wg.Go(func() { n.Manager.Launcher.Engine.WatchHalts(ctx) })
	wg.Go(func() { n.Admission.KeepReserve(ctx, n.neededReserve, n.setReserve) })
	var evictor admission.Evictor
	if n.Settings.Limits.PauseUnderPressure {
		evictor = sandbox.NewEvictor(n.Manager)
	}
	wg.Go(func() { n.Monitor.Run(ctx, func() { n.Admission.RelievePressure(ctx, n.Monitor, evictor) }) })
	if n.Archive != nil {
		wg.Go(func() { n.Archive.Run(ctx, n.eachIrreplaceable, n.Manager.Registry.Saves()) })
	}
	if n.cluster == nil {
		n.resealKeyrings()
		n.resumeInterrupted(starting) // before any request, which must not find them paused
		return
	}
	wg.Go(func() { n.member().Run(ctx) })
	n.cluster.session.AwaitReady(starting)
}

func (n *Node) resumeInterrupted(ctx context.Context) {
	if err := n.Bulk.ResumeInterrupted(ctx); err != nil {
		slog.Error("not every sandbox could be resumed after the store's restart", "error", err)
	}
}

// neededReserve estimates the disk space that it takes to pause every running sandbox.
func (n *Node) neededReserve() int64 {
	var guests, largestMiB int
	for s := range n.Index.Select(sandbox.Query{States: []sandbox.State{sandbox.Running}}) {
		guests++
		largestMiB = max(largestMiB, s.MemoryMiB)
	}
	if guests == 0 {
		return 0
	}
	return snapshots.Reserve(guests, n.PrivateBytes(), int64(largestMiB)<<20)
}

func (n *Node) setReserve(ctx context.Context, bytes int64) error {
	if disk, err := n.Host.Disk(); err == nil {
		n.Manager.History.SetDiskFull(disk.FreeBytes <= bytes)
	}
	// Volumes stop earlier, so that they cannot keep every sandbox from starting.
	forStarts := int64(n.Settings.Limits.MinFreeDiskMiB) << 20
	return errors.Join(n.Store.SetReserve(ctx, bytes), n.Images.SetReserve(ctx, bytes), n.Volumes.SetReserve(ctx, bytes+forStarts))
}

// eachIrreplaceable visits the snapshots that belong in the bucket. A cluster's templates are left out, since they are uploaded before they exist.
func (n *Node) eachIrreplaceable(visit func(snapshot string)) {
	for s := range n.Index.Select(sandbox.Query{}) {
		// A sandbox that can move needs its start for diffs. The two share nearly all their layers.
		if n.cluster != nil && s.Snapshot != "" && s.Start != "" && !n.Archive.Has(s.Start) {
			visit(s.Start)
		}
		for _, snapshot := range s.Snapshots() {
			visit(snapshot)
		}
	}
	if n.cluster == nil {
		n.Catalog.EachSnapshot(visit)
	}
}

// Collect deletes at once all that is unused, on the disk and in the bucket.
func (n *Node) Collect(ctx context.Context) error {
	if err := errors.Join(n.VolumeService.Sweep(ctx), n.Histories.Sweep(), n.Collector.Collect(ctx)); err != nil || n.Archive == nil {
		return err
	}
	if err := n.Archive.Tidy(ctx); err != nil {
		return err
	}
	return n.Archive.Sweep(ctx, 0)
}

// finishUploads puts the last pauses of a server that is stopping in the bucket, as far as ctx allows.
func (n *Node) finishUploads(ctx context.Context) {
	if n.Archive == nil {
		return
	}
	for s := range n.Index.Select(sandbox.Query{States: sandbox.Existing}) {
		for _, snapshot := range s.Snapshots() {
			if err := n.Archive.Upload(ctx, snapshot); err != nil {
				slog.Warn("some pauses stay on this host alone until it starts again", "error", err)
				return
			}
		}
	}
}
