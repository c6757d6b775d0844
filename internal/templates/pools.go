package templates

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/sandbox"
)

const (
	// poolDelay lets the sandbox that has taken a VM run its first command before another is restored beside it.
	poolDelay = 250 * time.Millisecond
	// poolCheck is how soon a VM that has died, or a template that could not be restored, is tried again.
	poolCheck = 10 * time.Second
)

// SetPools says how many restored VMs to keep ready for each template or image.
func (c *Catalog) SetPools(sizes map[string]int) {
	c.pools.Store(&sizes)
	c.changed()
}

// Pools returns what SetPools was given.
func (c *Catalog) Pools() map[string]int { return *c.pools.Load() }

func (c *Catalog) changed() {
	select {
	case c.changes <- struct{}{}:
	default:
	}
}

// KeepPools refills the pools until ctx ends, and then empties them.
func (c *Catalog) KeepPools(ctx context.Context) {
	defer c.launcher.TrimStandby(nil)
	for {
		if err := c.fillPools(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("cannot fill a pool of VMs", "error", err)
		}
		select {
		case <-c.launcher.StandbyTaken():
			time.Sleep(poolDelay)
		case <-c.changes:
		case <-time.After(poolCheck):
		case <-ctx.Done():
			return
		}
	}
}

func (c *Catalog) fillPools(ctx context.Context) (err error) {
	wanted, builds := map[string]int{}, map[string]Build{}
	for reference, n := range c.Pools() {
		_, build, missing := c.holdSized(ctx, auth.Root, reference, Size{})
		if missing != nil {
			if !errors.Is(missing, sandbox.ErrUnavailable) {
				err = errors.Join(err, missing)
			}
			continue
		}
		defer c.collector.Release(build.Snapshot)
		wanted[build.Snapshot], builds[build.Snapshot] = wanted[build.Snapshot]+n, build
	}
	if !c.sandboxes.HasSpareMemory() {
		clear(wanted)
	}
	for snapshot, n := range c.launcher.TrimStandby(wanted) {
		warmUp := rehearse
		if builds[snapshot].Image == "" {
			warmUp = nil
		}
		for ; n > 0 && c.sandboxes.HasSpareMemory(); n-- {
			if failed := c.launcher.AddStandby(ctx, snapshot, warmUp); failed != nil {
				err, n = errors.Join(err, failed), 0
			}
		}
	}
	return err
}
