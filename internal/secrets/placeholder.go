package secrets

import (
	"fmt"
	"regexp"
	"strings"
)

const (
	secretPrefix = "${e2b.secrets."
	tokenPrefix  = "${e2b.identity.tokens."
	// randomPrefix starts a reference that is not a name. No name has a dot.
	randomPrefix = "v2."
)

var (
	placeholderStart = regexp.MustCompile(regexp.QuoteMeta(secretPrefix) + "|" + regexp.QuoteMeta(tokenPrefix))
	validName        = regexp.MustCompile(`^[a-zA-Z0-9_-]{1,128}$`)
)

// ValidTokenName reports whether a placeholder could name such a token.
func ValidTokenName(name string) bool {
	return name != "" && len(name) <= 128 && !strings.ContainsFunc(name, func(r rune) bool { return r == '{' || r == '}' || r < ' ' || r == 0x7f })
}

// Placeholder stands for a secret's value, or for an identity token, in the value of a header.
type Placeholder struct {
	IsToken bool
	// Name is a token's name, or a secret's in lower case, or a secret's random reference.
	Name string
}

// Expand replaces each placeholder in a text with what fill returns, which is not searched again. Any other ${...} is text.
func Expand(text string, fill func(Placeholder) (string, error)) (string, error) {
	var out strings.Builder
	for {
		at := placeholderStart.FindStringIndex(text)
		if at == nil {
			return out.String() + text, nil
		}
		prefix := text[at[0]:at[1]]
		name, rest, closed := strings.Cut(text[at[1]:], "}")
		p := Placeholder{IsToken: prefix == tokenPrefix, Name: name}
		valid := ValidTokenName(name)
		if !p.IsToken {
			valid, p.Name = validName.MatchString(strings.TrimPrefix(name, randomPrefix)), strings.ToLower(name)
		}
		if !closed || !valid {
			return "", fmt.Errorf("a placeholder that starts with %s needs a valid name and then a }", prefix)
		}
		value, err := fill(p)
		if err != nil {
			return "", err
		}
		out.WriteString(text[:at[0]] + value)
		text = rest
	}
}
