package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/ids"
)

type logLine struct {
	Timestamp time.Time `json:"timestamp"`
	Message   string    `json:"message"`
}

func (c *client) logs(ctx context.Context, id string) ([]logLine, error) {
	answer, err := get[struct{ LogEntries []logLine }](ctx, c, sandboxPath(id, "/logs?limit=100000"))
	return answer.LogEntries, err
}

// journalOf returns what this host's journal has on a sandbox, if there is one and the caller may read it.
func journalOf(ctx context.Context, id string) (lines []logLine) {
	if !ids.Valid(id) {
		return nil
	}
	out, _ := exec.CommandContext(ctx, "journalctl", "--quiet", "--output=json", "--output-fields=MESSAGE", "SANDBOX_ID="+id).Output()
	for text := range bytes.Lines(out) {
		var entry struct {
			Micros  int64  `json:"__REALTIME_TIMESTAMP,string"`
			Message string `json:"MESSAGE"`
		}
		if json.Unmarshal(text, &entry) == nil {
			lines = append(lines, logLine{time.UnixMicro(entry.Micros).UTC(), strings.Replace(entry.Message, " sandbox_id="+id, "", 1)})
		}
	}
	return lines
}

// story is all that is known of a sandbox. The journal reaches further back than the server, which alone has the commands.
func (a *app) story(ctx context.Context, id string) ([]logLine, error) {
	lines, err := a.api().logs(ctx, id)
	if err != nil && !hasStatus(err, http.StatusNotFound) {
		return nil, err
	}
	journal := journalOf(ctx, id)
	if journal == nil {
		return lines, err
	}
	return withCommands(journal, lines), nil
}

// withCommands adds to the journal the lines that only the server has.
func withCommands(journal, lines []logLine) []logLine {
	// The journal learns of a change of state only once that is on disk, and a command must not seem to come before it.
	var earliest time.Time
	for _, line := range lines {
		if strings.HasPrefix(line.Message, "sandbox ") {
			same := func(j logLine) bool {
				return !j.Timestamp.Before(line.Timestamp) && strings.HasPrefix(j.Message, line.Message)
			}
			if at := slices.IndexFunc(journal, same); at >= 0 {
				earliest = journal[at].Timestamp
			}
		} else if !strings.HasPrefix(line.Message, "console: ") {
			if line.Timestamp.Before(earliest) {
				line.Timestamp = earliest
			}
			journal = append(journal, line)
		}
	}
	slices.SortStableFunc(journal, func(a, b logLine) int { return a.Timestamp.Compare(b.Timestamp) })
	return journal
}

func logsCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use: "logs ID", Short: "Print a sandbox's changes of state, its commands and its console", Args: cobra.ExactArgs(1),
		Long: "Print a sandbox's changes of state, its commands and its console.\nIt works for some time after a sandbox has ended, and on the host for as long as the journal has it.",
	}
	asJSON, follow := cmd.Flags().Bool("json", false, "print a JSON object for each line"), cmd.Flags().BoolP("follow", "f", false, "go on printing until the sandbox is gone")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ctx, printed := cmd.Context(), map[logLine]bool{}
		for {
			_, gone := get[httpapi.Detail](ctx, a.api(), sandboxPath(args[0], ""))
			lines, err := a.story(ctx, args[0])
			if err != nil && (len(printed) == 0 || ctx.Err() == nil && gone == nil) {
				return err
			}
			known := printed
			printed = map[logLine]bool{}
			for _, line := range lines {
				if printed[line] = true; !known[line] {
					printLogLine(line, *asJSON)
				}
			}
			if !*follow || gone != nil {
				return nil //nolint:nilerr // the story has ended
			}
			time.Sleep(time.Second)
		}
	}
	return cmd
}

func printLogLine(line logLine, asJSON bool) {
	if asJSON {
		printJSONLine(line)
	} else {
		fmt.Println(line.Timestamp.Local().Format("2006-01-02 15:04:05.000"), plain(line.Message))
	}
}
