package cli

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"time"

	"agentenv/httpapi"
	"agentenv/imagecache"
	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/guest/interpreter"
	"agentenv/internal/setup"
	"agentenv/internal/templates"
)

// makeInterpreter builds the code interpreter as a client would, on a system that is a template only meanwhile.
func (c *client) makeInterpreter(ctx context.Context, files string) (err error) {
	const system = templates.Interpreter + "-system"
	if err := c.importImage(ctx, imagecache.RootTar(filepath.Join(files, setup.InterpreterFile), "LANG=C.UTF-8"), pullOptions{name: system}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.deleteTemplate(context.WithoutCancel(ctx), system)) }()
	archive, err := interpreter.Archive()
	if err != nil {
		return err
	}
	job, err := post[httpapi.Reserved](ctx, c, "/v3/templates", map[string]any{"name": auth.SharedTeam + "/" + templates.Interpreter, "memoryMB": interpreter.MemoryMiB})
	if err != nil {
		return err
	}
	hash, template := fmt.Sprintf("%x", sha256.Sum256(archive)), "/templates/"+job.TemplateID
	link, err := get[httpapi.UploadLink](ctx, c, template+"/files/"+hash)
	if err != nil {
		return err
	}
	if err := c.do(ctx, http.MethodPut, strings.TrimPrefix(link.URL, c.base), bytes.NewReader(archive)); err != nil {
		return err
	}
	if err := c.do(ctx, http.MethodPost, "/v2"+template+"/builds/"+job.BuildID, httpapi.BuildRequest{
		FromTemplate: system, StartCmd: interpreter.Start, ReadyCmd: interpreter.Ready,
		Steps: []build.Step{{Type: "COPY", Args: []string{interpreter.Source, interpreter.Dir, "root", "0755"}, FilesHash: hash}},
	}); err != nil {
		return err
	}
	for ; ; time.Sleep(200 * time.Millisecond) {
		status, err := get[httpapi.BuildStatus](ctx, c, template+"/builds/"+job.BuildID+"/status?limit=0")
		if err != nil || status.Status == build.Ready {
			return err
		} else if status.Reason != nil {
			return errors.New(status.Reason.Message)
		}
	}
}
