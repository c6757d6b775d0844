package engine

import (
	"context"
	"errors"

	"agentenv/internal/guest"
	"agentenv/vmunit/network"
)

// Inspect starts a throwaway VM in which the agent can read the files of a snapshot that the caller holds.
// It has no network and no volumes, and none of the user's processes runs in it.
func (l *Launcher) Inspect(ctx context.Context, team, snapshot string, shape Shape) (*VM, error) {
	o := LaunchOptions{Shape: shape, RestoreOptions: RestoreOptions{
		Description: "agentenv inspection", Team: team, Snapshot: snapshot, Egress: network.Egress{Offline: true}, stayFrozen: true,
	}}
	platform, err := l.Engine.Describe(ctx, snapshot)
	if err != nil {
		return nil, err
	}
	if !platform.DiskOnly {
		vm, err := l.Engine.restore(ctx, o.RestoreOptions, platform)
		if err == nil {
			if err = vm.Call(ctx, guest.CanInspect); err == nil {
				return vm, nil
			}
			vm.Kill()
		}
		if !errors.Is(err, guest.ErrOldAgent) && !errors.Is(err, ErrIncompatible) {
			return nil, err
		}
	}
	// Today's agent gets the disk. As for a step of a build, it starts nothing, and leaves /run as it is.
	o.FromDisk, o.stayFrozen, o.buildStep = true, false, true
	o.Shape.Root.Init, o.Shape.DiskMiB = "", platform.DiskMiB
	return l.Launch(ctx, o)
}
