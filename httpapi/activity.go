package httpapi

import (
	"encoding/json"
	"math"
	"net/http"
	"slices"
	"strconv"
	"time"

	"agentenv/internal/guest"
)

// number reads a query parameter that is a whole number and not negative.
func number(r *http.Request, name string, fallback int64) (int64, error) {
	text := r.URL.Query().Get(name)
	if text == "" {
		return fallback, nil
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < 0 {
		return 0, badRequest("%s must be a whole number that is not negative, not %.40q", name, text)
	}
	return n, nil
}

// flag reads a query parameter that is true or false.
func flag(r *http.Request, name string, fallback bool) (bool, error) {
	text := r.URL.Query().Get(name)
	if text == "" {
		return fallback, nil
	}
	value, err := strconv.ParseBool(text)
	if err != nil {
		return false, badRequest("%s must be true or false, not %.40q", name, text)
	}
	return value, nil
}

type metric struct {
	Timestamp time.Time `json:"timestamp"`
	guest.Sample
}

func (h sandboxRoutes) metrics(w http.ResponseWriter, r *http.Request, id string) error {
	from, err := number(r, "start", 0)
	if err != nil {
		return err
	}
	to, err := number(r, "end", math.MaxInt64)
	if err != nil {
		return err
	}
	samples, err := h.Manager.Registry.Metrics(r.Context(), id, from, to)
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, renderAll(samples, func(s guest.Sample) metric {
		return metric{time.Unix(min(max(s.Unix, 0), math.MaxUint32), 0).UTC(), s} // a guest can claim any time
	}))
}

func (h sandboxRoutes) cost(w http.ResponseWriter, r *http.Request, id string) error {
	cost, err := h.Costs.Of(r.Context(), id)
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, cost)
}

type logEntry struct {
	Timestamp time.Time         `json:"timestamp"`
	Level     string            `json:"level"`
	Message   string            `json:"message"`
	Fields    map[string]string `json:"fields"`
}

// logLine is the older form of an entry, which E2B's CLI reads.
type logLine struct {
	Timestamp time.Time `json:"timestamp"`
	Line      string    `json:"line"`
}

func (h sandboxRoutes) logs(w http.ResponseWriter, r *http.Request, id string) error {
	lines, err := h.Manager.Registry.Log(r.Context(), id)
	if err != nil {
		return err
	}
	return writeLog(w, r, lines)
}

func writeLog(w http.ResponseWriter, r *http.Request, lines []guest.LogLine) error {
	start, err := number(r, "start", 0)
	if err != nil {
		return err
	}
	limit, err := number(r, "limit", 1000)
	if err != nil {
		return err
	}
	lines = slices.DeleteFunc(lines, func(l guest.LogLine) bool { return l.Time.UnixMilli() < start })
	entries := renderAll(lines[:min(int64(len(lines)), limit)], func(l guest.LogLine) logEntry {
		return logEntry{l.Time, "info", l.Message, map[string]string{}}
	})
	return writeJSON(w, http.StatusOK, map[string]any{"logEntries": entries, "logs": renderAll(entries, func(e logEntry) logLine {
		line, _ := json.Marshal(map[string]string{"level": e.Level, "message": e.Message}) // strings always encode
		return logLine{e.Timestamp, string(line)}
	})})
}
