package mcpserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"agentenv/httpapi"
)

const defaultEntries, maxEntries = 20, 500

// changeTools tell what has happened in a sandbox. They leave a paused one paused.
type changeTools struct{ *server }

func (t changeTools) register(box *toolbox) {
	add(box, tool{
		name: "diff", title: "Compare files", effect: reads, rules: pagingRules,
		description: "List the files that were added, changed or deleted in a sandbox since its create or fork, or against a checkpoint or another sandbox of the same image.",
	}, t.diff)
	add(box, tool{
		name: "history", title: "Show the history", effect: reads, rules: rules{"last": between(1, maxEntries, defaultEntries)},
		description: "List the last commands, file writes and rollbacks of a sandbox in order, also after it was killed. A fork's history begins with its source's.",
	}, t.history)
}

type diffArguments struct {
	target
	Against string `json:"against,omitempty" jsonschema:"the ID of a checkpoint or a sandbox, which is taken as the old side"`
	Path    string `json:"path,omitempty" jsonschema:"an absolute path to keep to"`
	Patch   bool   `json:"patch,omitempty" jsonschema:"add a unified diff for each text file"`
	paging
}

type change struct {
	Change  string   `json:"change"`
	Path    string   `json:"path"`
	Type    string   `json:"type"`
	What    []string `json:"what,omitempty"`
	Patch   string   `json:"patch,omitempty"`
	NoPatch string   `json:"no_patch,omitempty"`
}

var sandboxID = regexp.MustCompile(sandboxIDPattern)

func (t changeTools) checkOtherSide(ctx context.Context, id string) error {
	if sandboxID.MatchString(id) {
		if _, err := t.scope.findLive(ctx, id); !errors.Is(err, errOutOfReach) {
			return err
		}
	}
	err := t.scope.checkCheckpoint(ctx, id)
	if errors.Is(err, errNoCheckpoint) {
		return advise(fmt.Errorf("this server has no sandbox or checkpoint %s", id), "Take against from list_checkpoints or list_sandboxes, or leave it out.")
	}
	return err
}

func (t changeTools) diff(ctx context.Context, in diffArguments) (out page[change], err error) {
	if _, err = t.scope.find(ctx, in.SandboxID); err == nil && in.Against != "" {
		err = t.checkOtherSide(ctx, in.Against)
	}
	if err != nil {
		return out, err
	}
	var all []httpapi.FileChange
	query := url.Values{"against": {in.Against}, "path": {in.Path}, "patch": {strconv.FormatBool(in.Patch)}}
	if err := t.api.do(ctx, http.MethodGet, sandboxPath(in.SandboxID, "/diff?"+query.Encode()), nil, &all); err != nil {
		return out, err
	}
	out = pageOf(all, in.paging, t.MaxOutput, func(c httpapi.FileChange) change {
		return change{string(c.Change), clip(c.Path, maxMessage), cmp.Or(c.New, c.Old, new(httpapi.FileState)).Type, c.What, clip(c.Patch, t.MaxOutput/2), c.NoPatch}
	})
	if out.Note != "" {
		out.Note += " A narrower path gives fewer."
	}
	return out, nil
}

type historyArguments struct {
	target
	Last   int  `json:"last,omitempty" jsonschema:"how many entries"`
	Output bool `json:"output,omitempty" jsonschema:"add the start and the end of each command's output"`
}

type entry struct {
	Kind      string    `json:"kind"`
	At        time.Time `json:"at,omitzero"`
	Inherited string    `json:"inherited_from,omitempty"`
	What      string    `json:"what,omitempty" jsonschema:"the command, the paths, or the time that a rollback went back to"`
	Running   bool      `json:"running,omitempty"`
	ExitCode  *int      `json:"exit_code,omitempty"`
	Error     string    `json:"error,omitempty"`
	Output    string    `json:"output,omitempty"`
}

type entries struct {
	Entries []entry `json:"entries"`
	Note    string  `json:"note,omitempty"`
}

func (t changeTools) history(ctx context.Context, in historyArguments) (out entries, err error) {
	if _, err := t.scope.find(ctx, in.SandboxID); err != nil {
		return out, err
	}
	var all []httpapi.HistoryEntry
	if err := t.api.do(ctx, http.MethodGet, sandboxPath(in.SandboxID, "/commands?last="+strconv.Itoa(in.Last)), nil, &all); err != nil {
		return out, err
	}
	var newestFirst []entry
	for _, e := range slices.Backward(all) {
		what := cmp.Or(e.Command, e.Code, strings.Join(e.Paths, " "), strings.Join(e.Args, " "))
		described := entry{
			Kind: string(e.Kind), At: e.StartedAt.Truncate(time.Second), What: clip(what, maxMessage), Running: e.Running, ExitCode: e.ExitCode, Error: clip(e.Error, maxMessage),
		}
		if e.SandboxID != in.SandboxID {
			described.Inherited = e.SandboxID
		}
		if in.Output {
			described.Output = clip(outputOf(e), max(t.MaxOutput/2/len(all), maxMessage))
		}
		newestFirst = append(newestFirst, described)
	}
	if out.Entries = fit(newestFirst, t.MaxOutput); len(out.Entries) < len(all) {
		out.Note = fmt.Sprintf("%d earlier entries had no room. Without output, more fit.", len(all)-len(out.Entries))
	}
	slices.Reverse(out.Entries)
	return out, nil
}

func outputOf(e httpapi.HistoryEntry) string {
	var text strings.Builder
	for _, part := range e.Output {
		if text.WriteString(readable([]byte(part.Text))); part.CutBytes > 0 {
			text.WriteString(gap(part.CutBytes))
		}
	}
	return text.String()
}
