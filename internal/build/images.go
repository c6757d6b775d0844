package build

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"syscall"

	"agentenv/imagecache"
	"agentenv/internal/auth"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/sandbox"
	"agentenv/internal/templates"
)

// ImageService is the part of the image service's client that builds use.
type ImageService interface {
	engine.Importer
	Pull(ctx context.Context, r imagecache.Remote, lease string) (imagecache.Image, error)
	Contents(ctx context.Context, id, lease string) (imagecache.Contents, error)
	ReadLayer(ctx context.Context, of imagecache.LayerOf, p []byte, off int64) error
}

// Source is an image in a registry, or else the stream of a local one.
type Source struct {
	Remote *imagecache.Remote
	Stream io.Reader
}

// Images brings the images that builds start from into the image cache.
type Images struct {
	Service   ImageService
	Kernels   *engine.Kernels
	Cache     *Cache
	Collector *collector.Collector
}

// Add returns an image, held.
func (i *Images) Add(ctx context.Context, team string, source Source) (imagecache.Image, *collector.Hold, error) {
	if !i.Kernels.Installed() {
		return imagecache.Image{}, nil, engine.ErrNotSetUp
	}
	if source.Remote != nil {
		return i.pull(ctx, team, *source.Remote)
	}
	return i.Collector.Holds.AddImage(func(lease string) (imagecache.Image, error) { return i.Service.Import(ctx, source.Stream, lease) })
}

// Contents returns what Docker needs of an image, and a hold on the image that has it.
func (i *Images) Contents(ctx context.Context, id string) (contents imagecache.Contents, hold *collector.Hold, err error) {
	_, hold, err = i.Collector.Holds.AddImage(func(lease string) (_ imagecache.Image, err error) {
		contents, err = i.Service.Contents(ctx, id, lease)
		return contents.Image, err
	})
	return contents, hold, err
}

func (i *Images) pull(ctx context.Context, team string, remote imagecache.Remote) (imagecache.Image, *collector.Hold, error) {
	ref, err := imagecache.ParseReference(remote.Reference)
	if err != nil {
		return imagecache.Image{}, nil, err
	}
	remote.Tenant = i.Cache.Catalog.Teams.Tenant(team)
	if team == auth.DefaultTeam || team == auth.SharedTeam { // these use the host's own logins
		remote.Tenant = ""
	}
	pull := func(lease string) (imagecache.Image, error) { return i.Service.Pull(ctx, remote, lease) }
	image, hold, err := i.Collector.Holds.AddImage(pull)
	// Idle templates keep their images' indexes in the cache, so dropping them may make room.
	if errors.Is(err, syscall.ENOSPC) && i.FreeCache(ctx) == nil {
		image, hold, err = i.Collector.Holds.AddImage(pull)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return image, nil, fmt.Errorf("image %.200q was %w: %w", remote.Reference, sandbox.ErrNotFound, err)
	}
	if err != nil {
		return image, nil, err
	}
	// If the tag has moved, the automatic templates of its old image are out of date.
	outdated := func(a templates.Automatic) bool {
		return a.Team == team && a.Source == ref.Name() && a.Image != image.ID
	}
	if err := i.Cache.Automatics.Drop(outdated); err != nil {
		hold.Close()
		return image, nil, err
	}
	return image, hold, nil
}

// FreeCache deletes the cached steps of builds, and the automatic templates that no sandbox or snapshot uses.
func (i *Images) FreeCache(ctx context.Context) error {
	if err := i.Cache.dropUnused(ctx); err != nil {
		return err
	}
	return i.Collector.Collect(ctx)
}
