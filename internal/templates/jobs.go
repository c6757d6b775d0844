package templates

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

	"agentenv/internal/auth"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
)

// The statuses of a Job.
const (
	Waiting  = "waiting"
	Building = "building"
	Ready    = "ready"
	Failed   = "error"
)

const (
	maxUnfinished = 1024 // of one team
	// Of the finished jobs this many are remembered, and this many with their logs.
	maxFinished, maxLogs = 4096, 64
	// UploadTime is how long a job waits for its files and its recipe.
	UploadTime = 2 * time.Hour
)

// ErrStarted refuses a second recipe for one job.
var ErrStarted = errors.New("has been started already")

// BuildConfig is the settings of a Builder.
type BuildConfig struct {
	UploadsDir             string
	UploadBytes, StepBytes int64
	Parallel               int
	Timeout                time.Duration
}

// Job is a request for a build. Its ID becomes the build's.
type Job struct {
	ID         string   `json:"id"`
	TemplateID string   `json:"templateID"`
	Team       string   `json:"team"`
	Name       string   `json:"name"`
	Tags       []string `json:"tags"`
	Size       Size     `json:"size"`
	// MinFreeMiB is the disk space that the steps must leave.
	MinFreeMiB int    `json:"minFreeMiB,omitempty"`
	Status     string `json:"status"`
	// Reason says why it failed, and Step where: "base", "finalize" or a number from 1.
	Reason    string    `json:"reason,omitempty"`
	Step      string    `json:"step,omitempty"`
	CreatedAt time.Time `json:"createdAt"`
	UpdatedAt time.Time `json:"updatedAt"`

	log *buildLog
	// wants has the uploads that it has asked about.
	wants []string
}

func (j *Job) finished() bool { return j.Status == Ready || j.Status == Failed }

// Builder runs recipes. Jobs for one template with the same recipe share a run.
type Builder struct {
	catalog *Catalog
	table   records.Table[Job]
	steps   *stepCache
	uploads *uploads
	turns   *semaphore.Weighted
	work    sync.WaitGroup

	mu   sync.Mutex
	jobs map[string]*Job
	runs map[string]*run
}

// JobTable is where jobs are recorded.
func JobTable(db *records.DB) records.Table[Job] { return records.NewTable[Job](db, "builds") }

func openBuilder(db *records.DB, c *Catalog) (b *Builder, err error) {
	b = &Builder{catalog: c, table: JobTable(db), turns: semaphore.NewWeighted(int64(c.Builds.Parallel)), jobs: map[string]*Job{}, runs: map[string]*run{}}
	if b.steps, err = openStepCache(db, c.launcher); err != nil {
		return nil, err
	}
	if b.uploads, err = openUploads(c.Builds.UploadsDir, c.Builds.UploadBytes); err != nil {
		return nil, err
	}
	all, err := b.table.All()
	for id, j := range all {
		if b.jobs[id] = &j; j.Status == Building {
			j.Status, j.Reason = Failed, errInterrupted.Error()
		}
	}
	return b, err
}

var (
	errInterrupted = errors.New("the server stopped during the build; build again, which goes on from the last finished step")
	errDeleted     = errors.New("the template was deleted during the build")
)

// Close ends the builds under way.
func (b *Builder) Close() {
	b.mu.Lock()
	for _, r := range b.runs {
		r.cancel(errInterrupted)
	}
	b.mu.Unlock()
	b.work.Wait()
}

