package cli

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"

	"agentenv/httpapi"
	"agentenv/imagecache"
	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/guest/interpreter"
	"agentenv/internal/templates"
)

// buildOn builds a shared template as a client would, on a system that is a template only meanwhile.
// run gets the job, and the name of that system.
func (c *client) buildOn(ctx context.Context, image *imagecache.Local, name string, memoryMiB int, run func(job buildJob, system string) error) (err error) {
	system := name + "-system"
	if err := c.importImage(ctx, image, pullOptions{name: system}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.deleteTemplate(context.WithoutCancel(ctx), system)) }()
	reserved, err := post[httpapi.Reserved](ctx, c, "/v3/templates", map[string]any{"name": auth.SharedTeam + "/" + name, "memoryMB": memoryMiB})
	if err != nil {
		return err
	}
	return run(buildJob{c, reserved}, system)
}

func (c *client) makeInterpreter(ctx context.Context, image *imagecache.Local) error {
	archive, err := interpreter.Archive()
	if err != nil {
		return err
	}
	return c.buildOn(ctx, image, templates.Interpreter, interpreter.MemoryMiB, func(job buildJob, system string) error {
		hash := fmt.Sprintf("%x", sha256.Sum256(archive))
		if err := job.upload(ctx, hash, io.NewSectionReader(bytes.NewReader(archive), 0, int64(len(archive)))); err != nil {
			return err
		}
		return job.run(ctx, httpapi.BuildRequest{
			FromTemplate: system, StartCmd: interpreter.Start, ReadyCmd: interpreter.Ready,
			Steps: []build.Step{{Type: "COPY", Args: []string{interpreter.Source, interpreter.Dir, "root", "0755"}, FilesHash: hash}},
		}, io.Discard)
	})
}
