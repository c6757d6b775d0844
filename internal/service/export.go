package service

import (
	"context"
	"errors"
	"fmt"
	"io"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"agentenv/imagecache"
	"agentenv/internal/build"
	"agentenv/internal/collector"
)

// Export is a guest's files as an OCI image: the layers of its own image, and one more on top.
type Export struct {
	Config v1.Config `json:"config"`
	// Origin is the repository and digest of the image below, if that is from a registry.
	Origin string             `json:"origin,omitempty"`
	Base   []imagecache.Layer `json:"base"`

	images build.ImageService
	image  string
	hold   *collector.Hold
	top    io.ReadCloser
	room   int64
}

// Export leaves out the sandbox's own variables, which often are credentials. The caller closes files once it has read the top layer.
func (i *Inspector) Export(ctx context.Context, files *Files) (*Export, error) {
	contents, hold, err := i.Resolver.Images.Contents(ctx, files.Image)
	if err != nil {
		return nil, err
	}
	e := &Export{
		Config: contents.Config, Origin: contents.Image.Origin, Base: contents.Layers, images: i.Resolver.Images.Service, image: contents.Image.ID, hold: hold,
		room: 2 * int64(files.Shape.DiskMiB) << 20,
	}
	root := files.Shape.Root
	e.Config.Env, e.Config.User, e.Config.WorkingDir = root.Env, root.User, root.WorkingDir
	for _, layer := range e.Base { // a renamed folder brings its files along
		e.room += layer.Size
	}
	if e.top, err = files.Agent.Layer(ctx); err != nil {
		hold.Close()
		return nil, err
	}
	return e, nil
}

// WriteTop writes the guest's own layer, which the host does not parse.
func (e *Export) WriteTop(w io.Writer) error {
	_, err := io.CopyN(w, e.top, e.room)
	if err == nil {
		return fmt.Errorf("its changes take more than %d MiB, the size of its image and twice that of its disk; holes in files count too", e.room>>20)
	} else if errors.Is(err, io.EOF) {
		return nil
	}
	return fmt.Errorf("read the guest's files: %w", err)
}

// WriteBase writes layer n of Base.
func (e *Export) WriteBase(ctx context.Context, w io.Writer, n int) error {
	layer := imagecache.ReaderAt(func(p []byte, off int64) error {
		return e.images.ReadLayer(ctx, imagecache.LayerOf{Image: e.image, N: n}, p, off)
	})
	_, err := io.CopyBuffer(w, io.NewSectionReader(layer, 0, e.Base[n].Size), make([]byte, 1<<20))
	return err
}

// Close must be called.
func (e *Export) Close() {
	_ = e.top.Close()
	e.hold.Close()
}
