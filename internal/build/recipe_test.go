package build

import (
	"encoding/json"
	"strings"
	"testing"
)

var quietly = expander{map[string]string{"A": "1", "EMPTY": "", "V": "3.13.1", "LONG": strings.Repeat("x", maxText/2+1)}, func(string) {}}

func TestExpand(t *testing.T) {
	for text, want := range map[string]string{
		"$A/${A}x/$Ax": "1/1x/", "${NO:-a b}${A:-c}": "a b1", "${EMPTY-a}${EMPTY:-b}": "b", "${A:+:${A}}${NO:+x}${EMPTY+y}": ":1y",
		"$ $1 $(id) `id` a$": "$ $1 $(id) `id` a$", "${A": "error", "$LONG$LONG": "error", "${#A}": "error", "${A:1}": "error",
		"${V%.*} ${V%%.*} ${V#*.} ${V##*.} ${V%x}": "3.13 3 13.1 1 3.13.1", "${V/./-} ${V//./-} ${V//.} ${V/?3/$A}": "3-13.1 3-13-1 3131 3.1.1",
		"${A:?no}": "1", "${EMPTY?no}": "", "${EMPTY:?no}": "error", "${V%[0-9]}": "error", "${LONG//x/$LONG}": "error",
	} {
		got, err := quietly.expand(text)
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
			if got, err := quietly.expand(arg); err == nil && len(got) > maxText {
				t.Fatalf("%q has grown to %d bytes", arg, len(got))
			}
		}
	})
}
