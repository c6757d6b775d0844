package build

import (
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/auth"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
	"agentenv/internal/templates"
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
	// maxFinished is how many finished jobs are remembered, maxLogs how many of those keep their logs, and maxLogsInMemory how many have them at hand.
	maxFinished, maxLogs, maxLogsInMemory = 4096, 1024, 16
	// UploadTime is how long a job waits for its files and its recipe.
	UploadTime = 2 * time.Hour
)

// Job is a request for a build. Its ID becomes the build's.
type Job struct {
	ID         string         `json:"id"`
	TemplateID string         `json:"templateID"`
	Team       string         `json:"team"`
	Name       string         `json:"name"`
	Tags       []string       `json:"tags"`
	Size       templates.Size `json:"size"`
	// MinFreeMiB is the disk space that the steps must leave.
	MinFreeMiB int    `json:"minFreeMiB,omitempty"`
	Status     string `json:"status"`
	// Reason says why it failed, and Step where: "base", "finalize", a number from 1, "dockerfile" or "export".
	Reason    string    `json:"reason,omitempty"`
	Step      string    `json:"step,omitempty"`
	CreatedAt time.Time `json:"createdAt"`
	UpdatedAt time.Time `json:"updatedAt"`
	// LogID names the file of its log, which the jobs of one run share.
	LogID string `json:"logID,omitempty"`

	log *buildLog
	// uploads names the archives that it needs, which are kept until it has finished.
	uploads []string
}

func (j *Job) finished() bool { return j.Status == Ready || j.Status == Failed }

// JobTable is where jobs are recorded.
func JobTable(db *records.DB) records.Table[Job] { return records.NewTable[Job](db, "builds") }

// Jobs has the jobs of this host, and their uploads.
type Jobs struct {
	table   records.Table[Job]
	catalog *templates.Catalog
	uploads *Uploads
	logs    logFiles

	// mu also guards the runs of the Builder.
	mu   sync.Mutex
	byID map[string]*Job
}

// OpenJobs loads the jobs. Those that were building count as failed.
func OpenJobs(db *records.DB, catalog *templates.Catalog, uploads *Uploads, logsDir string) (*Jobs, error) {
	logs, err := openLogFiles(logsDir)
	if err != nil {
		return nil, err
	}
	js := &Jobs{table: JobTable(db), catalog: catalog, uploads: uploads, logs: logs, byID: map[string]*Job{}}
	all, err := js.table.All()
	for id, j := range all {
		if j.Status == Building {
			j.Status, j.Reason = Failed, errInterrupted.Error()
		}
		js.byID[id] = &j
	}
	return js, err
}

func (js *Jobs) add(j Job) error {
	js.mu.Lock()
	defer js.mu.Unlock()
	js.expireLocked()
	unfinished := 0
	for _, other := range js.byID {
		if other.Team == j.Team && !other.finished() {
			unfinished++
		}
	}
	if unfinished >= maxUnfinished {
		return fmt.Errorf("%w: you have reached the maximum number of concurrent builds (%d)", admission.ErrFull, maxUnfinished)
	}
	if err := js.table.Put(j.ID, j); err != nil {
		return err
	}
	js.byID[j.ID] = &j
	return nil
}

// expireLocked fails the jobs whose clients never sent a recipe, and forgets the oldest finished ones.
func (js *Jobs) expireLocked() {
	var finished int
	var old []string
	for _, j := range slices.SortedFunc(maps.Values(js.byID), func(x, y *Job) int { return y.UpdatedAt.Compare(x.UpdatedAt) }) {
		if j.Status == Waiting && time.Since(j.CreatedAt) > UploadTime {
			j.Status, j.Reason = Failed, "the build was never started"
		}
		if !j.finished() {
			continue
		}
		finished++
		if finished > maxFinished {
			old = append(old, j.ID)
		}
		if finished > maxLogs {
			j.LogID = ""
		}
		if finished > maxLogsInMemory {
			j.log = nil
		}
	}
	js.deleteLocked(old)
}

func (js *Jobs) deleteLocked(ids []string) {
	for _, id := range ids {
		delete(js.byID, id)
	}
	if len(ids) > 0 {
		_ = js.table.Delete(ids...) // any that stay on disk expire again after the next start
	}
	logs := map[string]bool{}
	for _, j := range js.byID {
		logs[logName(j.LogID)] = true
	}
	js.logs.keepOnly(logs)
}

func (js *Jobs) findLocked(who auth.Caller, templateID, id string) (*Job, error) {
	if j := js.byID[id]; j != nil && j.TemplateID == templateID && who.Owns(j.Team) {
		return j, nil
	}
	return nil, fmt.Errorf("build %.64q of template %.200q was %w", id, templateID, sandbox.ErrNotFound)
}

