package cli

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"path/filepath"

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
	reserved, err := post[httpapi.Reserved](ctx, c, "/v3/templates", map[string]any{"name": auth.SharedTeam + "/" + templates.Interpreter, "memoryMB": interpreter.MemoryMiB})
	if err != nil {
		return err
	}
	job, hash := buildJob{c, reserved}, fmt.Sprintf("%x", sha256.Sum256(archive))
	if err := job.upload(ctx, hash, io.NewSectionReader(bytes.NewReader(archive), 0, int64(len(archive)))); err != nil {
		return err
	}
	return job.run(ctx, httpapi.BuildRequest{
		FromTemplate: system, StartCmd: interpreter.Start, ReadyCmd: interpreter.Ready,
		Steps: []build.Step{{Type: "COPY", Args: []string{interpreter.Source, interpreter.Dir, "root", "0755"}, FilesHash: hash}},
	}, io.Discard)
}
