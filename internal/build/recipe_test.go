package build

import (
	"encoding/json"
	"strings"
	"testing"
)

var someEnv = map[string]string{"A": "1", "EMPTY": "", "LONG": strings.Repeat("x", maxText/2+1)}

func TestExpand(t *testing.T) {
	for text, want := range map[string]string{
		"$A/${A}x/$Ax": "1/1x/", "${NO:-a b}${A:-c}": "a b1", "${EMPTY-a}${EMPTY:-b}": "b", "${A:+:${A}}${NO:+x}${EMPTY+y}": ":1y",
		"$ $1 $(id) `id` a$": "$ $1 $(id) `id` a$", "${A%.x}": "error", "${A": "error", "$LONG$LONG": "error",
	} {
		got, err := expand(text, someEnv)
		if err != nil {
			got = "error"
		}
		if got != want {
			t.Errorf("%q gives %.40q (%v), not %q", text, got, err, want)
		}
	}
}

func FuzzSteps(f *testing.F) {
	f.Add(`{"type":"ENV","args":["B","${A:-${C}}"]}`)
	f.Add(`{"type":"COPY","args":["a","b","","0755"],"filesHash":"ab"}`)
	f.Fuzz(func(t *testing.T, text string) {
		var s Step
		if json.Unmarshal([]byte(text), &s) != nil || s.problem() != "" {
			return
		}
		if s.Type == stepCopy && strings.ContainsAny(s.FilesHash, "/.") || strings.Contains(s.String(), "\n") {
			t.Fatalf("%+v has passed", s)
		}
		for _, arg := range s.Args {
			if got, err := expand(arg, someEnv); err == nil && len(got) > maxText {
				t.Fatalf("%q has grown to %d bytes", arg, len(got))
			}
		}
	})
}
