package build

import (
	"context"
	"errors"
	"slices"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/templates"
	"agentenv/snapshots"
)

// Measurer is the part of the store's client that measures the disk space of snapshots.
type Measurer interface {
	Shares(ctx context.Context, list []string) ([]snapshots.Share, error)
}

// Cache bounds the snapshots that can be made again: blanks, automatic templates and the steps of builds.
type Cache struct {
	Blanks     *engine.Blanks
	Automatics *templates.Automatics
	Steps      *StepCache
	Catalog    *templates.Catalog
	Holds      *collector.Holds
	Store      Measurer
	// DefaultSize is the size whose blank is always kept.
	DefaultSize templates.Size
	// TemplateBytes bounds the blanks and automatic templates that nothing uses, and StepBytes the steps.
	TemplateBytes, StepBytes int64
}

// cached is a blank or an automatic template.
type cached struct {
	snapshot string
	usedAt   time.Time
	blank    bool
	// permanent is set for the blank of the default size, which every host needs.
	permanent bool
}

// list has the most recently used first. A blank counts as used with the templates of its size, so it comes before them.
func (c *Cache) list() (list []cached) {
	automatics := c.Automatics.List()
	for _, b := range c.Blanks.List() {
		for _, a := range automatics {
			if size := a.Machine(); size.VCPUs == b.VCPUs && size.MemoryMiB == b.MemoryMiB && a.UsedAt.After(b.UsedAt) {
				b.UsedAt = a.UsedAt
			}
		}
		permanent := b.VCPUs == c.DefaultSize.VCPUs && b.MemoryMiB == c.DefaultSize.MemoryMiB
		if permanent {
			b.UsedAt = time.Now().Add(time.Hour)
		}
		list = append(list, cached{snapshot: b.Snapshot, usedAt: b.UsedAt, blank: true, permanent: permanent})
	}
	for _, a := range automatics {
		list = append(list, cached{snapshot: a.Snapshot, usedAt: a.UsedAt})
	}
	slices.SortStableFunc(list, func(a, b cached) int { return b.usedAt.Compare(a.usedAt) })
	return list
}

func snapshotsOf(list []cached) (ids []string) {
	for _, item := range list {
		ids = append(ids, item.snapshot)
	}
	return ids
}

// Snapshots lists those of the blanks and the automatic templates.
func (c *Cache) Snapshots() []string { return snapshotsOf(c.list()) }

// Trim drops what is over the limits, and returns the disk space that the image cache must leave for automatic templates.
func (c *Cache) Trim(ctx context.Context) (reserved int64, err error) {
	reserved, err = c.trimTemplates(ctx, c.TemplateBytes)
	return reserved, errors.Join(err, c.Steps.trim(ctx, c.Store, c.StepBytes))
}

// trimTemplates drops the least recently used blanks and automatic templates until the space that only they use fits a budget.
// It returns what the rest would take if no sandbox used them, so that the room is there when that happens.
func (c *Cache) trimTemplates(ctx context.Context, budget int64) (reserved int64, err error) {
	if err := c.dropOrphans(); err != nil {
		return 0, err
	}
	list := c.list()
	if !slices.ContainsFunc(list, func(item cached) bool { return !item.permanent }) {
		return 0, nil
	}
	shares, err := c.Store.Shares(ctx, snapshotsOf(list))
	if err != nil {
		return 0, err
	}
	var idle int64
	for i, item := range list {
		if item.permanent {
			continue
		}
		idle += shares[i].Alone
		switch {
		case idle <= budget || shares[i].Alone == 0 || c.Holds.Count(item.snapshot) > 1:
			reserved += shares[i].Bytes
		case item.blank:
			err = c.Blanks.Drop(item.snapshot)
		default:
			err = c.Automatics.Drop(func(a templates.Automatic) bool { return a.Snapshot == item.snapshot })
		}
		if err != nil {
			return 0, err
		}
	}
	return min(reserved, budget), nil
}

// dropOrphans drops the other sizes and inits of templates that are gone, which no create can ask for any more.
func (c *Cache) dropOrphans() error {
	derived := func(a templates.Automatic) bool { return a.Source == a.Image || a.Image == "" }
	if !slices.ContainsFunc(c.Automatics.List(), derived) {
		return nil
	}
	named := map[string]bool{}
	for _, t := range c.Catalog.List(auth.Root) {
		for _, b := range t.Builds {
			named[b.Image], named[b.Snapshot] = true, true
		}
	}
	return c.Automatics.Drop(func(a templates.Automatic) bool { return derived(a) && !named[a.Source] })
}

func (c *Cache) dropUnused(ctx context.Context) error {
	if err := c.Steps.drop(func(CachedStep) bool { return true }); err != nil {
		return err
	}
	_, err := c.trimTemplates(ctx, 0)
	return err
}

// Drop forgets whatever has one of these snapshots.
func (c *Cache) Drop(list []string) error {
	err := errors.Join(
		c.Automatics.Drop(func(a templates.Automatic) bool { return slices.Contains(list, a.Snapshot) }),
		c.Steps.drop(func(s CachedStep) bool { return slices.Contains(list, s.Snapshot) }))
	for _, snapshot := range list {
		err = errors.Join(err, c.Blanks.Drop(snapshot))
	}
	return err
}
