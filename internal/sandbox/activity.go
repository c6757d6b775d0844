package sandbox

import (
	"cmp"
	"context"
	"log/slog"
	"regexp"
	"slices"
	"time"

	"agentenv/internal/guest"
)

// A record keeps this many lines, of which a pause adds at most maxKeptConsole from the console.
const maxHistory, maxKeptConsole = 64, 16

func logChange(before, after Sandbox, change string) {
	level := slog.LevelInfo
	if after.State == Lost {
		level = slog.LevelWarn
	}
	fields := []any{"sandbox_id", after.ID, "state", cmp.Or(after.State, "gone")}
	if slot := cmp.Or(after.Slot, before.Slot); slot != "" {
		fields = append(fields, "slot", slot)
	}
	slog.Log(context.Background(), level, change, fields...)
}

func (s Sandbox) describeChange(ev event, from State) string {
	switch {
	case ev == rollBack:
		return "rolled back to its state of " + s.Saved.At.Format(time.RFC3339)
	case ev == restart:
		return "started from the disk that it was lost with"
	case s.State == absent:
		return s.Reason
	case s.State == Lost:
		return "lost: " + s.Reason
	case s.State == Paused && s.Pause.DiskOnly:
		return "paused, keeping only its disk"
	case s.State == Paused && s.Saved.Unresponsive:
		return "paused while its guest was not answering"
	case s.State == Paused && s.Pause.Pressure:
		return "paused, because the host is short of memory"
	case s.State == Paused && s.Pause.Moving:
		return "paused, to move to another node"
	case s.State == Paused && s.Pause.Remaining != 0:
		return "paused, because the store or the host is stopping"
	case s.State == Paused:
		return "paused"
	case from == Paused:
		return "resumed"
	case s.ParentID != "":
		return "forked from " + s.ParentID
	}
	return "created from template " + s.TemplateID
}

func (s *Sandbox) remember(lines ...guest.LogLine) {
	all := slices.Concat(s.History, lines)
	s.History = all[max(0, len(all)-maxHistory):]
}

// activity asks a sandbox's guest for its metrics or its log. A sandbox that is not running has none.
func (r *Registry) activity(ctx context.Context, id string, q guest.ActivityQuery) (s Sandbox, a guest.Activity, err error) {
	_, s, vm := r.lookUp(id)
	if vm == nil {
		return s, a, s.missing(id)
	}
	if a, err = vm.Activity(ctx, q); err != nil && vm.Life().Err() != nil { // it was paused or killed meanwhile
		s, err = r.Get(id)
	}
	return s, a, err
}

// Metrics returns the samples of the last running hour that lie in a range of Unix seconds.
func (r *Registry) Metrics(ctx context.Context, id string, from, to int64) ([]guest.Sample, error) {
	_, a, err := r.activity(ctx, id, guest.ActivityQuery{From: from, To: to})
	return a.Samples, err
}

// afterStarts corrects for the lag of a guest's clock, which can date a line just before the start that it followed.
func afterStarts(log, history []guest.LogLine) []guest.LogLine {
	for i, line := range log {
		next := slices.IndexFunc(history, func(h guest.LogLine) bool { return h.Time.After(line.Time) })
		if next >= 0 && isStart.MatchString(history[next].Message) {
			log[i].Time = history[next].Time
		}
	}
	return log
}

var isStart = regexp.MustCompile(`^sandbox (created|forked|resumed)`)

// Log returns a sandbox's changes of state, its console and, if its guest can tell, its commands, oldest first.
func (r *Registry) Log(ctx context.Context, id string) ([]guest.LogLine, error) {
	s, a, err := r.activity(ctx, id, guest.ActivityQuery{Log: true})
	if s.State == absent {
		return nil, err
	}
	lines := slices.Concat(s.History, afterStarts(a.Log, s.History))
	if _, _, vm := r.lookUp(id); vm != nil {
		lines = append(lines, vm.Console(ctx)...)
	}
	slices.SortStableFunc(lines, func(a, b guest.LogLine) int { return a.Time.Compare(b.Time) })
	return lines, nil
}
