package imagemirror

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"agentenv/imagecache"
	"agentenv/imagecache/registry"
)

var hex = strings.Repeat("ab", 32)

// convert applies the source policy as BuildKit does: until no rule matches.
func convert(t *testing.T, identifier string) string {
	var policy struct {
		Rules []struct{ Selector, Updates struct{ Identifier string } }
	}
	if err := json.Unmarshal(SourcePolicy(), &policy); err != nil {
		t.Fatal(err)
	}
	for range 2 {
		for _, rule := range policy.Rules {
			identifier = regexp.MustCompile(rule.Selector.Identifier).ReplaceAllString(identifier, rule.Updates.Identifier)
		}
	}
	return identifier
}

func TestThePolicyAndTheMirrorAgreeOnNames(t *testing.T) {
	for given, original := range map[string]string{
		"docker.io/library/python:3.13-slim": "", "ghcr.io/a/b__c/d:V_1": "", "localhost:5000/a:latest": "", "127.0.0.1:12/a:1": "",
		"quay.io/a@sha256:" + hex: "", "host.test:8/a:1@sha256:" + hex: "host.test:8/a@sha256:" + hex,
	} {
		mirrored, err := Reference(given)
		if converted := convert(t, "docker-image://"+given); err != nil || converted != "docker-image://"+mirrored {
			t.Errorf("%s is %s (%v), but the policy makes it %s", given, mirrored, err, converted)
		}
		repository, tag, _ := strings.Cut(strings.TrimPrefix(mirrored, prefix), ":")
		if back := originalReference(repository, tag); back != given && back != original {
			t.Errorf("%s comes back as %s", given, back)
		}
		if shown := OriginalNames("FROM " + mirrored); !strings.HasPrefix(shown, "FROM "+given[:strings.Index(given, "/")+2]) {
			t.Errorf("%s is shown as %s", given, shown)
		}
	}
}

type oneImage struct {
	layer string
	held  atomic.Int32
}

func (o *oneImage) Open(_ context.Context, reference string) (imagecache.Contents, func(), error) {
	if reference != "docker.io/library/app:1" {
		return imagecache.Contents{}, nil, errors.New("nobody has " + reference)
	}
	o.held.Add(1)
	layer := imagecache.Layer{DiffID: strings.TrimPrefix(registry.DigestOf([]byte(o.layer)), "sha256:"), Size: int64(len(o.layer))}
	return imagecache.Contents{Layers: []imagecache.Layer{layer}}, func() { o.held.Add(-1) }, nil
}

func (o *oneImage) ReadLayer(_ context.Context, _ imagecache.LayerOf, p []byte, off int64) error {
	_, err := strings.NewReader(o.layer).ReadAt(p, off)
	return err
}

func TestARegistryClientPullsOnlyWhatItHasNamed(t *testing.T) {
	l, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	images := &oneImage{layer: strings.Repeat("0123456", readSize/3)}
	mirror := Serve(l, images, func(error) {})
	repository, _ := name.NewRepository(l.Addr().String() + "/docker.io/library/app")
	read := func() (string, error) {
		layer, err := remote.Layer(repository.Digest(registry.DigestOf([]byte(images.layer))))
		if err != nil {
			return "", err
		}
		blob, err := layer.Compressed()
		if err != nil {
			return "", err
		}
		defer blob.Close()
		content, err := io.ReadAll(blob)
		return string(content), err
	}
	if _, err := read(); err == nil {
		t.Error("a layer is served by its digest alone")
	}
	if _, err := remote.Image(repository.Tag("2")); err == nil || !strings.Contains(err.Error(), "nobody has") {
		t.Errorf("a missing image gives %v", err)
	}
	image, err := remote.Image(repository.Tag("1"))
	if err != nil {
		t.Fatal(err)
	}
	if content, err := read(); err != nil || content != images.layer {
		t.Errorf("the layer has %d bytes: %v", len(content), err)
	}
	if remote.Write(repository.Tag("2"), image) == nil || remote.Delete(repository.Tag("1")) == nil {
		t.Error("the mirror can be written to")
	}
	if mirror.Close(); images.held.Load() != 0 {
		t.Errorf("%d images are still held", images.held.Load())
	}
}
