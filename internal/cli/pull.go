package cli

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/imagecache"
	"agentenv/internal/auth"
	"agentenv/internal/templates"
)

// pullOptions describes the template to make of an image.
type pullOptions struct {
	name, init string
	templates.Size
}

func (o pullOptions) query() string {
	return "?" + url.Values{
		"name": {o.name}, "init": {o.init}, "cpus": {strconv.Itoa(o.VCPUs)}, "memory": {strconv.Itoa(o.MemoryMiB)}, "disk": {strconv.Itoa(o.DiskMiB)},
	}.Encode()
}

func (c *client) importImage(ctx context.Context, image *imagecache.Local, o pullOptions) error {
	return c.do(ctx, http.MethodPost, httpapi.AdminImport+o.query(), image.Stream())
}

func (c *client) pull(ctx context.Context, reference string, o pullOptions) error {
	local, err := imagecache.OpenLocal(reference)
	if err != nil {
		return err
	}
	if local != nil && o.name == "" {
		return errors.New("an image from files needs --name")
	} else if local != nil {
		return c.importImage(ctx, local, o)
	}
	remote, err := imagecache.NewRemote(ctx, reference)
	if err != nil {
		return err
	}
	return c.do(ctx, http.MethodPost, httpapi.AdminPull+o.query(), remote)
}

const initHelp = "`what` to start in the guest: none, entrypoint (the image's ENTRYPOINT and CMD) or systemd"

func addSizeFlags(cmd *cobra.Command, size *templates.Size) {
	cmd.Flags().IntVar(&size.VCPUs, "cpus", 0, "CPUs of each sandbox (default: the setting sandbox.cpus)")
	cmd.Flags().IntVar(&size.MemoryMiB, "memory", 0, "memory in `MiB` (default: the setting sandbox.memory_mib)")
	cmd.Flags().IntVar(&size.DiskMiB, "disk", 0, "writable disk in `MiB` (default: the setting sandbox.disk_mib)")
}

func pullCommand(a *app) *cobra.Command {
	var o pullOptions
	cmd := &cobra.Command{
		Use: "pull REF [--name NAME]", Short: "Make a template of an OCI image, or prepare one in a registry for use", Args: cobra.ExactArgs(1),
		Long: "Make a template of an OCI image. REF is a registry reference, oci:DIR or docker-archive:FILE.\n" +
			"Without --name it resolves the tag afresh, and does what the first create from that reference would.\n" +
			"The login in the Docker configuration of whoever runs this is kept with the image, since its data is fetched as it is read.",
		Example: "  agentenv pull python:3.13-slim --name python --memory 1024",
		RunE: func(cmd *cobra.Command, args []string) error {
			title := "Preparing " + args[0]
			if cmd.Flags().Changed("name") {
				if _, err := templates.ParseName(auth.Root, o.name); err != nil {
					return err
				}
				title = fmt.Sprintf("Making the template %s from %s", o.name, args[0])
			}
			return step(title, func() error { return a.admin().pull(cmd.Context(), args[0], o) })
		},
	}
	cmd.Flags().StringVar(&o.name, "name", "", "the template's `name`, optionally with team/ and :tag; every team can use those of shared/")
	addSizeFlags(cmd, &o.Size)
	cmd.Flags().StringVar(&o.init, "init", "", initHelp+" (default: none)")
	return cmd
}
