package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"agentenv/imagecache"
	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/sandbox"
	"agentenv/internal/templates"
)

// ImageCache is the part of the image service's client that operators control.
type ImageCache interface {
	Pin(context.Context, imagecache.Pin) (imagecache.Pin, error)
	Unpin(ctx context.Context, name string) error
	Usage(context.Context) (imagecache.Usage, error)
	Clear(ctx context.Context, indexes bool) error
}

// Templates has the operations on templates that involve images, builds or sandboxes.
type Templates struct {
	Resolver   *Resolver
	Builder    *build.Builder
	Directory  Directory
	Registry   *sandbox.Registry
	ImageCache ImageCache
}

// Pull makes a template of an image. Zeros in the size mean the host's defaults. A failure leaves any old build in place.
func (s *Templates) Pull(ctx context.Context, reference string, source build.Source, want Want) (templates.Template, error) {
	r := s.Resolver
	size := want.Or(r.DefaultSize)
	name, err := r.Catalog.ParseName(auth.Root, reference)
	if err := cmp.Or(err, size.Check()); err != nil {
		return templates.Template{}, err
	}
	image, hold, err := r.Images.Add(ctx, name.Team, source)
	if err != nil {
		return templates.Template{}, err
	}
	defer hold.Close()
	made, err := r.Maker.Make(ctx, build.OfImage(image, size, want.Init), engine.Surroundings{})
	if err != nil {
		return templates.Template{}, err
	}
	defer made.Hold.Close()
	return r.Maker.Add(ctx, name, made.Build)
}

// Prefetch does ahead of need what the first create from an image's reference would.
func (s *Templates) Prefetch(ctx context.Context, remote imagecache.Remote, want Want) error {
	r := s.Resolver
	if err := want.Or(r.DefaultSize).Check(); err != nil {
		return err
	}
	_, image, err := r.Images.Add(ctx, auth.DefaultTeam, build.Source{Remote: &remote})
	if err != nil {
		return err
	}
	defer image.Close()
	_, held, err := r.ofImage(ctx, auth.DefaultTeam, remote.Reference, want)
	held.Hold.Close()
	return err
}

// Pin keeps in the cache the whole of the image that a reference names, or that a sandbox or a template has.
func (s *Templates) Pin(ctx context.Context, target imagecache.Remote) (imagecache.Pin, error) {
	image, err := s.holdImageOf(ctx, target)
	if err != nil {
		return imagecache.Pin{}, err
	}
	defer image.Close()
	return s.ImageCache.Pin(ctx, imagecache.Pin{Name: target.Reference, Image: image.ID()})
}

func (s *Templates) holdImageOf(ctx context.Context, target imagecache.Remote) (*collector.Hold, error) {
	r := s.Resolver
	holdBelow := func(slot, snapshot string) (*collector.Hold, error) {
		image, err := r.Engine.ImageOf(ctx, slot, snapshot)
		return r.Engine.Holds.Hold(image), err
	}
	if record, err := s.Registry.Get(target.Reference); err == nil {
		return holdBelow(record.Slot, record.Snapshot)
	}
	if imagecache.NamesRegistry(target.Reference) {
		_, hold, err := r.Images.Add(ctx, auth.DefaultTeam, build.Source{Remote: &target})
		return hold, err
	}
	_, held, err := r.Catalog.Resolve(auth.Root, target.Reference)
	if err != nil {
		return nil, err
	}
	defer held.Hold.Close()
	return holdBelow("", held.Snapshot)
}

// ClearCache empties the image cache, with the automatic templates and the steps of builds. With indexes, those of images go too.
func (s *Templates) ClearCache(ctx context.Context, indexes bool) error {
	if err := s.Resolver.Images.FreeCache(ctx); err != nil {
		return err
	}
	return s.ImageCache.Clear(ctx, indexes)
}

// SnapshotOf returns the ID under which the store has what a reference names.
func (s *Templates) SnapshotOf(ctx context.Context, who auth.Caller, reference string) (string, error) {
	_, held, err := s.Resolver.Resolve(ctx, who, reference, Want{})
	held.Hold.Close()
	return held.Snapshot, err
}

// errOnlyJobs ends the deletion of a template that has jobs and no build, and so is not in the catalog.
var errOnlyJobs = errors.New("the template has had no build that succeeded")

// Delete removes a template, or only one build if the reference has a tag and other builds remain.
// As on E2B, a template cannot be removed while sandboxes made from it exist.
func (s *Templates) Delete(who auth.Caller, reference string) error {
	catalog := s.Resolver.Catalog
	name, err := catalog.NameToChange(who, reference)
	if err != nil {
		return err
	}
	_, err = catalog.Change(name, func(t templates.Template) (templates.Template, error) {
		if id := s.Builder.Jobs.TemplateID(name); t.ID == "" && name.Tag == "" && id != "" {
			s.Builder.ForgetTemplate(id)
			return t, errOnlyJobs
		}
		tagged, found := t.Find(name.Tag)
		if t.ID == "" || name.Tag != "" && !found {
			return t, templates.NotFound(reference)
		}
		t.Builds = slices.DeleteFunc(slices.Clone(t.Builds), func(b templates.Build) bool { return name.Tag == "" || b.ID == tagged.ID })
		if len(t.Builds) > 0 {
			return t, nil
		}
		for user := range s.Directory.Select(sandbox.Query{States: sandbox.Existing, TemplateID: t.ID}) {
			return t, fmt.Errorf("template %.200q is %w by %d running or paused sandboxes, such as %s",
				reference, templates.ErrInUse, s.Directory.CountExisting("", t.ID), user.ID)
		}
		s.Builder.ForgetTemplate(t.ID)
		return t, nil
	})
	if errors.Is(err, errOnlyJobs) {
		return nil
	}
	return err
}

// Repair replaces the damaged snapshots that can be made again: blanks, automatic templates, cached steps, and builds that are only an image.
func (s *Templates) Repair(ctx context.Context, damaged []string) error {
	r := s.Resolver
	err := r.Images.Cache.Drop(damaged)
	for _, t := range r.Catalog.List(auth.Root) {
		for _, b := range t.Builds {
			if b.Image != "" && slices.Contains(damaged, b.Snapshot) {
				err = errors.Join(err, r.Maker.Rebuild(ctx, t, b))
			}
		}
	}
	return err
}