// Reserve makes a job, which then waits for its files and its recipe. Zeros in size mean what the host, or the template that it starts from, has.
func (b *Builder) Reserve(who auth.Caller, reference string, tags []string, size Size, minFreeMiB int) (Job, error) {
	name, err := b.catalog.parseName(who, reference)
	if err == nil {
		tags, err = parseTags(name, tags)
	}
	if err = cmp.Or(err, size.or(b.catalog.Defaults).Check()); err != nil {
		return Job{}, err
	}
	if !b.catalog.launcher.Installed() {
		return Job{}, sandbox.ErrNotSetUp
	}
	if name.Tag != "" || len(tags) == 0 {
		tags = append(tags, cmp.Or(name.Tag, DefaultTag))
	}
	t, now := b.catalog.owned(name).named(name), time.Now().UTC()
	j := &Job{
		ID: uuid.NewString(), TemplateID: t.ID, Team: t.Team, Name: cmp.Or(t.Name, t.ID), Tags: slices.Compact(slices.Sorted(slices.Values(tags))),
		Size: size, MinFreeMiB: minFreeMiB, Status: Waiting, CreatedAt: now, UpdatedAt: now,
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.tidyLocked(); b.countLocked(j.Team, Waiting, Building) >= maxUnfinished {
		return Job{}, fmt.Errorf("%w: you have reached the maximum number of concurrent builds (%d)", sandbox.ErrFull, maxUnfinished)
	}
	if err := b.table.Put(j.ID, *j); err != nil {
		return Job{}, err
	}
	b.jobs[j.ID] = j
	return *j, nil
}

// tidyLocked gives up the jobs whose clients have, and forgets old ones.
func (b *Builder) tidyLocked() {
	var unfinished int
	var old []string
	for i, j := range slices.SortedFunc(maps.Values(b.jobs), func(x, y *Job) int { return y.UpdatedAt.Compare(x.UpdatedAt) }) {
		if j.Status == Waiting && time.Since(j.CreatedAt) > UploadTime {
			j.Status, j.Reason = Failed, "the build was never started"
		}
		switch {
		case !j.finished():
			unfinished++
		case i-unfinished >= maxFinished:
			old = append(old, j.ID)
		case i-unfinished >= maxLogs && time.Since(j.UpdatedAt) > time.Minute:
			j.log = nil
		}
	}
	b.deleteLocked(old)
}

func (b *Builder) countLocked(team string, statuses ...string) (n int) {
	for _, j := range b.jobs {
		if j.Team == team && slices.Contains(statuses, j.Status) {
			n++
		}
	}
	return n
}

func (b *Builder) deleteLocked(ids []string) {
	for _, id := range ids {
		delete(b.jobs, id)
	}
	if len(ids) > 0 {
		_ = b.table.Delete(ids...) // they would only come back until the next tidying
	}
}

// HasUpload reports whether a template's archive is here, and keeps it for the jobs that wait.
func (b *Builder) HasUpload(who auth.Caller, templateID, hash string) (bool, error) {
	if !validHash.MatchString(hash) {
		return false, fmt.Errorf("%w hash %.200q: use up to 128 letters and digits", ErrInvalid, hash)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	name, err := uploadName(templateID, hash), fmt.Errorf("a build of template %.64q that waits for files was %w", templateID, sandbox.ErrNotFound)
	for _, j := range b.jobs {
		if j.TemplateID == templateID && j.Status == Waiting && who.Owns(j.Team) {
			if err = nil; len(j.wants) < maxSteps && !slices.Contains(j.wants, name) {
				j.wants = append(j.wants, name)
			}
		}
	}
	return err == nil && b.uploads.has(name), err
}

// Upload stores an archive that HasUpload was asked about.
func (b *Builder) Upload(ctx context.Context, who auth.Caller, templateID, hash string, content io.Reader, size int64) error {
	if _, err := b.HasUpload(who, templateID, hash); err != nil {
		return err
	}
	if size > b.uploads.limit {
		return fmt.Errorf("the archive is %w: it has %d bytes, and builds.max_uploads_size is %d", ErrTooLarge, size, b.uploads.limit)
	}
	if err := b.catalog.sandboxes.RoomFor(ctx, who.Team, size); err != nil {
		return err
	}
	wanted := map[string]bool{}
	b.mu.Lock()
	for _, j := range b.jobs {
		for _, name := range j.wants {
			wanted[name] = wanted[name] || !j.finished()
		}
	}
	b.mu.Unlock()
	return b.uploads.put(uploadName(templateID, hash), content, size, wanted)
}

func (b *Builder) jobLocked(who auth.Caller, templateID, id string) (*Job, error) {
	if j := b.jobs[id]; j != nil && j.TemplateID == templateID && who.Owns(j.Team) {
		return j, nil
	}
	return nil, fmt.Errorf("build %.64q of template %.200q was %w", id, templateID, sandbox.ErrNotFound)
}

// Start gives a job its recipe, and returns at once.
func (b *Builder) Start(who auth.Caller, templateID, id string, recipe Recipe) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	j, err := b.jobLocked(who, templateID, id)
	if err != nil {
		return err
	} else if j.Status != Waiting {
		return fmt.Errorf("build %s %w", id, ErrStarted)
	}
	if err := cmp.Or(recipe.check(), b.checkUploads(j, recipe)); err != nil {
		b.endLocked(j, "", err)
		return err
	}
	key := keyOf(j.TemplateID, j.Size, j.MinFreeMiB, recipe)
	r, running, bytes := b.runs[key], 0, recipe.weight()
	weight := bytes
	for _, other := range b.runs {
		if other.job.Team == j.Team {
			running, bytes = running+1, bytes+other.weight
		}
	}
	if r == nil && bytes > maxRecipeBytes {
		return fmt.Errorf("%w: the recipes of the team's unfinished builds have more than %d MiB", sandbox.ErrFull, maxRecipeBytes>>20)
	}
	if limit := b.catalog.Teams.Quota(j.Team).Builds; r == nil && limit > 0 && running >= limit {
		return fmt.Errorf("%w: you have reached the maximum number of concurrent builds for the team's quota of %d", sandbox.ErrFull, limit)
	}
	j.Status, j.UpdatedAt = Building, time.Now().UTC()
	if err := b.table.Put(id, *j); err != nil {
		j.Status = Waiting
		return err
	}
	if r == nil {
		r = &run{Builder: b, who: who, job: *j, recipe: recipe, weight: weight, log: new(buildLog)}
		var ctx context.Context
		ctx, r.cancel = context.WithCancelCause(context.Background())
		b.runs[key] = r
		b.work.Go(func() { r.end(r.build(ctx)) })
	}
	r.members, j.log = append(r.members, j), r.log
	return nil
}

func (b *Builder) checkUploads(j *Job, recipe Recipe) error {
	j.wants = nil
	for i, s := range recipe.Steps {
		if name := uploadName(j.TemplateID, s.FilesHash); s.Type == stepCopy {
			if j.wants = append(j.wants, name); !b.uploads.has(name) {
				return fmt.Errorf("%w step %d: its files have not been uploaded", ErrInvalid, i+1)
			}
		}
	}
	return nil
}

func (b *Builder) endLocked(j *Job, step string, err error) {
	if j.Status, j.UpdatedAt, j.wants = Ready, time.Now().UTC(), nil; err != nil {
		j.Status, j.Step, j.Reason = Failed, step, fmt.Sprintf("%.8000s", err)
	}
	if b.jobs[j.ID] == nil {
		return
	}
	if err := b.table.Put(j.ID, *j); err != nil {
		slog.Warn("cannot record the end of a build", "build_id", j.ID, "error", err)
	}
}

// Status returns a job, and a page of its log.
func (b *Builder) Status(who auth.Caller, templateID, id string, offset, limit int) (Job, []LogEntry, error) {
	var found Job
	b.mu.Lock()
	j, err := b.jobLocked(who, templateID, id)
	if err == nil {
		found = *j
	}
	b.mu.Unlock()
	// The template knows better if the server died just after the build, or has forgotten the job.
	t, _ := b.catalog.Find(who, templateID)
	if _, built := t.find(id); built && found.Status != Building {
		found.ID, found.TemplateID, found.Status, found.Reason, err = id, t.ID, Ready, "", nil
	}
	return found, found.log.page(offset, limit), err
}

// Unbuilt lists a template's jobs that have given no build, or none yet.
func (b *Builder) Unbuilt(who auth.Caller, t Template) (jobs []Job) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, j := range b.jobs {
		if j.TemplateID == t.ID && j.Status != Ready && who.Owns(j.Team) {
			if _, built := t.find(j.ID); !built {
				jobs = append(jobs, *j)
			}
		}
	}
	return jobs
}

// unbuilt returns the ID of a template that has only jobs, or else the empty one.
func (b *Builder) unbuilt(n Name) string {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, j := range b.jobs {
		if (j.TemplateID == n.id() || j.TemplateID == n.Name) && n.who.Owns(j.Team) {
			return j.TemplateID
		}
	}
	return ""
}

// forget ends a template's jobs, and drops what they have cached.
func (b *Builder) forget(templateID string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.deleteLocked(slices.DeleteFunc(slices.Collect(maps.Keys(b.jobs)), func(id string) bool { return b.jobs[id].TemplateID != templateID }))
	for key, r := range b.runs {
		if r.job.TemplateID == templateID {
			r.cancel(errDeleted)
			delete(b.runs, key)
		}
	}
	if b.uploads.removeOf(templateID); b.steps.disown(templateID) != nil {
		slog.Warn("the cached steps of a deleted template stay until they are evicted", "template_id", templateID)
	}
}
