package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sync/semaphore"

	"agentenv/internal/admission"
	"agentenv/internal/auth"
	"agentenv/internal/engine"
	"agentenv/internal/templates"
)

// maxRecipeBytes bounds the memory that the recipes of one team's unfinished builds take.
const maxRecipeBytes = 64 << 20

// ErrStarted refuses a second recipe for one job.
var ErrStarted = errors.New("has been started already")

var (
	errInterrupted = errors.New("the server stopped during the build; build again, which goes on from the last finished step")
	errCanceled    = errors.New("the build was canceled")
	errDeleted     = errors.New("the template was deleted during the build")
)

// Config is what a Builder works with.
type Config struct {
	Jobs      *Jobs
	Steps     *StepCache
	Maker     *Maker
	Images    *Images
	Builders  *Builders
	Mirrors   *Mirrors
	Admission *admission.Controller
	// DefaultSize is the size of a template that does not ask for another.
	DefaultSize templates.Size
	// Parallel is how many builds run at once.
	Parallel int
}

// Builder runs recipes. Jobs for one template with the same recipe share a run.
type Builder struct {
	Config
	workers *semaphore.Weighted
	work    sync.WaitGroup
	// runs is guarded by Jobs.mu. Its keys cover the template and the recipe.
	runs map[string]*run
}

// NewBuilder returns a builder with nothing to do.
func NewBuilder(config Config) *Builder {
	return &Builder{Config: config, workers: semaphore.NewWeighted(int64(config.Parallel)), runs: map[string]*run{}}
}

// Close ends the builds under way.
func (b *Builder) Close() {
	b.Jobs.mu.Lock()
	for _, r := range b.runs {
		r.cancel(errInterrupted)
	}
	b.Jobs.mu.Unlock()
	b.work.Wait()
}

// Reserve makes a job, which then waits for its files and its recipe. Zeros in size mean what the host, or the template that it starts from, has.
func (b *Builder) Reserve(who auth.Caller, reference string, tags []string, size templates.Size, minFreeMiB int) (Job, error) {
	name, err := b.Maker.Catalog.ParseName(who, reference)
	if err != nil {
		return Job{}, err
	}
	tags, err = templates.ParseTags(name, tags)
	if err != nil {
		return Job{}, err
	}
	if err := size.Or(b.DefaultSize).Check(); err != nil {
		return Job{}, err
	}
	if !b.Images.Kernels.Installed() {
		return Job{}, engine.ErrNotSetUp
	}
	if name.Tag != "" || len(tags) == 0 {
		tags = append(tags, cmp.Or(name.Tag, templates.DefaultTag))
	}
	t, now := b.Maker.Catalog.Owned(name).OrNew(name), time.Now().UTC()
	job := Job{
		ID: uuid.NewString(), TemplateID: t.ID, Team: t.Team, Name: cmp.Or(t.Name, t.ID), Tags: slices.Compact(slices.Sorted(slices.Values(tags))),
		Size: size, MinFreeMiB: minFreeMiB, Status: Waiting, CreatedAt: now, UpdatedAt: now,
	}
	return job, b.Jobs.add(job)
}

// Upload stores the archive of a COPY step for a job that waits.
func (b *Builder) Upload(ctx context.Context, who auth.Caller, templateID, hash string, content io.Reader, size int64) error {
	if _, err := b.Jobs.HasUpload(who, templateID, hash); err != nil {
		return err
	}
	uploads := b.Jobs.uploads
	if size > uploads.limit {
		return fmt.Errorf("the archive is %w: it has %d bytes, and builds.max_uploads_size is %d", ErrTooLarge, size, uploads.limit)
	}
	if err := b.Admission.CheckWrite(ctx, who.Team, size); err != nil {
		return err
	}
	return uploads.put(uploadName(templateID, hash), content, size, b.Jobs.neededUploads())
}

