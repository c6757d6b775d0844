package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

// destination is where an exported image goes.
type destination struct {
	// spoolIn is the folder for temporary files, or empty for the usual one.
	spoolIn string
	// baseLayers returns the layers of an image if the destination has them already.
	baseLayers func(origin string) []v1.Layer
	write      func(v1.Image) error
}

// openDestination refuses what it can before the export begins.
func openDestination(ctx context.Context, reference, tag string) (destination, error) {
	scheme, path, _ := strings.Cut(reference, ":")
	if scheme != "oci" && scheme != "docker-archive" {
		if tag != "" {
			return destination{}, errors.New("--tag is for oci: and docker-archive:, since a reference has its own")
		}
		return inRegistry(ctx, reference)
	}
	named, err := name.NewTag(cmp.Or(tag, "agentenv-export:latest"))
	if err != nil {
		return destination{}, fmt.Errorf("--tag: %w", err)
	}
	if path == "" {
		return destination{}, fmt.Errorf("%s: needs a path after it", scheme)
	}
	path = filepath.Clean(path)
	if entries, err := os.ReadDir(path); !errors.Is(err, fs.ErrNotExist) && (err != nil || scheme != "oci" || len(entries) > 0) {
		return destination{}, fmt.Errorf("%s exists already, and an export replaces nothing", path)
	}
	return destination{spoolIn: filepath.Dir(path), baseLayers: func(string) []v1.Layer { return nil }, write: func(image v1.Image) error {
		return createWhole(path, func(draft string) error {
			if scheme == "oci" {
				return writeLayout(draft, named, image)
			}
			return tarball.WriteToFile(draft, named, image)
		})
	}}, nil
}

// createWhole has a file or folder made under another name first, so that a failure leaves no part of it.
func createWhole(path string, create func(draft string) error) error {
	drafts, err := os.MkdirTemp(filepath.Dir(path), ".agentenv-export-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(drafts)
	draft := filepath.Join(drafts, "image")
	if err := create(draft); err != nil {
		return err
	}
	return syscall.Rename(draft, path) // unlike os.Rename, it takes the place of an empty folder
}

func writeLayout(dir string, tag name.Tag, image v1.Image) error {
	folder, err := layout.Write(dir, empty.Index)
	if err != nil {
		return err
	}
	// Most tools read the first of these, and Docker reads the second.
	return folder.AppendImage(image, layout.WithAnnotations(map[string]string{"org.opencontainers.image.ref.name": tag.TagStr(), "io.containerd.image.name": tag.String()}))
}

func inRegistry(ctx context.Context, reference string) (destination, error) {
	// A bare word is more likely a folder that lacks its oci: than a wish to publish on Docker Hub.
	tag, err := name.NewTag(reference, name.WithDefaultRegistry(""))
	if err != nil || tag.RegistryStr() == "" || strings.HasPrefix(reference, ".") {
		return destination{}, fmt.Errorf("the destination must be oci:DIR, docker-archive:FILE or REGISTRY/NAME:TAG, not %q", reference)
	}
	options := []remote.Option{remote.WithContext(ctx), remote.WithAuthFromKeychain(authn.DefaultKeychain)}
	return destination{
		baseLayers: func(origin string) []v1.Layer {
			base, err := name.NewDigest(origin)
			if err != nil || base.RegistryStr() != tag.RegistryStr() {
				return nil
			}
			image, err := remote.Image(base, options...)
			if err != nil { // this user may not read it, and the server has it anyway
				return nil
			}
			layers, _ := image.Layers()
			return layers
		},
		write: func(image v1.Image) error { return remote.Write(tag, image, options...) },
	}, nil
}
