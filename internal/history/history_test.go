package history

import (
	"bytes"
	"context"
	"os"
	"strings"
	"testing"
	"time"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
)

func newStore(t *testing.T) *Store {
	t.Helper()
	return New(Config{Dir: t.TempDir(), Keep: time.Hour, MaxBytes: 1 << 30})
}

func read(t *testing.T, s *Store, id string) (entries []*Entry, size int) {
	t.Helper()
	files, err := s.Read(Part{Sandbox: id}, true)
	if err != nil {
		t.Fatal(err)
	}
	return Fold([]Piece{{Sandbox: id, Content: files[0]}}), len(files[0])
}

func begin(l *Log, script string, output []byte) *Recording {
	r := l.Begin(Action{Kind: Command, Args: []string{script}})
	r.Observe(envd.Event{Start: &envd.Selector{PID: 7}})
	r.Observe(envd.Event{Data: &envd.Output{Stdout: output}})
	return r
}

func run(l *Log, script string, output []byte) {
	begin(l, script, output).Observe(envd.Event{End: &envd.End{Exited: true}})
}

func outputOf(e *Entry) (text string) {
	for _, c := range e.Output.From(0) {
		text += string(c.Data)
	}
	return text
}

func TestALongOutputKeepsItsTwoEnds(t *testing.T) {
	s := newStore(t)
	r, filler := begin(s.Log("box", 0), "flood", []byte("first")), bytes.Repeat([]byte{'x'}, 1<<20)
	for range 1024 {
		r.Observe(envd.Event{Data: &envd.Output{Stdout: filler}})
	}
	r.Observe(envd.Event{Data: &envd.Output{Stderr: []byte("last")}})
	r.Observe(envd.Event{End: &envd.End{Exited: true}})
	entries, size := read(t, s, "box")
	if text := outputOf(entries[0]); len(text) != 2*guest.KeptOutput || !strings.HasPrefix(text, "first") || !strings.HasSuffix(text, "last") || entries[0].Total != 1<<30+9 || size > 100<<10 {
		t.Errorf("kept %d of %d bytes in a file of %d", len(text), entries[0].Total, size)
	}
}

func TestAFullHistoryDropsOutputFirstAndThenSaysThatItEnds(t *testing.T) {
	s, long := newStore(t), strings.Repeat("x", maxText)
	for range 600 {
		run(s.Log("box", 0), long, []byte(long))
	}
	entries, size := read(t, s, "box")
	first, late, last := entries[0], entries[len(entries)-3], entries[len(entries)-1]
	if outputOf(first) == "" || !first.Cut || outputOf(late) != "" || late.Total != maxText || last.Kind != Cut || size > maxFile+2*maxText {
		t.Errorf("%d entries in %d bytes, the last a %s", len(entries), size, last.Kind)
	}
}

func TestWhatCouldNotBeWrittenIsMarkedAndATornLineSpoilsNoOther(t *testing.T) {
	s := newStore(t)
	run(s.Log("box", 0), "one", nil)
	if err := s.write(s.path(Part{Sandbox: "box"}), []byte("\n{\"id\":\"to"), os.O_APPEND); err != nil {
		t.Fatal(err)
	}
	s.SetDiskFull(true)
	run(s.Log("box", 0), "two", nil)
	s.SetDiskFull(false)
	run(s.Log("box", 0), "three", nil)
	if entries, _ := read(t, s, "box"); len(entries) != 3 || entries[1].Kind != Cut || entries[2].Args[0] != "three" {
		t.Errorf("got %+v", entries)
	}
}

func TestTheNextProcessAsksTheGuestAboutWhatWasLeftRunning(t *testing.T) {
	s := newStore(t)
	r := begin(s.Log("box", 0), "daemon", []byte("seen "))
	r.Detach()
	begin(s.Log("box", 0), "forgotten", nil).Detach()
	s = New(s.Config)
	s.Log("box", 0).Settle(t.Context(), func(_ context.Context, q guest.ProgressQuery) (map[string]guest.Progress, error) {
		missed := []envd.Chunk{{Stream: envd.Stdout, Offset: 0, Data: []byte("FAKE ")}, {Stream: envd.Stdout, Offset: q[r.ID], Data: []byte("missed")}}
		return map[string]guest.Progress{r.ID: {Output: missed, Total: 11, End: &envd.End{Exited: true, ExitCode: 3}}}, nil
	})
	entries, _ := read(t, s, "box")
	if outputOf(entries[0]) != "seen missed" || *entries[0].End.ExitCode != 3 || entries[1].End.Error == "" {
		t.Errorf("got %q, %+v and %+v", outputOf(entries[0]), entries[0].End, entries[1].End)
	}
}

func TestASweepKeepsWhatIsNeededAndThenTheNewest(t *testing.T) {
	s := newStore(t)
	for id, age := range map[string]time.Duration{"needed": 9 * time.Hour, "expired": 3 * time.Hour, "older": 50 * time.Minute, "newer": 40 * time.Minute} {
		run(s.Log(id, 0), "true", nil)
		if err := os.Chtimes(s.path(Part{Sandbox: id}), time.Time{}, time.Now().Add(-age)); err != nil {
			t.Fatal(err)
		}
	}
	for _, step := range []struct {
		limit int64
		want  string
	}{{1 << 30, "needed older newer "}, {3*blockSize - 1, "needed newer "}, {1, "needed "}} {
		s.MaxBytes = step.limit
		left, err := "", s.Sweep(map[string]bool{"needed": true}, nil)
		for _, id := range []string{"needed", "expired", "older", "newer"} {
			if _, size := read(t, s, id); size > 0 {
				left += id + " "
			}
		}
		if left != step.want || err != nil {
			t.Errorf("within %d bytes: %q, %v", step.limit, left, err)
		}
	}
}
