package imagecache

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"agentenv/internal/localrpc"
)

var platform = v1.Platform{OS: "linux", Architecture: "amd64"}

// Remote is an image in a registry.
type Remote struct {
	Reference string `json:"reference"`
	// Auth is used for this pull only and never stored.
	Auth *authn.AuthConfig `json:"auth,omitempty"`
}

func parseReference(reference string) (name.Reference, error) {
	ref, err := name.ParseReference(reference)
	if err != nil {
		return nil, localrpc.Invalid("%q is not an image reference, oci:DIR or docker-archive:FILE", reference)
	}
	return ref, nil
}

// NewRemote pairs a reference with the credentials that the caller's Docker configuration has for it.
func NewRemote(ctx context.Context, reference string) (Remote, error) {
	ref, err := parseReference(reference)
	if err != nil {
		return Remote{}, err
	}
	authenticator, err := authn.Resolve(ctx, authn.DefaultKeychain, ref.Context())
	if err != nil {
		return Remote{}, fmt.Errorf("read the Docker credentials for %s: %w", ref.Context().RegistryStr(), err)
	}
	r := Remote{Reference: reference}
	if authenticator != authn.Anonymous {
		r.Auth, err = authn.Authorization(ctx, authenticator)
	}
	return r, err
}

// Pull adds an image from a registry, fetching only the layers that the cache lacks.
func (c *Cache) Pull(ctx context.Context, r Remote) (Image, error) {
	ref, err := parseReference(r.Reference)
	if err != nil {
		return Image{}, err
	}
	image, err := c.pull(ctx, ref, r.Auth)
	if refusal, ok := errors.AsType[*transport.Error](err); ok {
		switch refusal.StatusCode {
		case http.StatusNotFound:
			return image, localrpc.NotFound("pull %s: the registry does not have it: %v", ref, err)
		case http.StatusUnauthorized, http.StatusForbidden:
			return image, localrpc.Invalid("pull %s: the registry refused access; check the name, or run docker login: %v", ref, err)
		}
	}
	if err != nil {
		return image, fmt.Errorf("pull %s: %w", ref, err)
	}
	return image, nil
}

func (c *Cache) pull(ctx context.Context, ref name.Reference, auth *authn.AuthConfig) (Image, error) {
	options := []remote.Option{remote.WithContext(ctx), remote.WithPlatform(platform)}
	if auth != nil {
		options = append(options, remote.WithAuth(authn.FromConfig(*auth)))
	}
	image, err := remote.Image(ref, options...)
	if err != nil {
		return Image{}, err
	}
	config, err := image.ConfigFile()
	if err != nil {
		return Image{}, err
	}
	layers, err := image.Layers()
	if err != nil {
		return Image{}, err
	}
	return c.add(ctx, config, func(yield func(layerSource, error) bool) {
		for _, layer := range layers {
			digest, err := layer.Digest()
			if !yield(layerSource{origin: ref.Context().Digest(digest.String()).Name(), open: layer.Uncompressed}, err) {
				return
			}
		}
	})
}
