package templates

import (
	"context"
	"errors"
	"slices"
	"time"

	"agentenv/internal/auth"
)

// spare is a snapshot that can be made again.
type spare struct {
	snapshot string
	usedAt   time.Time
	// own is set for the blank of the default size, which every host has, and so is not charged.
	own, blank bool
}

// spares lists the blanks and the automatic templates, those most worth keeping first. A blank comes before those made from it.
func (c *Catalog) spares() (list []spare) {
	templates := c.automatic.list()
	for _, b := range c.launcher.Blanks() {
		for _, a := range templates {
			if a.VCPUs == b.VCPUs && a.MemoryMiB == b.MemoryMiB && a.usedAt.After(b.UsedAt) {
				b.UsedAt = a.usedAt
			}
		}
		own := b.VCPUs == c.Defaults.VCPUs && b.MemoryMiB == c.Defaults.MemoryMiB
		if own {
			b.UsedAt = time.Now().Add(time.Hour)
		}
		list = append(list, spare{b.Snapshot, b.UsedAt, own, true})
	}
	for _, a := range templates {
		list = append(list, spare{snapshot: a.Snapshot, usedAt: a.usedAt})
	}
	slices.SortStableFunc(list, func(a, b spare) int { return b.usedAt.Compare(a.usedAt) })
	return list
}

// trim drops the least recently used spares until what only they use fits a budget. It returns what the rest
// would take of it if nothing used them, so that the room is there when that happens.
func (c *Catalog) trim(ctx context.Context, budget int64) (reserved int64, err error) {
	if err := c.dropOrphans(); err != nil {
		return 0, err
	}
	spares := c.spares()
	if !slices.ContainsFunc(spares, func(s spare) bool { return !s.own }) {
		return 0, nil
	}
	var list []string
	for _, s := range spares {
		list = append(list, s.snapshot)
	}
	shares, err := c.launcher.Shares(ctx, list)
	if err != nil {
		return 0, err
	}
	var idle int64
	for i, s := range spares {
		if s.own {
			continue
		}
		switch idle += shares[i].Alone; {
		case idle <= budget || shares[i].Alone == 0 || c.collector.Holders(s.snapshot) > 1:
			reserved += shares[i].Bytes
		case s.blank:
			err = c.launcher.DropBlank(s.snapshot)
		default:
			err = c.automatic.drop(func(a *Automatic) bool { return a.Snapshot == s.snapshot })
		}
		if err != nil {
			return 0, err
		}
	}
	return min(reserved, budget), nil
}

// dropOrphans drops the other sizes of templates that are gone, which no create can ask for any more.
func (c *Catalog) dropOrphans() error {
	resized := func(a Automatic) bool { return a.Source == a.Image }
	if !slices.ContainsFunc(c.automatic.list(), resized) {
		return nil
	}
	named := map[string]bool{}
	for _, t := range c.List(auth.Root) {
		for _, b := range t.Builds {
			named[b.Image] = true
		}
	}
	return c.automatic.drop(func(a *Automatic) bool { return resized(*a) && !named[a.Image] })
}

// DropAutomatic deletes the automatic templates that no sandbox or snapshot uses, and the cached steps of builds.
func (c *Catalog) DropAutomatic(ctx context.Context) error {
	if err := c.Builder.steps.drop(func(CachedStep) bool { return true }); err != nil {
		return err
	}
	if _, err := c.trim(ctx, 0); err != nil {
		return err
	}
	return c.collector.Collect(ctx)
}

// Forget gives up damaged snapshots that can be made again: blanks, automatic templates, cached steps, and builds that are only an image.
func (c *Catalog) Forget(ctx context.Context, damaged []string) error {
	errs := []error{c.automatic.drop(func(a *Automatic) bool { return slices.Contains(damaged, a.Snapshot) })}
	errs = append(errs, c.Builder.steps.drop(func(s CachedStep) bool { return slices.Contains(damaged, s.Snapshot) }))
	for _, snapshot := range damaged {
		errs = append(errs, c.launcher.DropBlank(snapshot))
	}
	for _, t := range c.List(auth.Root) {
		for _, b := range t.Builds {
			if b.Image != "" && slices.Contains(damaged, b.Snapshot) {
				errs = append(errs, c.rebuild(ctx, t, b))
			}
		}
	}
	return errors.Join(errs...)
}
