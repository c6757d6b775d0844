package imagecache

import (
	"context"
	"io"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"agentenv/internal/localrpc"
)

// Contents is an image as Docker needs it: its whole configuration, and its layers as uncompressed tars.
type Contents struct {
	Image  Image     `json:"image"`
	Config v1.Config `json:"config"`
	Layers []Layer   `json:"layers"`
}

// Layer is an uncompressed tar.
type Layer struct {
	// DiffID is its SHA-256 in hex.
	DiffID string `json:"diffID"`
	Size   int64  `json:"size"`
}

// LayerOf names a layer by its place in an image.
type LayerOf struct {
	Image string `json:"image"`
	N     int    `json:"n"`
}

// diffIDs returns the digests of the layers, or false if one has never been read whole.
func (index imageIndex) diffIDs() ([]string, bool) {
	if index.Image.Origin == "" {
		return index.Layers, true
	}
	return index.DiffIDs, len(index.DiffIDs) == len(index.Layers) && !slices.Contains(index.DiffIDs, "")
}

// config returns the image's configuration. Of an image from the first release, only the defaults were kept.
func (index imageIndex) config() v1.Config {
	if index.Config != nil {
		return *index.Config
	}
	image := index.Image
	return v1.Config{Env: image.Env, User: image.User, WorkingDir: image.WorkingDir, Cmd: image.Command, Healthcheck: image.Healthcheck}
}

// contents leases an image. If its index lacks what Docker needs, the lease is for the same image, indexed anew from its registry.
func (p *puller) contents(ctx context.Context, id, lease string) (Contents, error) {
	image, err := p.holds.lease(lease, id)
	if err != nil {
		return Contents{}, err
	}
	index, err := readIndex(p.holds.folders.of(id), id)
	if _, known := index.diffIDs(); err == nil && !known {
		if image, err = p.fetchWhole(ctx, image, lease); err == nil {
			index, err = readIndex(p.cached, image.ID)
		}
	}
	if err != nil {
		return Contents{}, err
	}
	layers, err := p.devices.layersOf(index)
	return Contents{Image: image, Config: index.config(), Layers: layers}, err
}

func (p *puller) fetchWhole(ctx context.Context, image Image, lease string) (Image, error) {
	repo, err := p.logins.repositoryOf(image)
	if err != nil {
		return Image{}, err
	}
	ref, err := ParseReference(image.Origin)
	if err != nil {
		return Image{}, err
	}
	whole, err := p.fetch(ctx, ref, Remote{Auth: repo.Login, Tenant: image.Tenant, ignoreTOC: true}, lease)
	if err != nil {
		return Image{}, err
	}
	return whole, p.remember(whole.ID, tagFile(image.Tenant, ref), repo.Login)
}

func (ds *devices) layersOf(index imageIndex) (layers []Layer, err error) {
	d, err := ds.get(index.Image.ID)
	if err != nil {
		return nil, err
	}
	diffIDs, _ := index.diffIDs()
	for n, diffID := range diffIDs {
		layers = append(layers, Layer{diffID, d.layers[n].size()})
	}
	return layers, nil
}

// openLayer returns a layer's tar.
func (ds *devices) openLayer(ctx context.Context, of LayerOf) (*io.SectionReader, error) {
	d, err := ds.get(of.Image)
	if err != nil {
		return nil, err
	}
	if of.N < 0 || of.N >= len(d.layers) {
		return nil, localrpc.NotFound("image %s has no layer %d", of.Image, of.N+1)
	}
	layer := d.layers[of.N]
	return io.NewSectionReader(ReaderAt(func(p []byte, off int64) error { return layer.readAt(ctx, p, off) }), 0, layer.size()), nil
}

// ReaderAt makes an io.ReaderAt of a function that fills its buffer or fails.
type ReaderAt func(p []byte, off int64) error

// ReadAt implements io.ReaderAt.
func (read ReaderAt) ReadAt(p []byte, off int64) (int, error) {
	if err := read(p, off); err != nil {
		return 0, err
	}
	return len(p), nil
}
