package history

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/ids"
)

const (
	// A sandbox's file takes output up to maxWithOutput bytes, and then only what was asked for, up to maxFile.
	maxWithOutput, maxFile = 16 << 20, 32 << 20
	// maxText bounds the arguments of a command, a cell of code, the paths of an upload, and a command's input.
	maxText = 64 << 10
	// maxOpen bounds the commands of a sandbox whose ends are waited for.
	maxOpen = 4096
)

// Log writes the history of one sandbox on this node. Nothing in it fails a request: what cannot be written is marked as cut.
type Log struct {
	store *Store
	file  Part

	mu sync.Mutex
	// size is negative until it is known.
	size int64
	// missed says that something could not be written, and capped that the file has been ended with a mark.
	missed, capped bool
	open           map[string]*Recording
	// loaded says that open has what an earlier process left unfinished.
	loaded bool
}

func (l *Log) sizeLocked() int64 {
	if l.size < 0 {
		l.size = 0
		if info, err := os.Stat(l.store.path(l.file)); err == nil {
			l.size = info.Size()
		}
		l.capped = l.size >= maxFile
	}
	return l.size
}

func (l *Log) writeLocked(next line) {
	if l.sizeLocked() >= maxWithOutput || l.store.short.Load() {
		next.Output, next.Input = nil, nil
	}
	if l.capped {
		return
	}
	// Each line starts with the break, so one that a crash has torn does not spoil the next.
	var data []byte
	add := func(next line) {
		text, _ := json.Marshal(next)
		data = append(append(data, '\n'), text...)
	}
	if l.missed {
		add(mark("some of it could not be written to the host's disk"))
	}
	add(next)
	capped := l.size+int64(len(data)) >= maxFile
	if capped {
		add(mark("the rest is beyond the limit of one sandbox's history"))
	}
	if err := l.store.write(l.store.path(l.file), data, os.O_APPEND); err != nil {
		slog.Debug("cannot write a sandbox's history", "sandbox_id", l.file.Sandbox, "error", err)
		l.missed, l.size = true, -1
		return
	}
	l.missed, l.capped, l.size = false, capped, l.size+int64(len(data))
}

func mark(reason string) line {
	return line{ID: ids.New(), Begin: &Action{Kind: Cut, At: time.Now().UTC()}, End: &End{Error: reason}}
}

// clip shortens a list of texts to maxText bytes, and reports whether that took anything away.
func clip(texts []string) (kept []string, cut bool) {
	room := maxText
	for _, text := range texts {
		if room -= len(text) + 1; room < 0 {
			return append(kept, text[:max(len(text)+room, 0)]), true
		}
		kept = append(kept, text)
	}
	return kept, false
}

// Begin records an action before it is passed on to the guest.
func (l *Log) Begin(a Action) *Recording {
	var cut bool
	a.Args, cut = clip(a.Args)
	a.At, a.Cut, a.User, a.Dir = time.Now().UTC(), a.Cut || cut, a.User[:min(len(a.User), 256)], a.Dir[:min(len(a.Dir), 4096)]
	r := l.newRecording(ids.New(), 0, 0)
	r.attached = true
	l.mu.Lock()
	defer l.mu.Unlock()
	l.writeLocked(line{ID: r.ID, Begin: &a})
	if a.Kind == Command && len(l.open) < maxOpen && !l.capped {
		l.open[r.ID] = r
	}
	return r
}

// Input records what a client sends to the standard input of a process.
func (l *Log) Input(pid int, data []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range l.open {
		if r.pid == pid && r.input <= maxText {
			// One byte more than a reader keeps, so that it knows of the cut.
			l.writeLocked(line{ID: r.ID, Input: data[:min(len(data), maxText+1-r.input)]})
			r.input += len(data)
		}
	}
}

// Recording is an action that has not been seen to end. The lock of its Log guards it.
type Recording struct {
	ID  string
	log *Log
	// attached says that a client's stream is bringing its output. Otherwise the guest has to be asked.
	attached bool
	pid      int
	input    int
	// output has what follows written, the offset up to which the file has it. total may be further on, if the guest has dropped some.
	output         envd.Excerpt
	written, total int64
	// news says that there is something to write.
	news bool
}

func (l *Log) newRecording(id string, pid int, offset int64) *Recording {
	return &Recording{ID: id, log: l, pid: pid, written: offset, total: offset, output: envd.Excerpt{Head: guest.KeptOutput, Tail: guest.KeptOutput, Total: offset}}
}

// Observe takes in an event of a command's stream.
func (r *Recording) Observe(event envd.Event) {
	r.log.mu.Lock()
	defer r.log.mu.Unlock()
	switch {
	case !r.attached:
	case event.Start != nil:
		r.pid, r.news = event.Start.PID, true
	case event.Data != nil:
		r.output.Add(event.Data.At(r.output.Total))
		r.total, r.news = r.output.Total, true
	case event.End != nil:
		r.flushLocked(endOf(*event.End, time.Now()))
	}
}

