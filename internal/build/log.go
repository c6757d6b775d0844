package build

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"
)

const (
	// maxOutput bounds what a build's log keeps of its commands. Its own few lines are always kept.
	maxOutput = 2 << 20
	maxLine   = 4 << 10
	// maxTail is how much of the end of a stream is remembered.
	maxTail = 64 << 10
	// entryCost is what an entry takes besides its text.
	entryCost = 64
)

// LogEntry is a line of a build's log.
type LogEntry struct {
	Timestamp time.Time `json:"timestamp"`
	Level     string    `json:"level"`
	Message   string    `json:"message"`
	Step      string    `json:"step,omitempty"`
}

type buildLog struct {
	mu      sync.Mutex
	entries []LogEntry
	output  int
	step    string
	// file gets each entry too, unless it is nil.
	file *os.File
}

func (l *buildLog) enter(step string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.step = step
}

func (l *buildLog) say(level, format string, args ...any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	entry := LogEntry{time.Now().UTC(), level, fmt.Sprintf(format, args...), l.step}
	l.entries = append(l.entries, entry)
	// After a failed write the file gets no more, so that it has no gap.
	if l.file != nil && json.NewEncoder(l.file).Encode(entry) != nil {
		l.closeLocked()
	}
}

func (l *buildLog) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closeLocked()
}

func (l *buildLog) closeLocked() {
	if l.file != nil {
		_ = l.file.Close()
		l.file = nil
	}
}

func (l *buildLog) sayOutput(line []byte) {
	l.mu.Lock()
	before := l.output
	l.output += len(line) + entryCost
	over := l.output > maxOutput
	l.mu.Unlock()
	if !over {
		l.say("info", "%s", bytes.TrimRight(line, "\r\n"))
	} else if before <= maxOutput {
		l.say("warn", "The commands have printed more than %d MiB; the rest is left out", maxOutput>>20)
	}
}

func (l *buildLog) page(offset, limit int) []LogEntry {
	l.mu.Lock()
	defer l.mu.Unlock()
	rest := l.entries[min(offset, len(l.entries)):]
	return append([]LogEntry{}, rest[:min(limit, len(rest))]...)
}

// lines passes a stream to a log, if it has one, and remembers how it ended.
type lines struct {
	log           *buildLog
	partial, tail []byte
	// edit, if set, changes each line of the log.
	edit func(string) string
}

func (w *lines) Write(p []byte) (int, error) {
	w.tail = append(w.tail, p...)
	w.tail = w.tail[max(0, len(w.tail)-maxTail):]
	for line := range bytes.Lines(p) {
		w.partial = append(w.partial, line[:min(len(line), maxLine-len(w.partial))]...)
		if line[len(line)-1] == '\n' {
			w.flush()
		}
	}
	return len(p), nil
}

func (w *lines) flush() {
	if len(w.partial) > 0 && w.log != nil {
		if w.edit != nil {
			w.partial = []byte(w.edit(string(w.partial)))
		}
		w.log.sayOutput(w.partial)
	}
	w.partial = w.partial[:0]
}

// end returns the last of the stream, in a length that suits an error.
func (w *lines) end() string { return lastOf(string(w.tail)) }

func lastOf(text string) string { return strings.TrimSpace(text[max(0, len(text)-maxLine/2):]) }
