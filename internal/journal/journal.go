// Package journal sends log records to journald, with each attribute as a field: sandbox_id becomes SANDBOX_ID.
package journal

import (
	"context"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"strings"

	sd "github.com/coreos/go-systemd/v22/journal"
)

// NewHandler returns a handler for the journal if standard error leads there, and otherwise one that writes text to it.
func NewHandler(level slog.Level) slog.Handler {
	text := slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level})
	if connected, _ := sd.StderrIsJournalStream(); !connected {
		return text
	}
	return handler{Handler: text}
}

// handler falls back on the text handler that it embeds.
type handler struct {
	slog.Handler
	attrs []slog.Attr
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return handler{h.Handler.WithAttrs(attrs), slices.Concat(h.attrs, attrs)}
}

func (h handler) Handle(ctx context.Context, r slog.Record) error {
	var message strings.Builder
	message.WriteString(r.Message)
	fields := map[string]string{"SYSLOG_IDENTIFIER": "agentenv"}
	// The message repeats the fields, since journalctl shows only that.
	for _, attr := range slices.AppendSeq(slices.Clone(h.attrs), r.Attrs) {
		value := attr.Value.Resolve().String()
		fields[strings.ToUpper(attr.Key)] = value
		if quoted := strconv.Quote(value); len(quoted) > len(value)+2 || strings.ContainsAny(value, " =") {
			value = quoted
		}
		message.WriteString(" " + attr.Key + "=" + value)
	}
	if sd.Send(message.String(), priority(r.Level), fields) != nil {
		return h.Handler.Handle(ctx, r)
	}
	return nil
}

func priority(level slog.Level) sd.Priority {
	switch {
	case level >= slog.LevelError:
		return sd.PriErr
	case level >= slog.LevelWarn:
		return sd.PriWarning
	case level >= slog.LevelInfo:
		return sd.PriInfo
	}
	return sd.PriDebug
}
