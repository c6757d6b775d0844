package build

import (
	"bytes"
	"fmt"
	"strings"
	"sync"
	"time"
)

const (
	// maxOutput bounds what a build's log keeps of its commands. Its own few lines are always kept.
	maxOutput = 2 << 20
	maxLine   = 4 << 10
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
}

func (l *buildLog) enter(step string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.step = step
}

func (l *buildLog) say(level, format string, args ...any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries = append(l.entries, LogEntry{time.Now().UTC(), level, fmt.Sprintf(format, args...), l.step})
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
	if l == nil {
		return []LogEntry{}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	rest := l.entries[min(offset, len(l.entries)):]
	return append([]LogEntry{}, rest[:min(limit, len(rest))]...)
}

// lines passes a stream to a log, if it has one, and remembers how it ended.
type lines struct {
	log           *buildLog
	partial, tail []byte
}

func (w *lines) Write(p []byte) (int, error) {
	w.tail = append(w.tail, p...)
	w.tail = w.tail[max(0, len(w.tail)-maxLine/2):]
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
		w.log.sayOutput(w.partial)
	}
	w.partial = w.partial[:0]
}

func (w *lines) end() string { return strings.TrimSpace(string(w.tail)) }
