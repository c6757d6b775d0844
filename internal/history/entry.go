package history

import (
	"bytes"
	"encoding/json"
	"time"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
)

// Kind is a kind of action.
type Kind string

// The kinds. Args has a command's program and arguments, the code, or the paths.
const (
	Command Kind = "command"
	// Code is a cell for the code interpreter.
	Code     Kind = "code"
	Write    Kind = "write"
	MakeDir  Kind = "mkdir"
	Move     Kind = "move"
	Remove   Kind = "remove"
	RollBack Kind = "rollback"
	// Cut stands where entries are missing. Its End has the reason.
	Cut Kind = "cut"
)

// Action is what a client has asked for. The host records it, so a guest cannot change it.
type Action struct {
	Kind     Kind      `json:"kind"`
	At       time.Time `json:"at"`
	Args     []string  `json:"args,omitempty"`
	User     string    `json:"user,omitempty"`
	Dir      string    `json:"dir,omitempty"`
	Terminal bool      `json:"terminal,omitempty"`
	// Cut says that Args is incomplete.
	Cut bool `json:"cut,omitempty"`
}

// End is how an action has ended, by the guest's account.
type End struct {
	// At is zero if the end was not seen.
	At       time.Time `json:"at,omitzero"`
	ExitCode *int      `json:"exitCode,omitempty"`
	Error    string    `json:"error,omitempty"`
	// Paths are those of an upload of several files, and Cut says that they are incomplete.
	Paths []string `json:"paths,omitempty"`
	Cut   bool     `json:"cut,omitempty"`
}

// line is one line of a file. It begins an entry, or adds to one that an earlier line has begun.
type line struct {
	ID     string       `json:"id"`
	Begin  *Action      `json:"begin,omitempty"`
	PID    int          `json:"pid,omitempty"`
	Input  []byte       `json:"input,omitempty"`
	Output []envd.Chunk `json:"output,omitempty"`
	Total  int64        `json:"total,omitempty"`
	End    *End         `json:"end,omitempty"`
}

// Entry is all that is known of an action.
type Entry struct {
	ID string
	// Sandbox is the one that it was asked of, which is an ancestor for an inherited entry.
	Sandbox string
	Action
	PID int
	// InputCut says that Input is incomplete.
	Input    []byte
	InputCut bool
	// Output has the two ends of the Total bytes.
	Output envd.Excerpt
	Total  int64
	// End is nil while it runs.
	End *End
}

// Piece is the content of a file, or else the reason why that is missing.
type Piece struct {
	Sandbox string
	Content []byte
	Missing string
}

// Fold returns the entries of a history whose pieces are in order.
func Fold(pieces []Piece) (entries []*Entry) {
	byID := map[string]*Entry{}
	for _, piece := range pieces {
		if piece.Missing != "" {
			entries = append(entries, &Entry{Sandbox: piece.Sandbox, Action: Action{Kind: Cut}, End: &End{Error: piece.Missing}})
		}
		for text := range bytes.Lines(piece.Content) {
			var l line
			if json.Unmarshal(text, &l) != nil { // the first is empty, and a crash can tear one
				continue
			}
			if l.Begin != nil {
				byID[l.ID] = &Entry{ID: l.ID, Sandbox: piece.Sandbox, Action: *l.Begin, Output: envd.Excerpt{Head: guest.KeptOutput, Tail: guest.KeptOutput}}
				entries = append(entries, byID[l.ID])
			}
			if e := byID[l.ID]; e != nil && e.End == nil {
				e.add(l)
			}
		}
	}
	return entries
}

func (e *Entry) add(l line) {
	e.PID, e.Total, e.End = max(e.PID, l.PID), max(e.Total, l.Total), l.End
	if e.Input = append(e.Input, l.Input...); len(e.Input) > maxText {
		e.Input, e.InputCut = e.Input[:maxText], true
	}
	for _, c := range l.Output {
		e.Output.Add(c)
	}
}
