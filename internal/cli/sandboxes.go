package cli

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"time"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/templates"
)

func sandboxPath(id, rest string) string { return "/sandboxes/" + url.PathEscape(id) + rest }

func seconds(d time.Duration) int64 { return int64((d + time.Second - 1) / time.Second) }

func timeoutFlag(cmd *cobra.Command) *time.Duration {
	return cmd.Flags().Duration("timeout", time.Hour, "how long a sandbox runs before it is killed")
}

// createOptions are what a create can have besides its template.
type createOptions struct {
	env, labels map[string]string
	mounts      []httpapi.VolumeMount
	size        templates.Size
}

// withSize adds the sizes that are given to a request.
func withSize(request map[string]any, size templates.Size) map[string]any {
	for field, value := range map[string]int{"cpuCount": size.VCPUs, "memoryMB": size.MemoryMiB, "diskSizeMB": size.DiskMiB} {
		if value != 0 {
			request[field] = value
		}
	}
	return request
}

func (c *client) create(ctx context.Context, template string, timeout time.Duration, o createOptions) (httpapi.Connection, error) {
	return post[httpapi.Connection](ctx, c, "/v2/sandboxes", withSize(map[string]any{
		"templateID": template, "timeout": seconds(timeout), "envVars": o.env, "metadata": o.labels, "volumeMounts": o.mounts,
	}, o.size))
}

func (c *client) pause(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodPost, sandboxPath(id, "/pause"), nil)
}

func (c *client) resume(ctx context.Context, id string, timeout time.Duration, fromDisk bool, size templates.Size) error {
	request := withSize(map[string]any{"timeout": seconds(timeout), "memory": !fromDisk}, size)
	return c.do(ctx, http.MethodPost, "/v2"+sandboxPath(id, "/connect"), request)
}

// kill goes ahead even when ctx has ended, since it is how commands clean up.
func (c *client) kill(ctx context.Context, id string) error {
	return c.do(context.WithoutCancel(ctx), http.MethodDelete, sandboxPath(id, ""), nil)
}

// fork returns the children that started, with the errors of those that did not.
func (c *client) fork(ctx context.Context, id string, count int, timeout time.Duration, labels map[string]string) ([]httpapi.Connection, error) {
	request := map[string]any{"count": count, "timeout": seconds(timeout), "metadata": labels, "allowPaused": true}
	results, err := post[[]httpapi.Forked](ctx, c, sandboxPath(id, "/fork"), request)
	var children []httpapi.Connection
	for _, result := range results {
		if result.Error != nil {
			err = errors.Join(err, result.Error)
		} else {
			children = append(children, *result.Sandbox)
		}
	}
	return children, err
}

// eachCommand is a command that does one thing to each of its arguments, and goes on past a failure.
func (a *app) eachCommand(name, short string, act func(*client, context.Context, string) error) *cobra.Command {
	return &cobra.Command{Use: name + " ID...", Short: short, Args: cobra.MinimumNArgs(1), RunE: func(cmd *cobra.Command, ids []string) (err error) {
		for _, id := range ids {
			err = errors.Join(err, act(a.api(), cmd.Context(), id))
		}
		return err
	}}
}

func pauseCommand(a *app) *cobra.Command {
	return a.selectionCommand("pause", "Store sandboxes and stop their VMs", "running", (*client).pause)
}

func rmCommand(a *app) *cobra.Command {
	return a.selectionCommand("rm", "Kill sandboxes and delete what they have stored", allStates, (*client).kill)
}

func killCommand(a *app) *cobra.Command {
	return a.selectionCommand("kill", "The same as rm", allStates, (*client).kill)
}

func resumeCommand(a *app) *cobra.Command {
	var timeout *time.Duration
	var fromDisk bool
	var size templates.Size
	cmd := a.selectionCommand("resume", "Continue paused sandboxes", "paused", func(c *client, ctx context.Context, id string) error {
		return c.resume(ctx, id, *timeout, fromDisk, size)
	})
	cmd.Flags().BoolVar(&fromDisk, "from-disk", false, "start afresh from the disk, without the memory and processes")
	cmd.Flags().IntVar(&size.VCPUs, "cpus", 0, "another number of CPUs, which needs a resizable template or --from-disk")
	cmd.Flags().IntVar(&size.MemoryMiB, "memory", 0, "another size of memory in `MiB`, likewise")
	cmd.Flags().IntVar(&size.DiskMiB, "disk", 0, "a larger disk in `MiB`, which needs --from-disk")
	timeout = timeoutFlag(cmd)
	return cmd
}

func forkCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{Use: "fork ID", Short: "Start copies of a running or paused sandbox and print their IDs", Args: cobra.ExactArgs(1)}
	count, timeout := cmd.Flags().IntP("count", "n", 1, fmt.Sprintf("number of copies, up to %d", httpapi.MaxFork)), timeoutFlag(cmd)
	readLabels := addLabelFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		labels, err := readLabels()
		if err != nil {
			return err
		}
		children, err := a.api().fork(cmd.Context(), args[0], *count, *timeout, labels)
		for _, child := range children {
			fmt.Println(child.SandboxID)
		}
		return err
	}
	return cmd
}

func rollbackCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use: "rollback ID [SNAPSHOT]", Short: "Make a sandbox run on from a snapshot, under the same ID", Args: cobra.RangeArgs(1, 2),
		Long: "Make a running, paused or lost sandbox run on from SNAPSHOT, by default from its own last pause or snapshot.\nWhat it has done since is dropped.",
	}
	timeout := cmd.Flags().Duration("timeout", 0, "how long it then runs (default: until its deadline if it is running, else 5m)")
	fromDisk := cmd.Flags().Bool("from-disk", false, "start afresh from the disk, without the memory and processes")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		request := map[string]any{"snapshotID": append(args, "")[1], "memory": !*fromDisk}
		if cmd.Flags().Changed("timeout") {
			request["timeout"] = seconds(*timeout)
		}
		return a.api().do(cmd.Context(), http.MethodPost, sandboxPath(args[0], "/rollback"), request)
	}
	return cmd
}
