package build

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"

	"agentenv/imagecache"
	"agentenv/internal/auth"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/imagemirror"
	"agentenv/internal/sandbox"
	"agentenv/internal/templates"
)

// Mirrors makes mirrors that have a team's templates that are only an image, and whatever the team can pull.
type Mirrors struct {
	Images  *Images
	Catalog *templates.Catalog
	Engine  *engine.Engine
}

// MirrorOptions says for whom a mirror pulls.
type MirrorOptions struct {
	Team string
	// Logins is by registry, such as ghcr.io. The guest never sees them.
	Logins map[string]authn.AuthConfig
	// Refresh asks the registries even for tags that have been resolved before.
	Refresh bool
}

// Serve is imagemirror.Serve.
func (ms *Mirrors) Serve(l net.Listener, o MirrorOptions, report func(error)) *imagemirror.Mirror {
	return imagemirror.Serve(l, mirrored{ms, o}, report)
}

// mirrored is the imagemirror.Images of one mirror.
type mirrored struct {
	*Mirrors
	MirrorOptions
}

func (m mirrored) Open(ctx context.Context, reference string) (imagecache.Contents, func(), error) {
	image, err := m.find(ctx, reference)
	if err != nil {
		return imagecache.Contents{}, nil, err
	}
	defer image.Close()
	contents, hold, err := m.Images.Contents(ctx, image.ID())
	if err != nil {
		return contents, nil, fmt.Errorf("read %.200s: %w", reference, err)
	}
	return contents, hold.Close, nil
}

func (m mirrored) ReadLayer(ctx context.Context, of imagecache.LayerOf, p []byte, off int64) error {
	return m.Images.Service.ReadLayer(ctx, of, p, off)
}

// find returns the image that a reference names, held. As with Docker's local images, a template comes before Docker Hub.
func (m mirrored) find(ctx context.Context, reference string) (*collector.Hold, error) {
	ref, err := imagecache.ParseReference(reference)
	if err != nil {
		return nil, err
	}
	if tag, isTag := ref.(name.Tag); isTag && tag.RegistryStr() == name.DefaultRegistry {
		template := strings.TrimPrefix(tag.RepositoryStr(), "library/")
		if image, err := m.findTemplate(ctx, template+":"+tag.TagStr()); !errors.Is(err, fs.ErrNotExist) {
			return image, err
		}
		if tag.TagStr() == name.DefaultTag {
			if image, err := m.findTemplate(ctx, template); !errors.Is(err, fs.ErrNotExist) {
				return image, err
			}
		}
	}
	remote := imagecache.Remote{Reference: reference, Refresh: m.Refresh}
	for host, login := range m.Logins {
		if known, err := name.NewRegistry(host); err == nil && known.Name() == ref.Context().RegistryStr() {
			remote.Auth, remote.Refresh = &login, true
		}
	}
	_, image, err := m.Images.Add(ctx, m.Team, Source{Remote: &remote})
	return image, err
}

// findTemplate fails with fs.ErrNotExist if the team has no such template.
func (m mirrored) findTemplate(ctx context.Context, reference string) (*collector.Hold, error) {
	_, held, err := m.Catalog.Resolve(auth.Caller{Team: m.Team}, reference)
	if errors.Is(err, sandbox.ErrNotFound) {
		return nil, fs.ErrNotExist
	} else if err != nil {
		return nil, err
	}
	defer held.Hold.Close()
	if held.Image == "" {
		return nil, fmt.Errorf("the template %s is a snapshot or was built by an SDK; only one that agentenv build or agentenv pull has made is an image", reference)
	}
	// In a cluster, this fetches the build's image.
	if _, err := m.Engine.Describe(ctx, held.Snapshot); err != nil {
		return nil, fmt.Errorf("read the template %s: %v", reference, err) //nolint:errorlint // it must not pass for a missing template
	}
	return m.Engine.Holds.Hold(held.Image), nil
}
