package imagecache

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"golang.org/x/sync/errgroup"

	"agentenv/imagecache/registry"
	"agentenv/internal/localrpc"
)

// loginsDir has the login that each image was pulled with, since its reads go on needing that.
const loginsDir = "logins"

// Remote is an image in a registry.
type Remote struct {
	Reference string `json:"reference"`
	// Auth, if set, is kept for as long as the image is. Without it the host's Docker configuration applies.
	Auth *authn.AuthConfig `json:"auth,omitempty"`
	// Tenant is empty for the operator. Any other gets none of the host's logins, and a cache of its own within the one limit.
	Tenant string `json:"tenant,omitempty"`
	// Refresh asks the registry even for a tag that has been resolved before.
	Refresh bool `json:"refresh,omitempty"`
}

// NamesRegistry reports whether a reference starts with a registry, and so cannot be a template's name.
func NamesRegistry(reference string) bool {
	first, _, more := strings.Cut(reference, "/")
	return more && registry.IsHost(first)
}

// ParseReference checks a reference to an image in a registry.
func ParseReference(reference string) (name.Reference, error) {
	ref, err := name.ParseReference(reference)
	if err != nil || len(reference) > 1024 || slices.ContainsFunc(strings.Split(ref.Context().RepositoryStr(), "/"), func(part string) bool { return strings.Trim(part, ".") == "" }) {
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

// Pull adds an image from a registry under a lease. It streams only the layers that have no index yet.
func (c *Cache) Pull(ctx context.Context, r Remote, lease string) (Image, error) {
	ref, err := ParseReference(r.Reference)
	if err != nil {
		return Image{}, err
	}
	var id string
	if !r.Refresh && readDocument(c.cached.Path(tagFile(r.Tenant, ref)), &id) == nil {
		if image, err := c.lease(lease, id); err == nil {
			c.cached.Touch(tagFile(r.Tenant, ref), 0, 0, false)
			return image, nil
		}
	}
	image, err := c.pull(ctx, ref, r, lease)
	if err == nil && r.Auth != nil {
		err = writeDocument(c.loginPath(image.ID), r.Auth)
		c.dropDevice(image.ID)
	}
	if err == nil {
		err = putDocument(c.cached, tagFile(r.Tenant, ref), image.ID)
	}
	if err != nil {
		return image, fmt.Errorf("pull %s: %w", ref, err)
	}
	return image, nil
}

func (c *Cache) pull(ctx context.Context, ref name.Reference, r Remote, lease string) (Image, error) {
	repo := registry.Repository{Repository: ref.Context(), Login: r.Auth, Tenant: r.Tenant}
	found, err := c.registries.Load().Resolve(ctx, repo, ref.Identifier())
	if err == nil {
		err = checkConfig(found.Config, len(found.Layers))
	}
	if err != nil {
		return Image{}, err
	}
	index := imageIndex{Image: Image{Origin: repo.Digest(found.Digest).Name(), Tenant: r.Tenant}, Layers: make([]string, len(found.Layers))}
	g, indexing := errgroup.WithContext(ctx)
	g.SetLimit(2 * maxScans)
	for n, descriptor := range found.Layers {
		layer := newLayerSource(repo, descriptor)
		c.cached.Hold(layer.files()...)
		defer c.cached.Release(layer.files()...)
		g.Go(func() (err error) {
			if index.Layers[n], err = c.indexLayer(indexing, layer); err != nil {
				return fmt.Errorf("layer %d: %w", n+1, err)
			}
			return nil
		})
	}
	if err := g.Wait(); err != nil {
		return Image{}, err
	}
	return c.merge(ctx, c.cached, found.Config, index, lease)
}

func (c *Cache) loginPath(id string) string { return filepath.Join(c.dir, loginsDir, id) }

// repositoryOf returns where an image's spans are fetched.
func (c *Cache) repositoryOf(image Image) (repo registry.Repository, err error) {
	origin, err := name.NewDigest(image.Origin)
	if err != nil {
		return repo, fmt.Errorf("the index of image %s is damaged: %w", image.ID, err)
	}
	repo.Repository, repo.Tenant = origin.Context(), image.Tenant
	if err = readDocument(c.loginPath(image.ID), &repo.Login); errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return repo, err
}

// dropLogins deletes those of the images that have been evicted.
func (c *Cache) dropLogins() error {
	logins, err := os.ReadDir(c.loginPath(""))
	for _, login := range logins {
		if id := login.Name(); id[0] != '.' && !c.cached.Has(imageStem(id)+indexSuffix) {
			err = errors.Join(err, os.Remove(c.loginPath(id)))
		}
	}
	return err
}
