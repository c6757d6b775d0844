package imagecache

import (
	"bytes"
	"maps"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"agentenv/internal/ids"
)

func TestABuiltImageTakesOverTheLayersOfItsBase(t *testing.T) {
	c := newCache(t)
	base, err := importLayers(t, c, layerOf(file("a", "base")))
	if err != nil {
		t.Fatal(err)
	}
	contents, err := c.Contents(t.Context(), base.ID, ids.New())
	if err != nil {
		t.Fatal(err)
	}
	first, tar := LayerOf{Image: base.ID}, make([]byte, contents.Layers[0].Size)
	if err := c.ReadLayer(t.Context(), first, tar, 0); err != nil || !bytes.Equal(tar, archive(t, layerOf(file("a", "base")))) {
		t.Fatalf("the layer is not the tar that was imported: %v", err)
	}
	if c.ReadLayer(t.Context(), LayerOf{base.ID, 1}, tar, 0) == nil || c.ReadLayer(t.Context(), first, tar, 1) == nil {
		t.Error("a read beyond the image has succeeded")
	}
	config := &v1.ConfigFile{Config: v1.Config{Entrypoint: []string{"run"}, Cmd: []string{"it"}, OnBuild: []string{"RUN true"}}}
	stream := Built(config, []LocalLayer{KnownLayer(first, contents.Layers[0].DiffID), localImage(archive(t, layerOf(file("b", "new")))).layers[0]}).Stream()
	defer stream.Close()
	built, err := c.Import(t.Context(), stream, ids.New())
	if err != nil || keepOnly(c, built.ID) != nil {
		t.Fatal(err)
	}
	if got := describe(t, treeOf(t, c, built)); !maps.Equal(got, map[string]string{"a": "base", "b": "new"}) {
		t.Errorf("without its base it has %v", got)
	}
	again, err := c.Contents(t.Context(), built.ID, ids.New())
	if err != nil || !built.Built || built.EntrypointLen != 1 || len(again.Config.OnBuild) != 1 || again.Layers[0] != contents.Layers[0] {
		t.Errorf("it is %+v: %v", again, err)
	}
}
