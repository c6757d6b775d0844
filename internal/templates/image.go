package templates

import (
	"context"
	"io"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/sandbox"
)

// fromImage completes a build that has its image and shape, and calls keep while its snapshot is held.
func (c *Catalog) fromImage(ctx context.Context, build Build, keep func(Build) error) error {
	identity, err := c.launcher.Identity(ctx)
	if err != nil {
		return err
	}
	build.VMM = identity.String()
	vm, err := c.launcher.FromImage(ctx, "agentenv template build", build.Image, build.Shape)
	if err != nil {
		return err
	}
	defer vm.Kill()
	if err := vm.Ask(ctx, rehearse); err != nil {
		return err
	}
	return c.launcher.Keep(ctx, vm, sandbox.Capture{}, func(snapshot string) error {
		build.Snapshot, build.EnvdVersion = snapshot, guest.EnvdVersion
		return keep(build)
	})
}

// rehearse runs a command the way the SDKs do. That brings the shell into the guest's cache,
// and shows the store which pages a first command needs.
func rehearse(ctx context.Context, agent *guest.Client) error {
	command := envd.Command{Cmd: "/bin/bash", Args: []string{"-l", "-c", "echo ready; cat /dev/null"}}
	_, err := agent.Processes().Run(ctx, command, "", io.Discard, io.Discard)
	if envd.IsRefusal(err) { // an image need not have a shell
		return nil
	}
	return err
}
