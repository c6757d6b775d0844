package secrets

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
)

func show(p Placeholder) (string, error) { return fmt.Sprintf("<%v %s>", p.IsToken, p.Name), nil }

func TestPlaceholders(t *testing.T) {
	for text, want := range map[string]string{
		"Bearer ${e2b.secrets.My-Key}":                  "Bearer <false my-key>",
		"${e2b.secrets.a}:${e2b.identity.tokens.Aws.1}": "<false a>:<true Aws.1>",
		"${e2b.secrets.v2.0af}}":                        "<false v2.0af>}",
		"${HOME} ${e2b.other.a} ${":                     "${HOME} ${e2b.other.a} ${",
		"${e2b.secrets.a":                               "", "${e2b.secrets.}": "", "${e2b.secrets.a b}": "", "${e2b.secrets.a.b}": "",
		"${e2b.secrets.${e2b.secrets.a}}": "", "${e2b.identity.tokens.${e2b.secrets.a}}": "",
	} {
		if got, err := Expand(text, show); got != want || (err != nil) != (want == "") {
			t.Errorf("%q gave %q and %v", text, got, err)
		}
	}
}

// A value is never searched for placeholders, or one secret could be made to reveal another.
func TestExpandingKeepsTextAndValuesAsTheyAre(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	const value = "${e2b.secrets.other}"
	for range 2000 {
		var text, want strings.Builder
		for range random.IntN(8) {
			part := []string{"$", "{", "}", "${e2b.", " é", "${e2b.secrets.a}", "${e2b.identity.tokens.b}"}[random.IntN(7)]
			text.WriteString(part)
			if len(part) > len("${e2b.") {
				part = value
			}
			want.WriteString(part)
		}
		if got, err := Expand(text.String(), func(Placeholder) (string, error) { return value, nil }); err != nil || got != want.String() {
			t.Fatalf("%q gave %q and %v", text.String(), got, err)
		}
	}
}
