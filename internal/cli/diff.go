package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/diff"
)

func diffCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use: "diff ID [OTHER]", Short: "List the files that a sandbox has added, changed and deleted", Args: cobra.RangeArgs(1, 2),
		Long: "List the files that a sandbox has added (A), changed (C), deleted (D) and renamed (R) since its create or fork.\n" +
			"With OTHER, a sandbox, snapshot or template of the same image, list what would turn that into this one. What is paused stays paused.",
		Example: "  agentenv diff $ID --path /home/user/project --patch | git apply",
	}
	under := cmd.Flags().String("path", "/", "only this `path` and what is below it; a patch's names start there")
	patch := cmd.Flags().BoolP("patch", "p", false, "print the changes to text files, as git apply reads them")
	raw := cmd.Flags().Bool("raw", false, "with --patch, keep control characters instead of showing them escaped")
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.MarkFlagsMutuallyExclusive("json", "raw")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *raw && !*patch {
			return errors.New("--raw applies to --patch")
		}
		ctx, query := cmd.Context(), url.Values{"path": {*under}, "patch": {strconv.FormatBool(*patch)}}
		if len(args) > 1 {
			other, err := findSource(ctx, a.api(), args[1])
			if err != nil {
				return err
			}
			query.Set("against", other.name)
		}
		changes, err := get[[]httpapi.FileChange](ctx, a.api(), sandboxPath(args[0], "/diff?"+query.Encode()))
		switch {
		case err != nil:
			return err
		case *asJSON:
			return printJSON(changes)
		}
		for _, c := range changes {
			if *patch {
				printPatch(cmd.OutOrStdout(), cmd.ErrOrStderr(), c, *raw)
			} else {
				fmt.Fprintln(cmd.OutOrStdout(), changeLine(c))
			}
		}
		return nil
	}
	return cmd
}

func shownPath(f *httpapi.FileState) string {
	path := f.Path
	if f.PathBytes != nil {
		return strconv.Quote(string(f.PathBytes))
	}
	if f.Type == "directory" && path != "/" {
		path += "/"
	}
	return plain(path)
}

func changeLine(c httpapi.FileChange) string {
	var line string
	switch c.Change {
	case diff.Added:
		return "A " + shownPath(c.New)
	case diff.Deleted:
		return "D " + shownPath(c.Old)
	case diff.Renamed:
		line = "R " + shownPath(c.Old) + " -> " + shownPath(c.New)
	default:
		line = "C " + shownPath(c.New)
	}
	details := map[string]string{
		"type": c.Old.Type + " -> " + c.New.Type, "mode": "mode " + c.Old.Mode + " -> " + c.New.Mode,
		"owner": fmt.Sprintf("owner %d:%d -> %d:%d", c.Old.UID, c.Old.GID, c.New.UID, c.New.GID), "target": "target " + plain(c.Old.Target) + " -> " + plain(c.New.Target),
	}
	var said []string
	for _, what := range c.What {
		said = append(said, cmp.Or(details[what], what))
	}
	if said == nil || slices.Equal(c.What, []string{"content"}) {
		return line
	}
	return line + " (" + strings.Join(said, ", ") + ")"
}

func printPatch(out, notes io.Writer, c httpapi.FileChange, raw bool) {
	text := c.Patch
	if c.NoPatch != "" {
		fmt.Fprintf(notes, "no patch, %s: %s\n", c.NoPatch, changeLine(c))
	}
	if shown := visible(text); !raw && shown != text {
		fmt.Fprintf(notes, "control characters are shown escaped, and --raw keeps them: %s\n", changeLine(c))
		text = shown
	}
	fmt.Fprint(out, text)
}
