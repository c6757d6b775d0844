package cli

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/auth"
)

func (c *client) deleteTemplate(ctx context.Context, reference string) error {
	return c.do(ctx, http.MethodDelete, "/templates/"+url.PathEscape(reference), nil)
}

// parentCommand only holds others. Without Args, cobra would answer a mistyped one with help and success.
func parentCommand(name, short string, children ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() }}
	cmd.AddCommand(children...)
	return cmd
}

// listCommand is the ls of what a paged route lists.
func listCommand[Item any](a *app, short, path, titles string, row func(Item) []any) *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Short: short, Args: cobra.NoArgs}
	form := addListFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		all, err := getAll[Item](cmd.Context(), a.api(), path, url.Values{})
		if err != nil {
			return err
		}
		return printList(form, titles, all, row)
	}
	return cmd
}

func templateCommand(a *app) *cobra.Command {
	return parentCommand("template", "List and delete templates",
		listCommand(a, "List templates, newest first", "/v2/templates", "ID,NAME,CPUS,MEMORY,DISK,SANDBOXES,UPDATED", func(t httpapi.Template) []any {
			return []any{
				t.TemplateID, strings.TrimPrefix(strings.Join(t.Names, ","), auth.DefaultTeam+"/"), t.CPUCount, humanBytes(t.MemoryMB << 20), humanBytes(t.DiskSizeMB << 20), t.SpawnCount, localTime(t.UpdatedAt),
			}
		}),
		a.eachCommand("rm", "Delete templates by ID or name, or with NAME:TAG one build", (*client).deleteTemplate))
}

func snapshotCommand(a *app) *cobra.Command {
	create := &cobra.Command{Use: "create ID", Short: "Make a snapshot of a running or paused sandbox, and print the name that starts it", Args: cobra.ExactArgs(1)}
	name, diskOnly := create.Flags().String("name", "", "its `name`, optionally with :tag"), create.Flags().Bool("disk-only", false, "leave out the memory and processes")
	readLabels := addLabelFlag(create)
	create.RunE = func(cmd *cobra.Command, args []string) error {
		labels, err := readLabels()
		if err != nil {
			return err
		}
		request := map[string]any{"name": *name, "memory": !*diskOnly, "metadata": labels, "allowPaused": true}
		made, err := post[httpapi.Snapshot](cmd.Context(), a.api(), sandboxPath(args[0], "/snapshots"), request)
		if err == nil {
			fmt.Println(made.SnapshotID)
		}
		return err
	}
	return parentCommand("snapshot", "Make, list and delete snapshots", a.takesID(create),
		listCommand(a, "List snapshots, newest first", "/snapshots", "ID,SANDBOX,CREATED", func(s httpapi.Snapshot) []any {
			return []any{s.SnapshotID, s.SandboxID, localTime(s.CreatedAt)}
		}),
		a.eachCommand("rm", "Delete snapshots", (*client).deleteTemplate))
}