func endOf(end envd.End, at time.Time) *End {
	if end.Exited { // its error only repeats the status, unless it has more to say
		end.Error = end.Error[min(len(end.Error), len(end.Status)):]
	}
	return &End{At: at.UTC(), ExitCode: &end.ExitCode, Error: shortened(end.Error)}
}

func shortened(text string) string { return strings.Trim(text[:min(len(text), 512)], " ()") }

// Finish ends an action that has no exit status. paths, if there are any, are those that the guest says it has written.
func (r *Recording) Finish(failure string, paths []string) {
	r.log.mu.Lock()
	defer r.log.mu.Unlock()
	if r.attached {
		end := &End{At: time.Now().UTC(), Error: shortened(failure)}
		end.Paths, end.Cut = clip(paths)
		r.flushLocked(end)
	}
}

// Started reports whether the guest has said that the command has a process.
func (r *Recording) Started() bool {
	r.log.mu.Lock()
	defer r.log.mu.Unlock()
	return r.pid != 0
}

// Detach says that the stream has ended. If the command has not, the guest keeps what follows.
func (r *Recording) Detach() {
	r.log.mu.Lock()
	defer r.log.mu.Unlock()
	r.flushLocked(nil)
	r.attached = false
}

func (r *Recording) flushLocked(end *End) {
	if r.news || end != nil {
		r.log.writeLocked(line{ID: r.ID, PID: r.pid, Output: r.output.From(r.written), Total: r.total, End: end})
	}
	r.output.Drop()
	r.written, r.news = r.total, false
	if end != nil {
		delete(r.log.open, r.ID)
		r.attached = false
	}
}

// Ask is guest.Client.Progress.
type Ask func(context.Context, guest.ProgressQuery) (map[string]guest.Progress, error)

// Settle writes what is known of the commands that are under way. It asks the guest only if there are some that no client listens to.
func (l *Log) Settle(ctx context.Context, ask Ask) {
	for some := range slices.Chunk(l.detached(), guest.MaxProgressQuery) {
		q := guest.ProgressQuery{}
		l.mu.Lock()
		for _, r := range some {
			q[r.ID] = r.written
		}
		l.mu.Unlock()
		known, err := ask(ctx, q)
		if err != nil && !errors.Is(err, guest.ErrOldAgent) {
			return
		}
		l.mu.Lock()
		for _, r := range some {
			if l.open[r.ID] == r {
				r.takeLocked(known)
			}
		}
		l.mu.Unlock()
	}
}

// detached writes what the streams have brought, and returns the commands without one.
func (l *Log) detached() (list []*Recording) {
	l.load()
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range l.open {
		if r.flushLocked(nil); !r.attached {
			list = append(list, r)
		}
	}
	return list
}

func (r *Recording) takeLocked(known map[string]guest.Progress) {
	progress, found := known[r.ID]
	if !found {
		r.flushLocked(&End{Error: "its end was not seen"})
		return
	}
	for _, c := range progress.Output {
		if c.Offset >= 0 && c.End() <= progress.Total && slices.Contains([]string{envd.Stdout, envd.Stderr, envd.PTY}, c.Stream) {
			r.output.Add(c)
		}
	}
	if progress.Total > r.total {
		r.total, r.news = progress.Total, true
	}
	if progress.End == nil {
		r.flushLocked(nil)
		return
	}
	at := progress.EndedAt
	if now := time.Now(); at.After(now) || at.Year() < 2000 { // a guest can claim any time
		at = now
	}
	r.flushLocked(endOf(*progress.End, at))
}

func (l *Log) load() {
	l.mu.Lock()
	loaded := l.loaded
	l.loaded = true
	l.mu.Unlock()
	if !loaded {
		content, _ := os.ReadFile(l.store.path(l.file)) // without one, nothing is unfinished
		l.Adopt(Fold([]Piece{{Content: content}}))
	}
}

// Adopt takes up the unfinished commands among entries, which an earlier process, another node or an ancestor has begun.
func (l *Log) Adopt(entries []*Entry) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range entries {
		if e.Kind == Command && e.End == nil && l.open[e.ID] == nil && len(l.open) < maxOpen && !l.capped {
			l.open[e.ID] = l.newRecording(e.ID, e.PID, e.Total)
		}
	}
}

// Branch is the point in a history from which the children of a fork go on.
type Branch struct {
	Part Part
	open []*Entry
}

// Branch must be called while the guest is stopped, so that the history has no more than the capture.
func (l *Log) Branch() Branch {
	l.load()
	l.mu.Lock()
	defer l.mu.Unlock()
	b := Branch{Part: l.file}
	for _, r := range slices.Collect(maps.Values(l.open)) {
		r.flushLocked(nil)
		b.open = append(b.open, &Entry{ID: r.ID, Action: Action{Kind: Command}, PID: r.pid, Total: r.total})
	}
	b.Part.Bytes = l.sizeLocked()
	return b
}
