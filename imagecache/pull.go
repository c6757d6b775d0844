package imagecache

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"golang.org/x/sync/errgroup"

	"agentenv/imagecache/bounded"
	"agentenv/imagecache/registry"
	"agentenv/internal/localrpc"
)

// Remote is an image in a registry.
type Remote struct {
	Reference string `json:"reference"`
	// Auth, if set, is kept for as long as the image is. Without it the host's Docker configuration applies.
	Auth *authn.AuthConfig `json:"auth,omitempty"`
	// Tenant is empty for the operator. Any other gets none of the host's logins, and a cache of its own within the one limit.
	Tenant string `json:"tenant,omitempty"`
	// Refresh asks the registry even for a tag that has been resolved before.
	Refresh bool `json:"refresh,omitempty"`

	// ignoreTOC streams eStargz layers too.
	ignoreTOC bool
}

// NamesRegistry reports whether a reference starts with a registry, and so cannot be a template's name.
func NamesRegistry(reference string) bool {
	first, _, more := strings.Cut(reference, "/")
	return more && registry.IsHost(first)
}

// ParseReference checks a reference to an image in a registry.
func ParseReference(reference string) (name.Reference, error) {
	ref, err := name.ParseReference(reference)
	onlyDots := func(part string) bool { return strings.Trim(part, ".") == "" }
	if err != nil || len(reference) > 1024 || slices.ContainsFunc(strings.Split(ref.Context().RepositoryStr(), "/"), onlyDots) {
		return nil, localrpc.Invalid("%.200q is not an image reference such as registry.example/repository:tag", reference)
	}
	return ref, nil
}

func hashOf(parts ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\n")))
	return hex.EncodeToString(sum[:])
}

// tagFile has the ID of the image that a reference was last resolved to.
func tagFile(tenant string, ref name.Reference) string {
	return tagsDir + "/" + hashOf(tenant, ref.Name())
}

// puller adds images from registries.
type puller struct {
	cached   *bounded.Folder
	logins   logins
	indexer  *layerIndexer
	merger   *merger
	holds    *holds
	devices  *devices
	settings *settings
}

func (p *puller) pull(ctx context.Context, r Remote, lease string) (Image, error) {
	ref, err := ParseReference(r.Reference)
	if err != nil {
		return Image{}, err
	}
	tag := tagFile(r.Tenant, ref)
	var id string
	if !r.Refresh && readDocument(p.cached.Path(tag), &id) == nil {
		if image, err := p.holds.lease(lease, id); err == nil {
			p.cached.Touch(tag, 0, 0, false)
			return image, nil
		}
	}
	image, err := p.fetch(ctx, ref, r, lease)
	if err == nil {
		err = p.remember(image.ID, tag, r.Auth)
	}
	if err != nil {
		return image, fmt.Errorf("pull %s: %w", ref, err)
	}
	return image, nil
}

// remember stores the login that an image was pulled with, if any, and points the tag file at the image.
func (p *puller) remember(id, tag string, login *authn.AuthConfig) error {
	if login != nil {
		err := writeDocument(p.logins.path(id), login)
		p.devices.drop(id) // an open device has the previous login
		if err != nil {
			return err
		}
	}
	return putDocument(p.cached, tag, id)
}

// fetch resolves a reference in its registry, indexes the layers and merges them.
func (p *puller) fetch(ctx context.Context, ref name.Reference, r Remote, lease string) (Image, error) {
	repo := registry.Repository{Repository: ref.Context(), Login: r.Auth, Tenant: r.Tenant}
	found, err := p.settings.registries().Resolve(ctx, repo, ref.Identifier())
	if err != nil {
		return Image{}, err
	}
	if err := checkConfig(found.Config, len(found.Layers)); err != nil {
		return Image{}, err
	}
	index := imageIndex{Image: Image{Origin: repo.Digest(found.Digest).Name(), Tenant: r.Tenant}, Layers: make([]string, len(found.Layers))}
	g, indexing := errgroup.WithContext(ctx)
	g.SetLimit(2 * maxScans)
	for n, descriptor := range found.Layers {
		if r.ignoreTOC {
			descriptor.Annotations = nil
		}
		layer := newLayerSource(repo, descriptor)
		p.cached.Hold(layer.files()...)
		defer p.cached.Release(layer.files()...)
		g.Go(func() (err error) {
			if index.Layers[n], err = p.indexer.index(indexing, layer); err != nil {
				return fmt.Errorf("layer %d: %w", n+1, err)
			}
			return nil
		})
	}
	if err := g.Wait(); err != nil {
		return Image{}, err
	}
	return p.merger.merge(ctx, p.cached, found.Config, index, lease)
}
