package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/build"
	"agentenv/internal/pace"
)

const (
	statusInterval = 200 * time.Millisecond
	// statusPatience outlasts a restart of the server, after which it can say what became of the build.
	statusPatience = time.Minute
)

// buildJob is a job that has been reserved.
type buildJob struct {
	client *client
	httpapi.Reserved
}

func (j buildJob) path() string { return "/templates/" + j.TemplateID + "/builds/" + j.BuildID }

func (j buildJob) upload(ctx context.Context, hash string, archive *io.SectionReader) error {
	link, err := get[httpapi.UploadLink](ctx, j.client, "/templates/"+j.TemplateID+"/files/"+hash)
	if err != nil || link.Present {
		return err
	}
	// The link's host is only the server's guess at how it is reached.
	_, path, _ := strings.Cut(link.URL, httpapi.UploadsPath)
	return j.client.do(ctx, http.MethodPut, httpapi.UploadsPath+path, archive)
}

// run starts the job, and copies its log until it has ended.
func (j buildJob) run(ctx context.Context, recipe httpapi.BuildRequest, log io.Writer) error {
	if err := j.client.do(ctx, http.MethodPost, "/v2"+j.path(), recipe); err != nil {
		return err
	}
	for offset, answered := 0, time.Now(); ; {
		status, err := get[httpapi.BuildStatus](ctx, j.client, fmt.Sprintf("%s/status?limit=1000&logsOffset=%d", j.path(), offset))
		if refusal, ok := errors.AsType[*httpapi.Error](err); ok && refusal.Code < http.StatusTooManyRequests || err != nil && time.Since(answered) > statusPatience {
			return err
		}
		if err == nil {
			answered = time.Now()
		}
		for _, entry := range status.LogEntries {
			if entry.Level != "error" { // which is the reason
				fmt.Fprintln(log, printable(entry.Message))
			}
		}
		offset += len(status.LogEntries)
		switch {
		case len(status.LogEntries) > 0:
		case status.Status == build.Ready:
			return nil
		case status.Reason != nil:
			return errors.New(printable(status.Reason.Message))
		case !pace.Sleep(ctx, statusInterval):
			return errors.New("the build was canceled")
		}
	}
}

// cancel ends the job if it has not ended. If that fails, the server's own time limit will.
func (j buildJob) cancel(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	_ = j.client.do(ctx, http.MethodPost, j.path()+"/cancel", nil)
}
