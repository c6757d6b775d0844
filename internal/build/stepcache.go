package build

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"agentenv/internal/collector"
	"agentenv/internal/keyed"
	"agentenv/internal/records"
)

const (
	maxCachedSteps = 20000
	// stepLife is how long a step stays after its last use.
	stepLife = 14 * 24 * time.Hour
)

// CachedStep is the disk after a step of a build, whose key covers the disk before, the step and its scope.
// Or else it is a builder after a Dockerfile, whose key covers the input of that.
type CachedStep struct {
	Snapshot string `json:"snapshot"`
	Team     string `json:"team"`
	// Home is that of the scope's user.
	Home string `json:"home"`
	// Builder is set for a builder, and is the same for those that can stand in for each other. Image is the last that it made, which is not held.
	Builder string `json:"builder,omitempty"`
	Image   string `json:"image,omitempty"`
	// Templates are those that have used the step. It is deleted with the last of them.
	Templates []string  `json:"templates"`
	UsedAt    time.Time `json:"usedAt"`

	hold *collector.Hold
}

// StepTable is where cached steps are recorded.
func StepTable(db *records.DB) records.Table[CachedStep] {
	return records.NewTable[CachedStep](db, "steps")
}

// StepCache has the steps that need not run again.
type StepCache struct {
	table records.Table[CachedStep]
	holds *collector.Holds
	// running has a lock for each step, so that of several builds only one runs it.
	running keyed.Locks

	mu    sync.Mutex
	byKey map[string]CachedStep
}

// OpenStepCache loads the steps.
func OpenStepCache(db *records.DB, holds *collector.Holds) (*StepCache, error) {
	c := &StepCache{table: StepTable(db), holds: holds, byKey: map[string]CachedStep{}}
	all, err := c.table.All()
	for key, s := range all {
		s.hold = holds.Hold(s.Snapshot)
		c.byKey[key] = s
	}
	return c, err
}

// use returns a step's snapshot held, with the home of its user, or nil.
func (c *StepCache) use(key string) (disk *collector.Hold, home string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.holds.Hold(c.byKey[key].Snapshot), c.byKey[key].Home
}

// put stores a step as used by a template, unless ctx has ended because the template is being deleted.
func (c *StepCache) put(ctx context.Context, key string, s CachedStep, templateID string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	s.Templates = slices.Compact(slices.Sorted(slices.Values(append([]string{templateID}, c.byKey[key].Templates...))))
	return c.putLocked(key, s)
}

func (c *StepCache) putLocked(key string, s CachedStep) error {
	if err := c.table.Put(key, s); err != nil {
		return err
	}
	s.hold = c.holds.Hold(s.Snapshot)
	c.byKey[key].hold.Close()
	c.byKey[key] = s
	return nil
}

func (c *StepCache) drop(match func(CachedStep) bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.dropLocked(slices.DeleteFunc(slices.Collect(maps.Keys(c.byKey)), func(key string) bool { return !match(c.byKey[key]) }))
}

func (c *StepCache) dropLocked(keys []string) error {
	if len(keys) == 0 {
		return nil
	}
	if err := c.table.Delete(keys...); err != nil {
		return err
	}
	for _, key := range keys {
		c.byKey[key].hold.Close()
		delete(c.byKey, key)
	}
	return nil
}

// release takes a template's name off the steps that match, and drops those that no other template has used.
func (c *StepCache) release(id string, match func(key string, s CachedStep) bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	var unused []string
	for key, s := range c.byKey {
		at := slices.Index(s.Templates, id)
		switch {
		case at < 0 || !match(key, s):
		case len(s.Templates) == 1:
			unused = append(unused, key)
		default:
			s.Templates = slices.Delete(slices.Clone(s.Templates), at, at+1)
			if err := c.putLocked(key, s); err != nil {
				return err
			}
		}
	}
	return c.dropLocked(unused)
}

// SnapshotsOf lists those of a team's steps.
func (c *StepCache) SnapshotsOf(team string) (list []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.byKey {
		if s.Team == team {
			list = append(list, s.Snapshot)
		}
	}
	return list
}

// trim drops the least recently used steps until the space that only they use fits a budget.
func (c *StepCache) trim(ctx context.Context, store Measurer, budget int64) error {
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
	shares, err := store.Shares(ctx, list)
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
