package build

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"

	"agentenv/internal/durable"
)

// logFiles is the folder in which logs outlive the server. Each is JSON, one entry to a line. They are not synced.
type logFiles struct{ dir string }

func openLogFiles(dir string) (logFiles, error) {
	_, err := durable.OpenDir(dir)
	return logFiles{dir}, err
}

// logName starts with the format's version.
func logName(id string) string { return "1-" + id }

// create returns a log, which is only in memory if its file cannot be made.
func (lf logFiles) create(id string) *buildLog {
	file, err := os.OpenFile(filepath.Join(lf.dir, logName(id)), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		slog.Warn("a build's log will not outlive the server", "build_id", id, "error", err)
	}
	return &buildLog{file: file}
}

// page is like buildLog.page. A log whose file is gone is empty, and a line that a crash has cut short ends one.
func (lf logFiles) page(id string, offset, limit int) []LogEntry {
	entries := []LogEntry{}
	if id == "" {
		return entries
	}
	content, _ := os.ReadFile(filepath.Join(lf.dir, logName(id)))
	for line := range bytes.Lines(content) {
		if offset--; offset >= 0 {
			continue
		}
		var entry LogEntry
		if len(entries) == limit || json.Unmarshal(line, &entry) != nil {
			break
		}
		entries = append(entries, entry)
	}
	return entries
}

// keepOnly deletes the files that have no name in a set. One that stays is deleted at the next call.
func (lf logFiles) keepOnly(names map[string]bool) {
	files, _ := os.ReadDir(lf.dir)
	for _, file := range files {
		if !names[file.Name()] {
			_ = os.Remove(filepath.Join(lf.dir, file.Name()))
		}
	}
}
