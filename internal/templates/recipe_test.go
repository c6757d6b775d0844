package templates

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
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
		if json.Unmarshal([]byte(text), &s) != nil || s.flaw() != "" {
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

func TestEachTagStaysWithTheBuildThatLastTookIt(t *testing.T) {
	for seed := range uint64(200) {
		rng, owners := rand.New(rand.NewPCG(seed, 0)), map[string]string{}
		var template Template
		for n := range 40 {
			tag, build := fmt.Sprint("t", rng.IntN(5)), Build{ID: fmt.Sprint(n), Built: []*Built{nil, {}}[rng.IntN(2)]}
			if len(template.Builds) > 0 && rng.IntN(3) == 0 {
				build = template.Builds[rng.IntN(len(template.Builds))]
			}
			if rng.IntN(5) == 0 {
				template = template.without([]string{tag})
				delete(owners, tag)
			} else {
				build.Tags, owners[tag] = append(slices.Clone(build.Tags), tag), build.ID
				template, _ = template.with(build)
			}
			tags, untagged := 0, 0
			for _, b := range template.Builds {
				if tags += len(b.Tags); len(b.Tags) == 0 {
					untagged++
				}
				if slices.ContainsFunc(b.Tags, func(tag string) bool { return owners[tag] != b.ID }) || b.Built == nil && len(b.Tags) == 0 {
					t.Fatalf("seed %d: %+v, though %v", seed, b, owners)
				}
			}
			if tags != len(owners) || untagged > maxUntagged {
				t.Fatalf("seed %d: %+v, though %v", seed, template.Builds, owners)
			}
		}
	}
}
