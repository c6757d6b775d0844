package registry

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"agentenv/internal/localrpc"
)

const (
	maxManifestBytes = 4 << 20
	// MaxConfigBytes bounds an image's configuration.
	MaxConfigBytes = 8 << 20
	maxIndexDepth  = 4
	// resolveTimeout is short, since a reference that has never worked is more likely a mistake than an outage.
	resolveTimeout = 10 * time.Second
)

// Platform is what sandboxes run.
var Platform = v1.Platform{OS: "linux", Architecture: "amd64"}

var acceptManifests = http.Header{"Accept": {strings.Join([]string{
	string(types.OCIManifestSchema1), string(types.OCIImageIndex), string(types.DockerManifestSchema2), string(types.DockerManifestList),
}, ", ")}}

// Image is what a registry says of an image.
type Image struct {
	// Digest is that of the manifest that the reference names, which may be an index.
	Digest string
	Config *v1.ConfigFile
	Layers []v1.Descriptor
}

// manifest is an image's manifest, or an index.
type manifest struct {
	SchemaVersion int             `json:"schemaVersion"`
	Config        *v1.Descriptor  `json:"config"`
	Layers        []v1.Descriptor `json:"layers"`
	Manifests     []v1.Descriptor `json:"manifests"`
}

// DigestOf returns the digest of data as registries write it.
func DigestOf(data []byte) string {
	sum := sha256.Sum256(data)
	return "sha256:" + hex.EncodeToString(sum[:])
}

func parseManifest(data []byte) (m manifest, err error) {
	if err := json.Unmarshal(data, &m); err != nil {
		return m, localrpc.Invalid("its manifest is malformed: %.200v", err)
	}
	if m.SchemaVersion != 2 {
		return m, localrpc.Invalid("its manifest has schema version %d; push it again with a current tool", m.SchemaVersion)
	}
	descriptors := slices.Concat(m.Layers, m.Manifests)
	if m.Config != nil {
		if kind := m.Config.MediaType; kind != "" && !kind.IsConfig() {
			return m, localrpc.Invalid("it is not a container image, but %.100q", kind)
		}
		descriptors = append(descriptors, *m.Config)
		if m.Config.Size > MaxConfigBytes {
			return m, localrpc.Invalid("its configuration is larger than %d MiB", MaxConfigBytes>>20)
		}
	}
	if slices.ContainsFunc(descriptors, func(d v1.Descriptor) bool { return d.Digest.Algorithm != "sha256" || d.Size <= 0 }) {
		return m, localrpc.Invalid("its manifest lists something without a size or a SHA-256")
	}
	return m, nil
}

// choose returns the member of an index that runs here, and of several the one that asks least of the CPU.
func (m manifest) choose() (digest string, err error) {
	var variant string
	var others []string
	for _, d := range m.Manifests {
		switch p := d.Platform; {
		case p == nil && digest == "":
			digest = d.Digest.String()
			variant = "~" // sorts after every real variant
		case p == nil:
		case !p.Satisfies(Platform):
			others = append(others, p.String())
		case digest == "" || p.Variant < variant:
			digest = d.Digest.String()
			variant = p.Variant
		}
	}
	if digest == "" {
		return "", localrpc.Invalid("it has no image for %s, only for %.200q", Platform, strings.Join(others, ", "))
	}
	return digest, nil
}

// Resolve finds the image that a tag or a digest names.
func (c *Client) Resolve(ctx context.Context, r Repository, identifier string) (image Image, err error) {
	for range maxIndexDepth {
		data, err := c.fetch(ctx, r, request{http.MethodGet, "/manifests/" + identifier, acceptManifests}, identifier, maxManifestBytes)
		if err != nil {
			return image, err
		}
		if image.Digest == "" {
			image.Digest = DigestOf(data)
		}
		m, err := parseManifest(data)
		if err != nil {
			return image, err
		}
		if m.Config != nil {
			image.Layers = m.Layers
			image.Config, err = c.fetchConfig(ctx, r, m.Config.Digest.String())
			return image, err
		}
		if identifier, err = m.choose(); err != nil {
			return image, err
		}
	}
	return image, localrpc.Invalid("its indexes are nested too deeply")
}

func (c *Client) fetchConfig(ctx context.Context, r Repository, digest string) (*v1.ConfigFile, error) {
	data, err := c.fetch(ctx, r, request{method: http.MethodGet, path: "/blobs/" + digest}, digest, MaxConfigBytes)
	if err != nil {
		return nil, err
	}
	config, err := v1.ParseConfigFile(bytes.NewReader(data))
	if err != nil {
		return nil, localrpc.Invalid("its configuration is malformed: %.200v", err)
	}
	return config, nil
}

// fetch returns a small document, checked if its identifier is a digest.
func (c *Client) fetch(ctx context.Context, r Repository, req request, identifier string, limit int64) (data []byte, err error) {
	err = c.retry(ctx, r, min(resolveTimeout, c.config.Outage), func() error {
		return c.tryEndpoints(ctx, r, req, func(a *response) (err error) {
			data, err = io.ReadAll(io.LimitReader(a, limit+1))
			switch {
			case err != nil:
				return fmt.Errorf("read %s: %w", req.path, err)
			case int64(len(data)) > limit:
				return localrpc.Invalid("%s is larger than %d MiB", req.path, limit>>20)
			case strings.Contains(identifier, ":") && DigestOf(data) != identifier:
				return localrpc.Invalid("the content of %s has the digest %s", req.path, DigestOf(data))
			}
			return a.Close()
		})
	})
	return data, err
}
