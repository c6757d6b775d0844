package templates

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"syscall"

	"agentenv/imagecache"
	"agentenv/internal/auth"
	"agentenv/internal/guest"
	"agentenv/internal/sandbox"
)

// buildOf is the start of a build that is only an image.
func buildOf(image imagecache.Image, size Size) Build {
	return Build{Image: image.ID, Shape: size.shape(guest.Root{Env: image.Env, User: image.User, WorkingDir: image.WorkingDir})}
}

// Source is an image in a registry, or else the stream of a local one.
type Source struct {
	Remote *imagecache.Remote
	Stream io.Reader
}

// holdImage adds an image to the cache. The caller must release it.
func (c *Catalog) holdImage(ctx context.Context, team string, source Source) (imagecache.Image, error) {
	if !c.launcher.Installed() {
		return imagecache.Image{}, sandbox.ErrNotSetUp
	}
	if source.Remote == nil {
		return c.collector.AddImage(func(lease string) (imagecache.Image, error) {
			return c.launcher.Images.Import(ctx, source.Stream, lease)
		})
	}
	ref, err := imagecache.ParseReference(source.Remote.Reference)
	if err != nil {
		return imagecache.Image{}, err
	}
	remote := *source.Remote
	if remote.Tenant = team; team == auth.DefaultTeam || team == auth.SharedTeam {
		remote.Tenant = ""
	}
	pull := func(lease string) (imagecache.Image, error) {
		return c.launcher.Images.Pull(ctx, remote, lease)
	}
	image, err := c.collector.AddImage(pull)
	// Idle templates keep their images' indexes from eviction.
	if errors.Is(err, syscall.ENOSPC) && c.DropAutomatic(ctx) == nil {
		image, err = c.collector.AddImage(pull)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return image, fmt.Errorf("image %.200q was %w: %w", source.Remote.Reference, sandbox.ErrNotFound, err)
	} else if err != nil {
		return image, err
	}
	// The tag may have moved.
	if err := c.automatic.drop(func(a *Automatic) bool { return a.Team == team && a.Source == ref.Name() && a.Image != image.ID }); err != nil {
		c.collector.Release(image.ID)
		return image, err
	}
	return image, nil
}

// Pull makes a template of an image. Zeros in size mean the host's defaults. A failure leaves any old build in place.
func (c *Catalog) Pull(ctx context.Context, reference string, source Source, size Size) (t Template, err error) {
	name, err := c.parseName(auth.Root, reference)
	if size = size.or(c.Defaults); err == nil {
		err = size.Check()
	}
	if err != nil {
		return t, err
	}
	image, err := c.holdImage(ctx, name.Team, source)
	if err != nil {
		return t, err
	}
	defer c.collector.Release(image.ID)
	err = c.fromImage(ctx, buildOf(image, size), func(build Build) (err error) {
		t, err = c.add(ctx, name, build)
		return err
	})
	return t, err
}

// Prefetch does ahead of need what the first create from an image's reference would.
func (c *Catalog) Prefetch(ctx context.Context, remote imagecache.Remote, size Size) error {
	if err := size.or(c.Defaults).Check(); err != nil {
		return err
	}
	image, err := c.holdImage(ctx, auth.DefaultTeam, Source{Remote: &remote})
	if err != nil {
		return err
	}
	defer c.collector.Release(image.ID)
	_, build, err := c.holdOfImage(ctx, auth.DefaultTeam, remote.Reference, size)
	if err == nil {
		c.collector.Release(build.Snapshot)
	}
	return err
}

// Pin keeps in the cache all of the image that a reference names, or that a sandbox or a template has.
func (c *Catalog) Pin(ctx context.Context, target imagecache.Remote) (pin imagecache.Pin, err error) {
	pin.Name = target.Reference
	if s, missing := c.sandboxes.Get(pin.Name); missing == nil {
		pin.Image, err = c.launcher.ImageOf(ctx, s.Slot, s.Snapshot)
		c.collector.Hold(pin.Image)
	} else if imagecache.NamesRegistry(pin.Name) {
		var image imagecache.Image
		image, err = c.holdImage(ctx, auth.DefaultTeam, Source{Remote: &target})
		pin.Image = image.ID
	} else if _, build, missing := c.hold(auth.Root, pin.Name); missing != nil {
		err = missing
	} else {
		defer c.collector.Release(build.Snapshot)
		pin.Image, err = c.launcher.ImageOf(ctx, "", build.Snapshot)
		c.collector.Hold(pin.Image)
	}
	if err != nil {
		return pin, err
	}
	defer c.collector.Release(pin.Image)
	return c.launcher.Images.Pin(ctx, pin)
}
