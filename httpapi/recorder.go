package httpapi

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"io"
	"net/http"
	"path"
	"strings"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/guest/interpreter"
	"agentenv/internal/history"
	"agentenv/internal/sandbox"
)

const (
	// maxRecordedRequest is above the largest command that Linux starts. A larger request is passed on, and recorded as cut.
	maxRecordedRequest = 4 << 20
	// maxRecordedAnswer bounds one event of a command, and any other answer that is read.
	maxRecordedAnswer = 1 << 20
	// envelopeSize is that of the flags and the length before each message of a stream.
	envelopeSize = 5
)

// recorder adds one request for a sandbox to its history. A nil one records nothing.
type recorder struct {
	*history.Recording
	isCommand bool
	// status is zero until the answer has begun. seen has what has not been parsed of it, and overflowed says that parsing has been given up.
	status     int
	seen       []byte
	overflowed bool
}

// peekJSON decodes a request's body, and leaves that to be read again.
func peekJSON[T any](r *http.Request) (message T, whole bool) {
	read, _ := io.ReadAll(io.LimitReader(r.Body, maxRecordedRequest)) // after a failure, passing it on fails too
	r.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(read), r.Body), r.Body}
	if len(read) >= envelopeSize && read[0] == 0 {
		read = read[envelopeSize:]
	}
	return message, json.Unmarshal(read, &message) == nil
}

// actionOf returns what a request asks of a sandbox. Its Kind is empty for one that is not recorded.
func actionOf(r *http.Request, port int) (a history.Action) {
	if port == interpreter.Port && strings.HasPrefix(path.Clean(r.URL.Path), "/execute") {
		cell, whole := peekJSON[struct{ Code string }](r)
		return history.Action{Kind: history.Code, Args: []string{cell.Code}, Cut: !whole}
	} else if port != guest.EnvdPort {
		return a
	}
	whole := true
	a.User, _, _ = r.BasicAuth()
	switch r.URL.Path {
	case envd.ProcessStart:
		var start envd.StartRequest
		start, whole = peekJSON[envd.StartRequest](r)
		a.Kind, a.Args, a.Dir, a.Terminal = history.Command, start.Process.Shown(), start.Process.Cwd, start.PTY != nil
	case envd.FilesystemMakeDir, envd.FilesystemRemove:
		var target envd.PathRequest
		target, whole = peekJSON[envd.PathRequest](r)
		a.Kind, a.Args = history.MakeDir, []string{target.Path}
		if r.URL.Path == envd.FilesystemRemove {
			a.Kind = history.Remove
		}
	case envd.FilesystemMove:
		var move envd.MoveRequest
		move, whole = peekJSON[envd.MoveRequest](r)
		a.Kind, a.Args = history.Move, []string{move.Source, move.Destination}
	case "/files", envd.Archive:
		query := r.URL.Query()
		a.Kind, a.User, a.Args = history.Write, query.Get("username"), query["path"]
	}
	a.Cut = !whole
	return a
}

func record(store *history.Store, s sandbox.Sandbox, r *http.Request, port int) *recorder {
	if r.Method != http.MethodPost {
		return nil
	}
	if port == guest.EnvdPort && r.URL.Path == envd.ProcessSendInput {
		if sent, _ := peekJSON[envd.ProcessRequest](r); len(sent.Input.Stdin) > 0 { // what is typed on a terminal shows in its output, unless it is a password
			store.Log(s.ID, s.Epoch).Input(sent.Process.PID, sent.Input.Stdin)
		}
		return nil
	}
	a := actionOf(r, port)
	if a.Kind == "" {
		return nil
	}
	if a.Kind != history.Code {
		a.User = cmp.Or(a.User, s.Root.User, "user")
	}
	if a.Kind == history.Command {
		a.Dir = cmp.Or(a.Dir, s.Root.WorkingDir, "~")
	}
	return &recorder{Recording: store.Log(s.ID, s.Epoch).Begin(a), isCommand: a.Kind == history.Command}
}

// tag tells the agent under which ID the host may later ask about a command.
func (c *recorder) tag(out *http.Request) {
	if out.Header.Del(guest.CommandHeader); c != nil && c.isCommand {
		out.Header.Set(guest.CommandHeader, c.ID)
	}
}

// watch reads an answer as the client does.
func (c *recorder) watch(resp *http.Response) {
	if c == nil || resp.StatusCode == http.StatusSwitchingProtocols {
		return
	}
	c.status = resp.StatusCode
	resp.Body = struct {
		io.Reader
		io.Closer
	}{io.TeeReader(resp.Body, c), resp.Body}
}

func (c *recorder) Write(p []byte) (int, error) {
	if c.overflowed {
		return len(p), nil
	}
	c.seen = append(c.seen, p...)
	rest := c.seen
	for c.isCommand && c.status == http.StatusOK && len(rest) >= envelopeSize {
		end := envelopeSize + int(binary.BigEndian.Uint32(rest[1:]))
		if len(rest) < end {
			break
		}
		c.observe(rest[envelopeSize:end])
		rest = rest[end:]
	}
	if len(rest) < len(c.seen) {
		c.seen = append(c.seen[:0], rest...)
	}
	if len(c.seen) > maxRecordedAnswer {
		c.seen, c.overflowed = nil, true
	}
	return len(p), nil
}

func (c *recorder) observe(message []byte) {
	var m struct {
		envd.EventResponse
		Error struct{ Message string }
	}
	if json.Unmarshal(message, &m) != nil {
		return
	}
	// After an error of the stream, such as its deadline, a process that has started is asked about later.
	if c.Observe(m.Event); m.Error.Message != "" && !c.Started() {
		c.Finish(m.Error.Message, nil)
	}
}

// close must be called when the request is over.
func (c *recorder) close() {
	switch {
	case c == nil:
	case c.isCommand && c.status < http.StatusBadRequest:
		c.Detach()
	case c.status == 0:
		c.Finish("the sandbox did not answer", nil)
	case c.status >= http.StatusBadRequest:
		var refusal struct{ Message string }
		_ = json.Unmarshal(c.seen, &refusal)
		c.Finish(cmp.Or(refusal.Message, http.StatusText(c.status), "it was refused"), nil)
	default:
		var written []struct{ Path string }
		_ = json.Unmarshal(c.seen, &written) // only an upload answers with a list
		c.Finish("", renderAll(written, func(f struct{ Path string }) string { return f.Path }))
	}
}
