package cli

import (
	"cmp"
	"fmt"
	"io"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/history"
)

func historyCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use: "history ID", Short: "Print what a sandbox was asked to do, with the output", Args: cobra.ExactArgs(1),
		Long: "Print each command that a sandbox was given, with its output, and each change through the files API.\n" +
			"A fork has its source's up to the fork. It works for a sandbox that is paused, and for some time after one has ended.",
	}
	asJSON := cmd.Flags().Bool("json", false, "print a JSON object for each entry")
	last := cmd.Flags().UintP("last", "n", 0, "only this `number` of entries from the end")
	own := cmd.Flags().Bool("own", false, "leave out what a fork has inherited")
	noOutput := cmd.Flags().Bool("no-output", false, "leave out the commands' input and output")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		query := url.Values{"inherited": {strconv.FormatBool(!*own)}}
		if cmd.Flags().Changed("last") {
			query.Set("last", fmt.Sprint(*last))
		}
		entries, err := get[[]httpapi.HistoryEntry](cmd.Context(), a.api(), sandboxPath(args[0], "/commands?"+query.Encode()))
		for i, e := range entries {
			if *noOutput {
				e.Input, e.Output = "", nil
			}
			if *asJSON {
				printJSONLine(e)
				continue
			}
			if printEntry(cmd.OutOrStdout(), e); e.SandboxID != args[0] && (i+1 == len(entries) || entries[i+1].SandboxID != e.SandboxID) {
				fmt.Fprintf(cmd.OutOrStdout(), "--- forked from %s\n", e.SandboxID)
			}
		}
		return err
	}
	return cmd
}

func actionOf(e httpapi.HistoryEntry) string {
	text := string(e.Kind)
	switch e.Kind {
	case history.Command:
		text = "$ " + plain(e.Command)
	case history.Code:
		text = ">>> " + plain(e.Code)
	case history.RollBack:
		text += " to " + plain(strings.Join(e.Args, " "))
	default:
		for _, path := range e.Paths {
			text += " " + plain(path)
		}
	}
	if e.Cut {
		text += " [cut]"
	}
	return text
}

func outcomeOf(e httpapi.HistoryEntry) (parts []string) {
	switch {
	case e.Running:
		parts = append(parts, "running")
	case e.ExitCode != nil && *e.ExitCode >= 0:
		parts = append(parts, fmt.Sprint("exit ", *e.ExitCode))
	}
	if e.Error != "" {
		parts = append(parts, plain(e.Error))
	}
	if e.Kind == history.Command && !e.EndedAt.IsZero() {
		parts = append(parts, e.EndedAt.Sub(e.StartedAt).Round(time.Millisecond).String())
	}
	return parts
}

// printEntry starts every line of a guest's text with a mark, so that none can pass for an entry.
func printEntry(w io.Writer, e httpapi.HistoryEntry) {
	if e.Kind == history.Cut {
		fmt.Fprintf(w, "--- entries are missing: %s\n", plain(e.Error))
		return
	}
	who := plain(cmp.Or(e.User, "-"))
	if e.Cwd != "" {
		who += ":" + plain(e.Cwd)
	}
	fmt.Fprintln(w, localTime(e.StartedAt), who, actionOf(e))
	quote := func(mark, text string) {
		for line := range strings.Lines(visible(colours.ReplaceAllString(text, ""))) {
			fmt.Fprintf(w, "  %s %s\n", mark, strings.TrimRight(line, "\r\n"))
		}
	}
	quote("<", e.Input)
	for _, part := range e.Output {
		switch {
		case part.CutBytes > 0:
			fmt.Fprintf(w, "  ... %d bytes are left out\n", part.CutBytes)
		case part.Stream == "stderr":
			quote("!", part.Text)
		default:
			quote("|", part.Text)
		}
	}
	if outcome := outcomeOf(e); outcome != nil {
		fmt.Fprintln(w, "  =", strings.Join(outcome, ", "))
	}
}