// Start gives a job its recipe, and returns at once.
func (b *Builder) Start(who auth.Caller, templateID, id string, recipe Recipe) error {
	js := b.Jobs
	js.mu.Lock()
	defer js.mu.Unlock()
	j, err := js.findLocked(who, templateID, id)
	if err != nil {
		return err
	}
	if j.Status != Waiting {
		return fmt.Errorf("build %s %w", id, ErrStarted)
	}
	if err := cmp.Or(recipe.check(), js.checkUploadsLocked(j, recipe)); err != nil {
		js.finishLocked(j, "", err)
		return err
	}
	key := templates.Hash(j.TemplateID, j.Size, j.MinFreeMiB, recipe)
	r := b.runs[key]
	if r == nil {
		if err := b.checkRoomLocked(j.Team, recipe); err != nil {
			return err
		}
	}
	j.Status, j.UpdatedAt, j.LogID = Building, time.Now().UTC(), id
	if r != nil {
		j.LogID = r.job.ID
	}
	if err := js.table.Put(id, *j); err != nil {
		j.Status, j.LogID = Waiting, ""
		return err
	}
	if r == nil {
		ctx, cancel := context.WithCancelCause(context.Background())
		r = &run{builder: b, who: who, job: *j, recipe: recipe, footprint: recipe.footprint(), log: js.logs.create(id), cancel: cancel}
		b.runs[key] = r
		b.work.Go(func() { r.end(r.build(ctx)) })
	}
	r.members = append(r.members, j)
	j.log = r.log
	return nil
}

// Cancel fails a job that has not finished. Its run goes on if other jobs share it. A job whose build is being recorded is left to finish.
func (b *Builder) Cancel(who auth.Caller, templateID, id string) error {
	js := b.Jobs
	js.mu.Lock()
	defer js.mu.Unlock()
	j, err := js.findLocked(who, templateID, id)
	if err != nil {
		return err
	}
	if j.Status == Waiting {
		js.finishLocked(j, "", errCanceled)
	}
	for key, r := range b.runs {
		if at := slices.Index(r.members, j); at >= 0 {
			r.members = slices.Delete(r.members, at, at+1)
			js.finishLocked(j, "", errCanceled)
			if len(r.members) == 0 {
				r.cancel(errCanceled)
				delete(b.runs, key)
			}
		}
	}
	return nil
}

// MaxUploadBytes is the size of the largest archive that Upload takes.
func (b *Builder) MaxUploadBytes() int64 { return b.Jobs.uploads.limit }

func (b *Builder) checkRoomLocked(team string, recipe Recipe) error {
	running, bytes := 0, recipe.footprint()
	for _, r := range b.runs {
		if r.job.Team == team {
			running++
			bytes += r.footprint
		}
	}
	if bytes > maxRecipeBytes {
		return fmt.Errorf("%w: the recipes of the team's unfinished builds have more than %d MiB", admission.ErrFull, maxRecipeBytes>>20)
	}
	if limit := b.Admission.Quota(team).Builds; limit > 0 && running >= limit {
		return fmt.Errorf("%w: you have reached the maximum number of concurrent builds for the team's quota of %d", admission.ErrFull, limit)
	}
	return nil
}

// ForgetTemplate ends a deleted template's jobs, and drops their uploads and cached steps.
func (b *Builder) ForgetTemplate(templateID string) {
	js := b.Jobs
	js.mu.Lock()
	defer js.mu.Unlock()
	js.deleteLocked(slices.DeleteFunc(slices.Collect(maps.Keys(js.byID)), func(id string) bool { return js.byID[id].TemplateID != templateID }))
	for key, r := range b.runs {
		if r.job.TemplateID == templateID {
			r.cancel(errDeleted)
			delete(b.runs, key)
		}
	}
	js.uploads.removeOf(templateID)
	if b.Steps.release(templateID, func(string, CachedStep) bool { return true }) != nil {
		slog.Warn("the cached steps of a deleted template stay until they are evicted", "template_id", templateID)
	}
}
