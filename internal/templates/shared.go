package templates

import (
	"context"
	"fmt"
	"iter"
	"slices"

	"agentenv/imagecache"
	"agentenv/internal/auth"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
)

// Cluster is what a Catalog needs of the cluster whose templates it has.
type Cluster struct {
	Keeper records.Keeper[Template]
	// Upload puts a snapshot where every node can get it.
	Upload func(ctx context.Context, snapshot string) error
	// Sandboxes are those of all nodes.
	Sandboxes Sandboxes
}

// Sandboxes finds those of a host or of a cluster.
type Sandboxes interface {
	Select(sandbox.Query) iter.Seq[*sandbox.Sandbox]
	CountOf(team, templateID string) int
}

// share must come before a build is recorded, since any node may then be asked for it.
func (c *Catalog) share(ctx context.Context, build Build) error {
	if c.Cluster == nil {
		return nil
	}
	return c.Cluster.Upload(ctx, build.Snapshot)
}

// checkUnused refuses a template that sandboxes were made from.
func (c *Catalog) checkUnused(t Template, reference string) error {
	var all Sandboxes = c.sandboxes
	if c.Cluster != nil {
		all = c.Cluster.Sandboxes
	}
	for user := range all.Select(sandbox.Query{States: sandbox.Existing, TemplateID: t.ID}) {
		return fmt.Errorf("template %.200q is %w by %d running or paused sandboxes, such as %s", reference, ErrInUse, all.CountOf("", t.ID), user.ID)
	}
	return nil
}

// Outline is what a create would start, as far as that is known beforehand.
type Outline struct {
	sandbox.Load
	// Name is the template's, or the image's reference.
	Name string
	// Snapshot is empty for an image. Portable is set if any VMM can have it at little cost.
	Snapshot string
	Portable bool
}

// Outline fails as Create would for a template that does not exist.
func (c *Catalog) Outline(who auth.Caller, reference string, size Size) (Outline, error) {
	var build Build
	t := Template{Name: reference}
	if imagecache.NamesRegistry(reference) {
		size = size.or(c.Defaults)
	} else {
		var err error
		if t, build, err = c.hold(who, reference); err != nil {
			return Outline{}, err
		}
		c.collector.Release(build.Snapshot)
		size = size.or(sizeOf(build.Shape))
	}
	return Outline{size.shape(build.Root).Load(), t.Name, build.Snapshot, build.Image != ""}, nil
}

// IDOf returns the ID of the template that a build under a reference would go to.
func (c *Catalog) IDOf(who auth.Caller, reference string) (string, error) {
	name, err := c.parseName(who, reference)
	return c.owned(name).named(name).ID, err
}

// Absorb moves the templates that a host had on its own to its cluster. Where the cluster has one of the same name,
// the host's builds are added with suffix after their tags, but what setup made is dropped.
func (c *Catalog) Absorb(ctx context.Context, db *records.DB, suffix string) error {
	return records.Drain(Table(db), func(id string, own Template) error {
		name := SplitName(auth.Root, own.Team+"/"+id)
		if c.owned(name).ID != "" && own.Team == auth.SharedTeam && (own.Name == Base || own.Name == Interpreter) {
			return nil
		}
		for _, build := range own.Builds {
			if err := c.share(ctx, build); err != nil {
				return err
			}
		}
		_, err := c.change(name, func(t Template) (_ Template, err error) {
			if t.ID == "" {
				return own, nil
			}
			for _, build := range own.Builds {
				if _, there := t.find(build.ID); !there && err == nil {
					build.Tags = slices.Clone(build.Tags)
					for i, tag := range build.Tags {
						if _, taken := t.find(tag); taken {
							build.Tags[i] = tag + suffix
						}
					}
					t, err = t.with(build)
				}
			}
			return t, err
		})
		return err
	})
}

// EachSnapshot visits those of all templates.
func (c *Catalog) EachSnapshot(visit func(snapshot string)) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, t := range c.byID {
		for _, b := range t.Builds {
			visit(b.Snapshot)
		}
	}
}
