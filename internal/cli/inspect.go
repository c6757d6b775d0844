package cli

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"text/template"

	"github.com/spf13/cobra"
)

// describe returns a sandbox as the API has it, also one that is lost or has ended.
func describe(ctx context.Context, c *client, name string) (map[string]any, error) {
	id, err := fullID(ctx, c, name)
	if err != nil {
		return nil, err
	}
	fields, err := get[map[string]any](ctx, c, sandboxPath(id, ""))
	if !hasStatus(err, http.StatusNotFound) {
		delete(fields, "envdAccessToken") // this output gets pasted into reports
		return fields, err
	}
	if ending, err := get[map[string]any](ctx, c, sandboxPath(id, "/ending")); err == nil {
		ending["state"] = "ended"
		return ending, nil
	}
	lost, _ := getAll[map[string]any](ctx, c, "/v2/sandboxes", url.Values{"state": {"lost"}, "idPrefix": {id}})
	if len(lost) == 1 && lost[0]["sandboxID"] == id {
		return lost[0], nil
	}
	return nil, err
}

func inspectCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use: "inspect ID...", Short: "Print sandboxes as JSON, with the reason for one that has ended", Args: cobra.MinimumNArgs(1),
		Example: "  agentenv inspect --format '{{.state}} {{.metadata.reward}}' $ID",
	}
	format := cmd.Flags().StringP("format", "f", "", "print each through this Go `template`, whose fields are those of the JSON")
	cmd.RunE = func(cmd *cobra.Command, names []string) (failures error) {
		form, err := template.New("--format").Parse(*format)
		if err != nil {
			return err
		}
		all := []map[string]any{}
		for _, name := range names {
			fields, err := describe(cmd.Context(), a.api(), name)
			if failures = errors.Join(failures, err); err == nil {
				all = append(all, fields)
			}
		}
		if *format == "" {
			return errors.Join(failures, printJSON(all))
		}
		for _, fields := range all {
			var text strings.Builder
			if err := form.Execute(&text, fields); err != nil {
				return err
			}
			fmt.Println(visible(text.String()))
		}
		return failures
	}
	return cmd
}
