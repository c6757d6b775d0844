package httpapi

import (
	"maps"
	"math"
	"net/http"
	"slices"
	"strings"
	"time"

	"agentenv/internal/guest/envd"
	"agentenv/internal/history"
	"agentenv/internal/sandbox"
)

// HistoryEntry is one thing that a sandbox was asked to do.
type HistoryEntry struct {
	Kind history.Kind `json:"kind"`
	// SandboxID is that of an ancestor in an entry that a fork has inherited.
	SandboxID string `json:"sandboxID"`
	// Command is the script of a command that the SDKs have given to a shell, or else its arguments with spaces between.
	Command string   `json:"command,omitempty"`
	Args    []string `json:"args,omitempty"`
	Code    string   `json:"code,omitempty"`
	Paths   []string `json:"paths,omitempty"`
	// User and Cwd are the sandbox's defaults where the client has named none.
	User      string    `json:"user,omitempty"`
	Cwd       string    `json:"cwd,omitempty"`
	Terminal  bool      `json:"terminal,omitempty"`
	PID       int       `json:"pid,omitempty"`
	StartedAt time.Time `json:"startedAt,omitzero"`
	EndedAt   time.Time `json:"endedAt,omitzero"`
	// Running says that it has not ended, or had not when the sandbox was paused.
	Running  bool   `json:"running,omitempty"`
	ExitCode *int   `json:"exitCode,omitempty"`
	Error    string `json:"error,omitempty"`
	Input    string `json:"input,omitempty"`
	// Output has its parts in order, and OutputBytes is the length of all of it, kept or not.
	Output      []OutputPart `json:"output,omitempty"`
	OutputBytes int64        `json:"outputBytes,omitempty"`
	// Cut says that the command, the code, the paths or the input are incomplete.
	Cut bool `json:"cut,omitempty"`
}

// OutputPart is text of one stream, or else a count of the bytes that are left out at this place.
type OutputPart struct {
	Stream   string `json:"stream,omitempty"`
	Text     string `json:"text,omitempty"`
	CutBytes int64  `json:"cutBytes,omitempty"`
}

func outputParts(e *history.Entry) (parts []OutputPart) {
	var at int64
	for _, c := range append(e.Output.From(0), envd.Chunk{Offset: e.Total}) {
		if c.Offset > at {
			parts = append(parts, OutputPart{CutBytes: c.Offset - at})
		}
		// Chunks are joined, since one can end in the middle of a character.
		if last := len(parts) - 1; last >= 0 && parts[last].Stream == c.Stream {
			parts[last].Text += string(c.Data)
		} else if len(c.Data) > 0 {
			parts = append(parts, OutputPart{Stream: c.Stream, Text: string(c.Data)})
		}
		at = c.End()
	}
	return parts
}

func scriptOf(args []string) string {
	if len(args) == 4 && slices.Equal(args[:3], []string{"/bin/bash", "-l", "-c"}) {
		return args[3]
	}
	return strings.Join(args, " ")
}

func describeEntry(e *history.Entry) HistoryEntry {
	d := HistoryEntry{
		Kind: e.Kind, SandboxID: e.Sandbox, User: e.User, Cwd: e.Dir, Terminal: e.Terminal, PID: e.PID, StartedAt: e.At, Running: e.End == nil,
		Input: string(e.Input), Output: outputParts(e), OutputBytes: e.Total, Cut: e.Cut || e.InputCut,
	}
	switch e.Kind {
	case history.Command:
		d.Command, d.Args = scriptOf(e.Args), e.Args
	case history.Code:
		d.Code = strings.Join(e.Args, "")
	case history.RollBack:
		d.Args = e.Args
	default:
		d.Paths = e.Args
	}
	if end := e.End; end != nil {
		d.EndedAt, d.ExitCode, d.Error, d.Cut = end.At, end.ExitCode, end.Error, d.Cut || end.Cut
		if d.Paths == nil && e.Kind == history.Write { // the host's own knowledge comes before the guest's
			d.Paths = end.Paths
		}
	}
	return d
}

func writeHistory(w http.ResponseWriter, r *http.Request, id string, entries []*history.Entry, err error) error {
	if err != nil {
		return err
	}
	last, err := number(r, "last", math.MaxInt)
	if err != nil {
		return err
	}
	inherited, err := flag(r, "inherited", true)
	if err != nil {
		return err
	}
	entries = slices.DeleteFunc(entries, func(e *history.Entry) bool { return !inherited && e.Sandbox != id })
	return writeJSON(w, http.StatusOK, renderAll(entries[max(0, len(entries)-int(last)):], describeEntry))
}

func (h sandboxRoutes) commands(w http.ResponseWriter, r *http.Request, id string) error {
	s, err := h.Directory.Get(id)
	if s.Gone() {
		return err
	}
	entries, err := h.Histories.Of(r.Context(), s)
	return writeHistory(w, r, id, entries, err)
}

// Ending is what is kept of a sandbox that is gone.
type Ending struct {
	SandboxID  string            `json:"sandboxID"`
	TemplateID string            `json:"templateID"`
	Alias      string            `json:"alias,omitempty"`
	Team       string            `json:"team"`
	ParentID   string            `json:"parentID,omitempty"`
	Metadata   map[string]string `json:"metadata,omitempty"`
	StartedAt  time.Time         `json:"startedAt"`
	EndedAt    time.Time         `json:"endedAt"`
	Reason     string            `json:"reason"`
}

func notEnded(_ http.ResponseWriter, _ *http.Request, id string) error {
	return refuse(http.StatusConflict, "sandbox %s has not ended", id)
}

// afterEnd answers for a sandbox that does not exist. action is the part of the route's path after the ID.
func (h sandboxRoutes) afterEnd(action string) handler {
	return func(w http.ResponseWriter, r *http.Request, id string) error {
		e := h.Histories.Ending(r.Context(), caller(r), id)
		switch {
		case e == nil:
			return sandbox.NotFound(id)
		case action == "/ending":
			return writeJSON(w, http.StatusOK, Ending{e.ID, e.TemplateID, e.Alias, e.Team, e.ParentID, e.Metadata, e.StartedAt, e.EndedAt, e.Reason})
		case action == "/logs":
			return writeLog(w, r, e.Log)
		case action == "/commands":
			entries, err := h.Histories.OfEnded(r.Context(), e)
			return writeHistory(w, r, id, entries, err)
		}
		return sandbox.Ended(e)
	}
}

// checkLabels refuses the keys that are options of a create, since a later change of them would have no effect.
func checkLabels(labels sandbox.Labels) error {
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		if strings.HasPrefix(key, "agentenv.") {
			return badRequest("the metadata %.80q can be set only by a create", key)
		}
	}
	return nil
}

func (h sandboxRoutes) label(w http.ResponseWriter, r *http.Request, id string) error {
	labels, err := readJSON[sandbox.Labels](w, r)
	if err == nil {
		err = checkLabels(labels)
	}
	if err != nil {
		return err
	}
	metadata, err := h.Manager.Label(r.Context(), id, labels)
	if err != nil {
		return err
	}
	if metadata == nil {
		metadata = map[string]string{}
	}
	return writeJSON(w, http.StatusOK, metadata)
}
