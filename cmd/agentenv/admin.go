package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/imagecache"
	"agentenv/templates"
)

const sdkConnections = 20000

func (a *app) envCommand() *cobra.Command {
	return &cobra.Command{
		Use: "env", Short: "Make an API key and print the variables for the E2B SDKs", Args: cobra.NoArgs,
		Example: `  eval "$(sudo agentenv env)"`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			status, err := get[httpapi.Status](cmd.Context(), a.admin(), httpapi.AdminStatus)
			if err != nil {
				return err
			}
			host, port, err := net.SplitHostPort(status.Listen)
			if err != nil {
				return errors.New("the running server has no TCP address; start one with agentenv serve")
			}
			if net.ParseIP(host).IsUnspecified() {
				host = "127.0.0.1"
			}
			key, err := post[httpapi.NewKey](cmd.Context(), a.admin(), httpapi.AdminKeys, nil)
			if err != nil {
				return err
			}
			base := "http://" + net.JoinHostPort(host, port)
			// Without a domain the SDKs would build sandboxes' host names under E2B's.
			fmt.Printf("export E2B_API_KEY=%s\nexport E2B_API_URL=%s\nexport E2B_SANDBOX_URL=%[2]s\nexport E2B_DOMAIN=localhost:%s\n", key.Key, base, port)
			// Each open command holds a connection, and by default the SDKs have 200 for all sandboxes together.
			fmt.Printf("export E2B_MAX_CONNECTIONS=%d\nexport E2B_ENVD_RPC_CONNECTIONS=%[1]d\n", sdkConnections)
			return nil
		},
	}
}

func (a *app) statusCommand() *cobra.Command {
	return &cobra.Command{
		Use: "status", Short: "Print the running server's VMM, counts and store counters as JSON", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			status, err := get[httpapi.Status](cmd.Context(), a.admin(), httpapi.AdminStatus)
			if err != nil {
				return err
			}
			return printJSON(status)
		},
	}
}

func (a *app) gcCommand() *cobra.Command {
	return &cobra.Command{
		Use: "gc", Short: "Delete unused snapshots, layers and images now instead of in a moment", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return a.api().do(cmd.Context(), http.MethodPost, "/gc", nil)
		},
	}
}

func pullQuery(name string, size templates.Size) string {
	return "?" + url.Values{
		"name": {name}, "cpus": {strconv.Itoa(size.VCPUs)}, "memory": {strconv.Itoa(size.MemoryMiB)}, "disk": {strconv.Itoa(size.DiskMiB)},
	}.Encode()
}

func (c *client) importImage(ctx context.Context, image *imagecache.Local, name string, size templates.Size) error {
	return c.do(ctx, http.MethodPost, httpapi.AdminImport+pullQuery(name, size), image.Stream())
}

func (c *client) pull(ctx context.Context, reference, name string, size templates.Size) error {
	local, err := imagecache.OpenLocal(reference)
	if err != nil {
		return err
	}
	if local != nil {
		return c.importImage(ctx, local, name, size)
	}
	remote, err := imagecache.NewRemote(ctx, reference)
	if err != nil {
		return err
	}
	return c.do(ctx, http.MethodPost, httpapi.AdminPull+pullQuery(name, size), remote)
}

func (a *app) pullCommand() *cobra.Command {
	var name string
	var size templates.Size
	cmd := &cobra.Command{
		Use: "pull REF --name NAME", Short: "Make a template of an OCI image", Args: cobra.ExactArgs(1),
		Long: "Make a template of an OCI image. REF is a registry reference, oci:DIR or docker-archive:FILE.\n" +
			"Registry credentials come from the Docker configuration of the user who runs this.",
		Example: "  agentenv pull python:3.13-slim --name python --memory 1024",
		RunE: func(cmd *cobra.Command, args []string) error {
			if _, err := templates.ParseName(name); err != nil {
				return err
			}
			return step(fmt.Sprintf("Making the template %s from %s", name, args[0]), func() error {
				return a.admin().pull(cmd.Context(), args[0], name, size)
			})
		},
	}
	cmd.Flags().StringVar(&name, "name", "", "the template's `name`, optionally with :tag")
	cmd.Flags().IntVar(&size.VCPUs, "cpus", 0, "CPUs of each sandbox (default: the setting sandbox.cpus)")
	cmd.Flags().IntVar(&size.MemoryMiB, "memory", 0, "memory in `MiB` (default: the setting sandbox.memory_mib)")
	cmd.Flags().IntVar(&size.DiskMiB, "disk", 0, "writable disk in `MiB` (default: the setting sandbox.disk_mib)")
	_ = cmd.MarkFlagRequired("name") // fails only for an unknown flag
	return cmd
}
