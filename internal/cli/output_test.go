package cli

import (
	"encoding/json"
	"strings"
	"testing"
	"time"
	"unicode"

	"agentenv/httpapi"
	"agentenv/internal/history"
)

const hostile = "a\x1b]0;title\a\u009b2J\x7f\rb\u202e\n2027-01-01 00:00:00 root $ forged\r\n"

func expectHarmless(t *testing.T, text string) {
	t.Helper()
	if strings.ContainsFunc(strings.ReplaceAll(text, "\r\n", "\n"), func(r rune) bool { return r != '\n' && !unicode.IsGraphic(r) }) {
		t.Errorf("%q can steer a terminal", text)
	}
}

func TestVisibleJSONMeansTheSame(t *testing.T) {
	text, _ := json.Marshal(hostile)
	var back string
	expectHarmless(t, visible(string(text)))
	if err := json.Unmarshal([]byte(visible(string(text))), &back); err != nil || back != hostile {
		t.Errorf("got %q, %v", back, err)
	}
}

func TestAGuestCannotForgeALineOfAHistoryOrADiff(t *testing.T) {
	var out strings.Builder
	printEntry(&out, httpapi.HistoryEntry{
		Kind: history.Command, Command: hostile, User: hostile, Cwd: hostile, Error: hostile, Input: hostile, Output: []httpapi.OutputPart{{Stream: "stdout", Text: hostile}},
	})
	expectHarmless(t, out.String())
	for _, line := range strings.Split(strings.TrimSpace(out.String()), "\n")[1:] {
		if !strings.HasPrefix(line, "  ") {
			t.Errorf("%q passes for an entry", line)
		}
	}
	file := &httpapi.FileState{Path: hostile, Target: hostile}
	if line := changeLine(httpapi.FileChange{Change: "renamed", Old: file, New: file, What: []string{"target"}}); plain(line) != line {
		t.Errorf("got %q", line)
	}
}

func TestCpTellsTheRemoteSideFromALocalNameWithAColon(t *testing.T) {
	const id = "abcdefghijklmnopqrst"
	for remote, local := range map[string]string{id + ":x": "notes:v2", "abc:x": "My File:2", "team/name:tag:/x": "./a:b", id + ":": "/tmp/a:b", "a:b": "plain"} {
		if nearness(remote) >= nearness(local) {
			t.Errorf("%s is not taken for the remote side beside %s", remote, local)
		}
	}
}

func TestACommandStaysAfterAResumeThatTheJournalLearnsOfLate(t *testing.T) {
	at := func(second int64, message string) logLine { return logLine{time.Unix(second, 0), message} }
	got := withCommands([]logLine{at(3, "sandbox resumed state=running")}, []logLine{at(1, "sandbox resumed"), at(2, "process 7 started")})
	if len(got) != 2 || got[1].Message != "process 7 started" {
		t.Errorf("got %v", got)
	}
}
