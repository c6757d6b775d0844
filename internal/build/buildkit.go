package build

import (
	"bytes"
	"cmp"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"agentenv/imagecache"
	"agentenv/imagecache/registry"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/imagemirror"
)

// Paths in a builder.
const (
	workRoot     = "/var/tmp/agentenv-build"
	contentStore = "/var/lib/containerd/io.containerd.content.v1.content/blobs/sha256/"
)

//go:embed buildkit.sh
var buildKitScript string

// buildKit is a builder that runs one build. A Dockerfile may take it over, so nothing that it says is trusted.
type buildKit struct {
	vm  *engine.VM
	log *buildLog
	// dir has the build's files.
	dir string
	// resumed says that it has the cache of an earlier build, of which it keeps keepBytes.
	resumed   bool
	keepBytes int64
	// pullError is the latest reason why the mirror could not give it an image.
	pullError atomic.Pointer[error]
}

func (k *buildKit) pullFailed(err error) { k.pullError.Store(&err) }

// run runs an action of buildkit.sh, and reports whether that has succeeded.
func (k *buildKit) run(ctx context.Context, output *lines, args ...string) (succeeded bool, err error) {
	err = k.vm.CallUnbounded(ctx, func(ctx context.Context, agent *guest.Client) error {
		command := envd.Command{Cmd: "/bin/bash", Args: slices.Concat([]string{"-c", buildKitScript, "buildkit.sh", k.dir}, args)}
		end, err := agent.Processes().Run(ctx, command, "root", output, output)
		succeeded = end.ExitCode == 0
		return err
	})
	output.flush()
	return succeeded, err
}

// script is run for an action whose output matters only if it fails.
func (k *buildKit) script(ctx context.Context, args ...string) error {
	var output lines
	succeeded, err := k.run(ctx, &output, args...)
	if err == nil && !succeeded {
		return fmt.Errorf("the builder has failed to %s: %s", args[0], output.end())
	}
	return err
}

func (k *buildKit) build(ctx context.Context, d *Dockerfile, archive io.Reader, force bool) error {
	beside := path.Base(k.dir) + ".file/Dockerfile"
	files := map[string]io.Reader{"context.tar": archive, "policy.json": bytes.NewReader(imagemirror.SourcePolicy()), beside: bytes.NewReader(d.Content)}
	if d.Ignore != nil {
		// BuildKit would take an empty file for none.
		files[beside+".dockerignore"] = io.MultiReader(bytes.NewReader(d.Ignore), strings.NewReader("\n"))
	}
	for name, content := range files {
		upload := func(ctx context.Context, agent *guest.Client) error {
			return agent.Processes().Upload(ctx, k.dir+"/"+name, content)
		}
		if err := k.vm.CallUnbounded(ctx, upload); err != nil {
			return fmt.Errorf("send the context to the builder: %w", err)
		}
	}
	output := &lines{log: k.log, edit: imagemirror.OriginalNames}
	succeeded, err := k.run(ctx, output, append([]string{"build"}, d.options(force)...)...)
	if err != nil || succeeded {
		return err
	}
	failure := explainFailure(imagemirror.OriginalNames(strings.TrimSpace(string(output.tail))))
	if cause := k.pullError.Load(); cause != nil {
		return fmt.Errorf("%w\n%w", *cause, failure)
	}
	return failure
}

// failedStep matches BuildKit's summary of a step that has failed: its title, and the end of its output.
var failedStep = regexp.MustCompile(`(?ms)^------\n > ([^\n]*):\n(.*?)^------$`)

// explainFailure takes the end of BuildKit's output.
func explainFailure(output string) error {
	start := strings.LastIndex("\n"+output, "\nERROR: ")
	if start < 0 { // it was killed, or never ran
		return fmt.Errorf("the build has failed:\n%s", lastOf(output))
	}
	reason := strings.TrimPrefix(strings.TrimPrefix(output[start:], "ERROR: "), "failed to solve: ")
	steps := failedStep.FindAllStringSubmatch(output[:start], -1)
	if len(steps) == 0 {
		return errors.New(reason)
	}
	step := steps[len(steps)-1]
	return errors.New(strings.TrimSpace(fmt.Sprintf("step %.500s: %.2000s\n%s", step[1], reason, lastOf(step[2]))))
}

// result returns the image that has been built, for an import, and how much of it the image cache lacks.
func (k *buildKit) result(ctx context.Context, mirror *imagemirror.Mirror, previous imagecache.Contents) (_ *imagecache.Local, bytes int64, err error) {
	var metadata struct {
		Digest v1.Hash `json:"containerimage.digest"`
	}
	var manifest v1.Manifest
	var config v1.ConfigFile
	if err := k.readJSON(ctx, k.dir+"/result.json", &metadata); err != nil {
		return nil, 0, err
	}
	if err := k.readJSON(ctx, contentStore+metadata.Digest.Hex, &manifest); err != nil {
		return nil, 0, err
	}
	if err := k.readJSON(ctx, contentStore+manifest.Config.Digest.Hex, &config); err != nil {
		return nil, 0, err
	}
	var layers []imagecache.LocalLayer
	for _, layer := range manifest.Layers {
		digest := layer.Digest
		if of, found := mirror.KnownLayer(digest); found {
			layers = append(layers, imagecache.KnownLayer(of, digest.Hex))
			continue
		}
		if n := slices.IndexFunc(previous.Layers, func(l imagecache.Layer) bool { return l.DiffID == digest.Hex }); n >= 0 {
			layers = append(layers, imagecache.KnownLayer(imagecache.LayerOf{Image: previous.Image.ID, N: n}, digest.Hex))
			continue
		}
		bytes += layer.Size
		if layer.Size < 0 || layer.Size > 2*k.keepBytes || bytes > 2*k.keepBytes {
			return nil, 0, errors.New("its layers are larger than the builder's disk")
		}
		layers = append(layers, imagecache.LocalLayer{Open: func() (io.ReadCloser, error) { return k.open(ctx, contentStore+digest.Hex, layer.Size) }})
	}
	return imagecache.Built(&config, layers), bytes, nil
}

// open returns up to limit bytes of a file.
func (k *buildKit) open(ctx context.Context, name string, limit int64) (io.ReadCloser, error) {
	var file io.ReadCloser
	err := k.vm.CallUnbounded(ctx, func(ctx context.Context, agent *guest.Client) (err error) {
		file, err = agent.Processes().Download(ctx, name)
		return err
	})
	return struct {
		io.Reader
		io.Closer
	}{io.LimitReader(file, limit), file}, err
}

func (k *buildKit) readJSON(ctx context.Context, name string, into any) error {
	file, err := k.open(ctx, name, registry.MaxConfigBytes)
	if err != nil {
		return err
	}
	return cmp.Or(json.NewDecoder(file).Decode(into), file.Close())
}

// save brings the cache within its limit, and returns a snapshot of the builder, held.
func (k *buildKit) save(ctx context.Context) (*collector.Hold, error) {
	if err := k.script(ctx, "tidy", strconv.FormatInt(k.keepBytes, 10)); err != nil {
		return nil, err
	}
	return k.vm.Save(ctx, false)
}
