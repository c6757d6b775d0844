package build

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"

	"agentenv/imagecache"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/guest"
	"agentenv/internal/imagemirror"
	"agentenv/internal/templates"
)

// Dockerfile is a recipe that BuildKit follows. Nothing on the host reads it, or its context.
type Dockerfile struct {
	Content []byte `json:"content"`
	// Ignore, if set, takes the place of the context's .dockerignore.
	Ignore []byte `json:"ignore,omitempty"`
	// ContextHash names the upload of the context.
	ContextHash string            `json:"contextHash"`
	Args        map[string]string `json:"args,omitempty"`
	Target      string            `json:"target,omitempty"`
	// Pull resolves the tags of base images afresh.
	Pull   bool                        `json:"pull,omitempty"`
	Logins map[string]authn.AuthConfig `json:"logins,omitempty"`
	// Init is the template's.
	Init string `json:"init,omitempty"`
}

// problem says what is wrong with the request, if anything. What is wrong with the Dockerfile is for BuildKit to say.
func (d *Dockerfile) problem() string {
	switch {
	case len(d.Content) == 0:
		return "its content is empty"
	case !validHash.MatchString(d.ContextHash):
		return "contextHash must have up to 128 letters and digits"
	case badText(d.Target):
		return "its target has a NUL, or is too long"
	}
	for name, value := range d.Args {
		if name == "" || strings.Contains(name, "=") || badText(name+value) {
			return fmt.Sprintf("the build argument %.64q needs a name without '=', no NUL, and at most %d bytes", name, maxText)
		}
	}
	if err := guest.CheckInit(d.Init); err != nil {
		return err.Error()
	}
	return ""
}

func (d *Dockerfile) footprint() int {
	if d == nil {
		return 0
	}
	bytes := len(d.Content) + len(d.Ignore) + len(d.Target)
	for name, value := range d.Args {
		bytes += len(name) + len(value)
	}
	for host, login := range d.Logins {
		bytes += len(host) + len(login.Username) + len(login.Password) + len(login.IdentityToken) + len(login.RegistryToken)
	}
	return bytes
}

// options returns the arguments of docker build that the request has chosen.
func (d *Dockerfile) options(force bool) (options []string) {
	for _, name := range slices.Sorted(maps.Keys(d.Args)) {
		// Buildx takes each such value whole, commas and quotes included.
		options = append(options, "--build-arg="+name+"="+d.Args[name])
	}
	if d.Target != "" {
		options = append(options, "--target="+d.Target)
	}
	if force {
		options = append(options, "--no-cache")
	}
	return options
}

// buildDockerfile has BuildKit make an image, and makes a template of that.
func (r *run) buildDockerfile(ctx context.Context) error {
	d := r.recipe.Dockerfile
	image, hold, err := r.buildImage(ctx)
	if err != nil {
		return err
	}
	defer hold.Close()
	r.enter("finalize")
	wanted := OfImage(image, r.size(), d.Init)
	wanted.Root = wanted.Root.WithDockerDefaults()
	wanted.Built = &templates.Built{Key: templates.Hash(wanted.Image, wanted.Shape)}
	return r.finishWith(ctx, wanted.Built.Key, func() (templates.Held, error) {
		r.log.say("info", "Starting the image, to make the template of it")
		grant, err := r.awaitRoom(ctx, wanted.Load())
		if err != nil {
			return templates.Held{}, err
		}
		defer grant.Close()
		return r.builder.Maker.Make(ctx, wanted, engine.Surroundings{})
	})
}

// buildImage returns the image held. Builds of the same input take turns, so that all but the first find it in the cache.
func (r *run) buildImage(ctx context.Context) (imagecache.Image, *collector.Hold, error) {
	b, d := r.builder, r.recipe.Dockerfile
	fresh, err := b.Builders.template(ctx, r.job, r.log)
	if err != nil {
		return imagecache.Image{}, nil, err
	}
	defer fresh.Hold.Close()
	kind := templates.Hash(r.job.Team, fresh.Image, fresh.Shape, fresh.VMM)
	key := templates.Hash(kind, d.Content, d.Ignore, d.ContextHash, d.Args, d.Target)
	unlock, err := b.Steps.running.Lock(ctx, key)
	if err != nil {
		return imagecache.Image{}, nil, context.Cause(ctx)
	}
	defer unlock()
	grant, err := r.awaitRoom(ctx, fresh.Load())
	if err != nil {
		return imagecache.Image{}, nil, err
	}
	defer grant.Close()

	var last builderState
	if !r.recipe.Force {
		last = b.Steps.useBuilder(kind, key, r.job.TemplateID)
	}
	defer last.snapshot.Close()
	kit, err := b.Builders.start(ctx, r.job, fresh, last.snapshot, r.log)
	if err != nil {
		return imagecache.Image{}, nil, err
	}
	defer kit.vm.Kill()
	image, hold, err := r.runBuildKit(ctx, kit, last.image)

	// The steps that a failed build has finished are kept too. Without its cache, the next build is only slower.
	snapshot := last.snapshot
	if unchanged := err == nil && kit.resumed && last.image == image.ID; !unchanged && ctx.Err() == nil {
		var saveErr error
		if snapshot, saveErr = kit.save(ctx); saveErr != nil {
			r.log.say("warn", "The cache of this build cannot be kept: %v", saveErr)
		}
		defer snapshot.Close()
	}
	if snapshot != nil {
		step := CachedStep{Snapshot: snapshot.ID(), Team: r.job.Team, Builder: kind, Image: cmp.Or(image.ID, last.image)}
		if putErr := b.Steps.putBuilder(ctx, key, step, r.job.TemplateID); putErr != nil && ctx.Err() == nil {
			r.log.say("warn", "The cache of this build cannot be kept: %v", putErr)
		}
	}
	return image, hold, err
}

// runBuildKit builds in a builder that has made the image previous last, if that is not empty.
func (r *run) runBuildKit(ctx context.Context, kit *buildKit, previous string) (image imagecache.Image, hold *collector.Hold, err error) {
	b, d := r.builder, r.recipe.Dockerfile
	archive, err := b.Jobs.uploads.open(uploadName(r.job.TemplateID, d.ContextHash))
	if err != nil {
		return image, nil, err
	}
	defer archive.Close()
	listener, err := engine.Listen(ctx, kit.vm, imagemirror.Port)
	if err != nil {
		return image, nil, err
	}
	mirror := b.Mirrors.Serve(listener, MirrorOptions{Team: r.job.Team, Logins: d.Logins, Refresh: d.Pull}, kit.pullFailed)
	defer mirror.Close()
	r.enter("dockerfile")
	if err := kit.build(ctx, d, archive, r.recipe.Force); err != nil {
		return image, nil, err
	}
	r.enter("export")
	before, held, _ := b.Images.Contents(ctx, previous) // it may have been deleted, and then its layers are fetched again
	defer held.Close()
	result, bytes, err := kit.result(ctx, mirror, before)
	if err != nil {
		return image, nil, fmt.Errorf("read the image from the builder: %w", err)
	}
	if err := b.Admission.CheckWrite(ctx, r.job.Team, bytes); err != nil {
		return image, nil, err
	}
	r.log.say("info", "Storing the image, of which %.1f MiB is new", float64(bytes)/(1<<20))
	stream := result.Stream()
	defer stream.Close()
	return b.Images.Add(ctx, r.job.Team, Source{Stream: stream})
}
