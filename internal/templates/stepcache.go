package templates

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"agentenv/internal/records"
	"agentenv/internal/sandbox"
)

const (
	maxCachedSteps = 20000
	// stepLife is how long a step stays after its last use.
	stepLife = 14 * 24 * time.Hour
)

// CachedStep is the disk after a step of a build. Its key covers the disk before, the step and its scope.
type CachedStep struct {
	Snapshot string `json:"snapshot"`
	Team     string `json:"team"`
	// Home is that of the scope's user.
	Home string `json:"home"`
	// Templates have used it. It goes with the last of them.
	Templates []string  `json:"templates"`
	UsedAt    time.Time `json:"usedAt"`
}

type stepCache struct {
	table    records.Table[CachedStep]
	launcher *sandbox.Launcher

	mu      sync.Mutex
	byKey   map[string]CachedStep
	running map[string]chan struct{}
}

// StepTable is where cached steps are recorded.
func StepTable(db *records.DB) records.Table[CachedStep] {
	return records.NewTable[CachedStep](db, "steps")
}

func openStepCache(db *records.DB, launcher *sandbox.Launcher) (c *stepCache, err error) {
	c = &stepCache{table: StepTable(db), launcher: launcher, running: map[string]chan struct{}{}}
	c.byKey, err = c.table.All()
	for _, s := range c.byKey {
		launcher.Collector.Hold(s.Snapshot)
	}
	return c, err
}

// claim waits until no other build is at a step, so that each runs once.
func (c *stepCache) claim(ctx context.Context, key string) (release func(), err error) {
	for {
		c.mu.Lock()
		done, busy := c.running[key]
		if !busy {
			done = make(chan struct{})
			c.running[key] = done
		}
		c.mu.Unlock()
		if !busy {
			return func() {
				c.mu.Lock()
				defer c.mu.Unlock()
				delete(c.running, key)
				close(done)
			}, nil
		}
		select {
		case <-done:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// hold returns a step with its snapshot held, or the zero one.
func (c *stepCache) hold(key string) CachedStep {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.launcher.Collector.Hold(c.byKey[key].Snapshot)
	return c.byKey[key]
}

// put stores a step as used by a template, unless ctx has ended because that is being deleted.
func (c *stepCache) put(ctx context.Context, key string, s CachedStep, templateID string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	s.Templates = slices.Compact(slices.Sorted(slices.Values(append([]string{templateID}, c.byKey[key].Templates...))))
	return c.putLocked(key, s)
}

func (c *stepCache) putLocked(key string, s CachedStep) error {
	if err := c.table.Put(key, s); err != nil {
		return err
	}
	c.launcher.Collector.Hold(s.Snapshot)
	c.launcher.Collector.Release(c.byKey[key].Snapshot)
	c.byKey[key] = s
	return nil
}

func (c *stepCache) drop(match func(CachedStep) bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	keys := slices.DeleteFunc(slices.Collect(maps.Keys(c.byKey)), func(key string) bool { return !match(c.byKey[key]) })
	if len(keys) == 0 {
		return nil
	}
	if err := c.table.Delete(keys...); err != nil {
		return err
	}
	for _, key := range keys {
		c.launcher.Collector.Release(c.byKey[key].Snapshot)
		delete(c.byKey, key)
	}
	return nil
}

// disown drops the steps that only this template has used.
func (c *stepCache) disown(templateID string) error {
	if err := c.drop(func(s CachedStep) bool { return slices.Equal(s.Templates, []string{templateID}) }); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for key, s := range c.byKey {
		if at := slices.Index(s.Templates, templateID); at >= 0 {
			s.Templates = slices.Delete(slices.Clone(s.Templates), at, at+1)
			if err := c.putLocked(key, s); err != nil {
				return err
			}
		}
	}
	return nil
}

// trim drops the least recently used steps until what only they use fits a budget.
func (c *stepCache) trim(ctx context.Context, budget int64) error {
	c.mu.Lock()
	steps := slices.SortedFunc(maps.Values(c.byKey), func(a, b CachedStep) int { return b.UsedAt.Compare(a.UsedAt) })
	c.mu.Unlock()
	if len(steps) == 0 {
		return nil
	}
	list := make([]string, len(steps))
	for i, s := range steps {
		list[i] = s.Snapshot
	}
	shares, err := c.launcher.Shares(ctx, list)
	if err != nil {
		return err
	}
	over := map[string]bool{}
	for i, s := range steps {
		budget -= shares[i].Alone
		over[s.Snapshot] = budget < 0 && shares[i].Alone > 0 || i >= maxCachedSteps || time.Since(s.UsedAt) > stepLife
	}
	return c.drop(func(s CachedStep) bool { return over[s.Snapshot] })
}
