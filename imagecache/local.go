package imagecache

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"mime/multipart"
	"os"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"agentenv/imagecache/registry"
)

// Local is an image in the caller's files. The caller reads them and streams
// them to the cache, which has no right to open anything outside its folder.
type Local struct {
	config *v1.ConfigFile
	layers []LocalLayer // lowest first
	built  bool
}

// LocalLayer is a layer to upload, or one that the cache has.
type LocalLayer struct {
	// Open returns the uncompressed tar.
	Open  func() (io.ReadCloser, error)
	known *knownLayer
}

type knownLayer struct {
	LayerOf
	DiffID string `json:"diffID"`
}

// KnownLayer is a layer of an image that the caller holds until the import has ended.
func KnownLayer(of LayerOf, diffID string) LocalLayer {
	return LocalLayer{known: &knownLayer{of, diffID}}
}

// Built is the result of a team's build.
func Built(config *v1.ConfigFile, layers []LocalLayer) *Local {
	return &Local{config: config, layers: layers, built: true}
}

// The parts of an upload that follow its head.
const (
	partLayer = "layer"
	partKnown = "known"
	partEnd   = "end"
)

type uploadHead struct {
	v1.ConfigFile
	Built bool `json:"agentenvBuilt,omitempty"`
}

// OpenLocal opens oci:DIR or docker-archive:FILE. It returns nil for any other reference.
func OpenLocal(reference string) (*Local, error) {
	var image v1.Image
	var err error
	scheme, path, _ := strings.Cut(reference, ":")
	switch scheme {
	case "oci":
		image, err = openLayout(path)
	case "docker-archive":
		image, err = tarball.ImageFromPath(path, nil)
	default:
		return nil, nil
	}
	local := new(Local)
	var layers []v1.Layer
	if err == nil {
		local.config, err = image.ConfigFile()
	}
	if err == nil {
		layers, err = image.Layers()
	}
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", reference, err)
	}
	for _, layer := range layers {
		local.layers = append(local.layers, LocalLayer{Open: func() (io.ReadCloser, error) {
			packed := int64(maxLayerBytes) // docker save does not compress, and asking for the size would read the whole layer
			if scheme == "oci" {
				packed, _ = layer.Size() // as the manifest says
			}
			stream, err := layer.Uncompressed()
			return &bombGuard{ReadCloser: stream, packed: packed}, err
		}})
	}
	return local, nil
}

// bombGuard fails the read of a layer that unpacks to far more than its size: a decompression bomb.
type bombGuard struct {
	io.ReadCloser
	packed, size int64
}

func (g *bombGuard) Read(p []byte) (int, error) {
	n, err := g.ReadCloser.Read(p)
	g.size += int64(n)
	return n, cmp.Or(checkUnpacked(g.size, g.packed), err)
}

func openLayout(dir string) (v1.Image, error) {
	index, err := layout.ImageIndexFromPath(dir)
	if err != nil {
		return nil, err
	}
	images, err := platformImages(index, 0)
	if err != nil {
		return nil, err
	}
	if len(images) != 1 {
		return nil, fmt.Errorf("it must hold exactly one %s image, and holds %d", registry.Platform, len(images))
	}
	return slices.Collect(maps.Values(images))[0], nil
}

// platformImages finds the distinct images for our platform in an index and those nested in it.
func platformImages(index v1.ImageIndex, depth int) (map[v1.Hash]v1.Image, error) {
	if depth > 8 {
		return nil, errors.New("its indexes are nested too deeply")
	}
	ours := func(d v1.Descriptor) bool { return d.Platform == nil || d.Platform.Satisfies(registry.Platform) }
	images, err := partial.FindImages(index, ours)
	if err != nil {
		return nil, err
	}
	found := map[v1.Hash]v1.Image{}
	for _, image := range images {
		digest, err := image.Digest()
		if err != nil {
			return nil, err
		}
		found[digest] = image
	}
	nested, err := partial.FindIndexes(index, ours)
	if err != nil {
		return nil, err
	}
	for _, child := range nested {
		more, err := platformImages(child, depth+1)
		if err != nil {
			return nil, err
		}
		maps.Copy(found, more)
	}
	return found, nil
}

// RootTar is the image whose only layer is the uncompressed tar at path.
func RootTar(path string, env ...string) *Local {
	return &Local{
		config: &v1.ConfigFile{Config: v1.Config{Env: env}},
		layers: []LocalLayer{{Open: func() (io.ReadCloser, error) { return os.Open(path) }}},
	}
}

// Stream returns the image as Import takes it: a multipart body of the configuration, each layer
// and an end mark, without which a cut between parts would pass for the end. The first
// line names the boundary, so that the stream needs no header.
func (l *Local) Stream() io.ReadCloser {
	r, w := io.Pipe()
	go func() { w.CloseWithError(l.write(w)) }()
	return r
}

func (l *Local) write(w io.Writer) error {
	parts := multipart.NewWriter(w)
	if _, err := fmt.Fprintln(w, parts.Boundary()); err != nil {
		return err
	}
	part, err := parts.CreateFormField("config")
	if err != nil {
		return err
	}
	if err := json.NewEncoder(part).Encode(uploadHead{*l.config, l.built}); err != nil {
		return err
	}
	for i, layer := range l.layers {
		if err := layer.write(parts); err != nil {
			return fmt.Errorf("send layer %d: %w", i+1, err)
		}
	}
	if _, err := parts.CreateFormField(partEnd); err != nil {
		return err
	}
	return parts.Close()
}

func (l LocalLayer) write(parts *multipart.Writer) error {
	if l.known != nil {
		text, err := json.Marshal(l.known)
		return cmp.Or(err, parts.WriteField(partKnown, string(text)))
	}
	part, err := parts.CreateFormField(partLayer)
	if err != nil {
		return err
	}
	tar, err := l.Open()
	if err != nil {
		return err
	}
	_, err = io.Copy(part, tar)
	return errors.Join(err, tar.Close())
}