func (js *Jobs) finishLocked(j *Job, step string, err error) {
	j.Status, j.UpdatedAt, j.uploads = Ready, time.Now().UTC(), nil
	if err != nil {
		j.Status, j.Step, j.Reason = Failed, step, fmt.Sprintf("%.8000s", err)
	}
	if js.byID[j.ID] == nil { // its template has been deleted
		return
	}
	if err := js.table.Put(j.ID, *j); err != nil {
		slog.Warn("cannot record the end of a build", "build_id", j.ID, "error", err)
	}
}

// HasUpload reports whether a template's archive is here, and keeps it for the jobs that wait.
func (js *Jobs) HasUpload(who auth.Caller, templateID, hash string) (bool, error) {
	if !validHash.MatchString(hash) {
		return false, fmt.Errorf("%w hash %.200q: use up to 128 letters and digits", templates.ErrInvalid, hash)
	}
	js.mu.Lock()
	defer js.mu.Unlock()
	name, awaited := uploadName(templateID, hash), false
	for _, j := range js.byID {
		if j.TemplateID != templateID || j.Status != Waiting || !who.Owns(j.Team) {
			continue
		}
		awaited = true
		if len(j.uploads) < maxSteps && !slices.Contains(j.uploads, name) {
			j.uploads = append(j.uploads, name)
		}
	}
	if !awaited {
		return false, fmt.Errorf("a build of template %.64q that waits for files was %w", templateID, sandbox.ErrNotFound)
	}
	return js.uploads.has(name), nil
}

func (js *Jobs) neededUploads() map[string]bool {
	js.mu.Lock()
	defer js.mu.Unlock()
	needed := map[string]bool{}
	for _, j := range js.byID {
		for _, name := range j.uploads {
			needed[name] = needed[name] || !j.finished()
		}
	}
	return needed
}

// checkUploadsLocked makes a job need exactly the archives of its recipe, and fails if one is missing.
func (js *Jobs) checkUploadsLocked(j *Job, recipe Recipe) error {
	j.uploads = nil
	if d := recipe.Dockerfile; d != nil {
		j.uploads = []string{uploadName(j.TemplateID, d.ContextHash)}
		if !js.uploads.has(j.uploads[0]) {
			return fmt.Errorf("%w dockerfile: its context has not been uploaded", templates.ErrInvalid)
		}
	}
	for i, s := range recipe.Steps {
		if s.Type != stepCopy {
			continue
		}
		name := uploadName(j.TemplateID, s.FilesHash)
		if !js.uploads.has(name) {
			return fmt.Errorf("%w step %d: its files have not been uploaded", templates.ErrInvalid, i+1)
		}
		j.uploads = append(j.uploads, name)
	}
	return nil
}

// UploadedBytes returns the size of the archives of a team's jobs, and of its templates with these IDs.
func (js *Jobs) UploadedBytes(team string, templateIDs map[string]bool) int64 {
	js.mu.Lock()
	defer js.mu.Unlock()
	templateIDs = maps.Clone(templateIDs)
	for _, j := range js.byID {
		if j.Team == team {
			templateIDs[j.TemplateID] = true
		}
	}
	return js.uploads.bytesOf(templateIDs)
}

// Status returns a job, and a page of its log.
func (js *Jobs) Status(who auth.Caller, templateID, id string, offset, limit int) (Job, []LogEntry, error) {
	var job Job
	js.mu.Lock()
	found, err := js.findLocked(who, templateID, id)
	if err == nil {
		job = *found
	}
	js.mu.Unlock()
	// A build that is in the catalog is ready, even if the server died before it could say so, or has forgotten the job.
	t, _ := js.catalog.Find(who, templateID)
	if _, built := t.Find(id); built && job.Status != Building {
		job.ID, job.TemplateID = id, t.ID
		job.Status, job.Reason = Ready, ""
		err = nil
	}
	if job.log == nil {
		return job, js.logs.page(job.LogID, offset, limit), err
	}
	return job, job.log.page(offset, limit), err
}

// Unbuilt lists a template's jobs that have given no build, or none yet.
func (js *Jobs) Unbuilt(who auth.Caller, t templates.Template) (jobs []Job) {
	js.mu.Lock()
	defer js.mu.Unlock()
	for _, j := range js.byID {
		if j.TemplateID == t.ID && j.Status != Ready && who.Owns(j.Team) {
			if _, built := t.Find(j.ID); !built {
				jobs = append(jobs, *j)
			}
		}
	}
	return jobs
}

// Of returns a team's jobs, in no order.
func (js *Jobs) Of(team string) (jobs []Job) {
	js.mu.Lock()
	defer js.mu.Unlock()
	for _, j := range js.byID {
		if j.Team == team {
			jobs = append(jobs, *j)
		}
	}
	return jobs
}

// TemplateID returns the ID that the jobs under a name have been promised, or the empty one if there are no such jobs.
func (js *Jobs) TemplateID(n templates.Name) string {
	js.mu.Lock()
	defer js.mu.Unlock()
	for _, j := range js.byID {
		if (j.TemplateID == n.NewID() || j.TemplateID == n.Name) && n.Caller.Owns(j.Team) {
			return j.TemplateID
		}
	}
	return ""
}
