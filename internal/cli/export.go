package cli

import (
	"cmp"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"os"
	"slices"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/imagecache"
	"agentenv/imagecache/registry"
	"agentenv/internal/service"
)

func exportCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use: "export ID DESTINATION", Short: "Write a sandbox's files as an OCI image, and print its digest", Args: cobra.ExactArgs(2),
		Long: "Write the files of a sandbox, a snapshot or a template as an OCI image: the layers of its own image, and one with its changes.\n" +
			"DESTINATION is oci:DIR, docker-archive:FILE or a reference in a registry, for which your Docker login is used.\n" +
			"A running sandbox goes on, and a paused one stays paused. Memory, volumes and the sandbox's own variables are left out.",
		Example: "  agentenv export $ID docker-archive:best.tar --tag best:1 && docker load -i best.tar",
	}
	tag := cmd.Flags().String("tag", "", "the image's `name` in an oci: or docker-archive: destination")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ctx, api := cmd.Context(), a.api()
		to, err := openDestination(ctx, args[1], *tag)
		if err != nil {
			return err
		}
		from, err := findSource(ctx, api, args[0])
		if err != nil {
			return err
		}
		spool, err := os.MkdirTemp(to.spoolIn, ".agentenv-export-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(spool)
		image, err := receiveImage(ctx, api, from.path("/export"), spool, to.baseLayers)
		if err != nil {
			return err
		}
		digest, err := image.Digest()
		if err == nil {
			err = to.write(image)
		}
		if err == nil {
			fmt.Println(digest)
		}
		return err
	}
	return cmd
}

// exportReader reads the parts of an export. It looks one part ahead, since only that says whether a layer was whole.
type exportReader struct {
	parts *multipart.Reader
	next  *multipart.Part
	spool string
}

func (r *exportReader) advance() (err error) {
	if r.next, err = r.parts.NextPart(); err != nil {
		return fmt.Errorf("the export was cut off: %w", err)
	}
	if r.next.FormName() == httpapi.ExportError {
		reason, _ := io.ReadAll(io.LimitReader(r.next, 4<<10))
		return fmt.Errorf("the export failed: %s", plain(string(reason)))
	}
	return nil
}

func (r *exportReader) layer(name string) (v1.Layer, error) {
	if r.next.FormName() != name {
		return nil, fmt.Errorf("the server sent the part %q in place of %q", r.next.FormName(), name)
	}
	file, err := os.CreateTemp(r.spool, "")
	if err != nil {
		return nil, err
	}
	packed, _ := gzip.NewWriterLevel(file, gzip.BestSpeed) // the level is valid
	_, err = io.Copy(packed, r.next)
	if err := errors.Join(err, packed.Close(), file.Close()); err != nil {
		return nil, err
	}
	if err := r.advance(); err != nil {
		return nil, err
	}
	return tarball.LayerFromFile(file.Name(), tarball.WithMediaType(types.OCILayer))
}

func hasDiffID(layer v1.Layer, hex string) bool {
	diffID, err := layer.DiffID()
	return err == nil && diffID.Hex == hex
}

// receiveImage keeps the layers as files in spool. atHand returns an image's layers if they need not be downloaded.
func receiveImage(ctx context.Context, api *client, path, spool string, atHand func(origin string) []v1.Layer) (v1.Image, error) {
	resp, err := api.send(ctx, http.MethodGet, path, nil) //nolint:bodyclose // through the bar
	if err != nil {
		return nil, err
	}
	body := withBar(resp.Body, "Exporting", -1)
	defer body.Close()
	_, form, _ := mime.ParseMediaType(resp.Header.Get("Content-Type")) // without a boundary, the first part fails
	in := exportReader{parts: multipart.NewReader(body, form["boundary"]), spool: spool}
	var head service.Export
	if err := in.advance(); err != nil {
		return nil, err
	}
	if err := cmp.Or(json.NewDecoder(in.next).Decode(&head), in.advance()); err != nil {
		return nil, err
	}
	top, err := in.layer(httpapi.ExportTop)
	if err != nil {
		return nil, err
	}
	layers := atHand(head.Origin)
	if !slices.EqualFunc(layers, head.Base, func(have v1.Layer, want imagecache.Layer) bool { return hasDiffID(have, want.DiffID) }) {
		layers = nil
	}
	for _, want := range head.Base[len(layers):] {
		layer, err := in.layer(httpapi.ExportBase)
		if err != nil {
			return nil, err
		}
		if !hasDiffID(layer, want.DiffID) {
			return nil, fmt.Errorf("the layer %s arrived damaged", want.DiffID)
		}
		layers = append(layers, layer)
	}
	return assemble(head.Config, append(layers, top))
}

func assemble(config v1.Config, layers []v1.Layer) (v1.Image, error) {
	image, err := mutate.ConfigFile(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON), &v1.ConfigFile{
		Architecture: registry.Platform.Architecture, OS: registry.Platform.OS, Created: v1.Time{Time: time.Now().UTC()}, Config: config, RootFS: v1.RootFS{Type: "layers"},
	})
	if err != nil {
		return nil, err
	}
	var additions []mutate.Addendum
	for _, layer := range layers {
		addition := mutate.Addendum{Layer: layer}
		if kind, _ := layer.MediaType(); kind == types.DockerLayer { // the same bytes, by the name that an OCI manifest must use
			addition.MediaType = types.OCILayer
		}
		additions = append(additions, addition)
	}
	return mutate.Append(image, additions...)
}
