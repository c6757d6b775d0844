package build

import (
	"fmt"
	"regexp"
	"strings"
)

// useDockerfile ends the errors about what an SDK's recipe cannot express.
const useDockerfile = "agentenv build takes any Dockerfile"

var variable = regexp.MustCompile(`\$(?:([a-zA-Z_]\w*)|\{([a-zA-Z_]\w*)(?:(:?[-+?]|##?|%%?|//?)((?:[^{}]|\{[^{}]*\})*))?\}|\{[^}]*\}?)`)

// expander replaces the variables in a step's arguments, in the forms that both Docker and E2B's shell have. No shell sees the text.
// As on E2B, quotes and backslashes are ordinary characters.
type expander struct {
	env map[string]string
	// unset is told of each variable that is replaced with nothing because it is not set.
	unset func(name string)
}

func (e expander) expand(text string) (result string, err error) {
	size := len(text)
	result = variable.ReplaceAllStringFunc(text, func(whole string) (value string) {
		if err != nil {
			return ""
		}
		m := variable.FindStringSubmatch(whole)
		if m[1]+m[2] == "" {
			err = fmt.Errorf("cannot expand %.80q: use $NAME or ${NAME}, the latter optionally with :-, :+, :?, #, %% or /", whole)
			return ""
		}
		value, err = e.parameter(m[1]+m[2], m[3], m[4])
		if size += len(value) - len(whole); size > maxText && err == nil {
			err = fmt.Errorf("%.80q expands to more than %d bytes", text, maxText)
		}
		return value
	})
	return result, err
}

// parameter returns ${NAME OPERATOR WORD}.
func (e expander) parameter(name, operator, word string) (string, error) {
	value, set := e.env[name]
	if rest, colon := strings.CutPrefix(operator, ":"); colon {
		operator, set = rest, value != ""
	}
	switch {
	case operator == "-" && !set, operator == "+" && set:
		return e.expand(word)
	case operator == "+":
		return "", nil
	case operator == "?" && !set:
		return "", fmt.Errorf("%s is not set: %.200s", name, word)
	case !set:
		e.unset(name)
		return "", nil
	case operator == "" || operator == "-" || operator == "?":
		return value, nil
	}
	return e.edit(value, operator, word)
}

// maxPattern keeps matching quick, whatever the pattern.
const maxPattern = 256

// edit removes a pattern from one end of a value, or replaces it.
func (e expander) edit(value, operator, word string) (_ string, err error) {
	var replacement string
	if operator[0] == '/' {
		word, replacement, _ = strings.Cut(word, "/")
	}
	if replacement, err = e.expand(replacement); err != nil {
		return "", err
	}
	if word, err = e.expand(word); err != nil || word == "" {
		return value, err
	}
	if len(word) > maxPattern || strings.ContainsAny(word+replacement, `[\'"`) || operator[0] == '/' && strings.ContainsAny(word[:1], "#%") {
		return "", fmt.Errorf("cannot use the pattern %.80q: it may have %d bytes, with * and ? as its only special characters; %s", word, maxPattern, useDockerfile)
	}
	star := ".*"
	if operator == "#" {
		star = ".*?"
	}
	glob := strings.NewReplacer(`\*`, star, `\?`, ".").Replace(regexp.QuoteMeta(word))
	// What is matched is replaced, but for the first group.
	pattern, err := regexp.Compile("(?s)" + map[string]string{
		"#": "^()" + glob, "##": "^()" + glob, "%": "^(.*)" + glob + "$", "%%": "^(.*?)" + glob + "$", "/": "^(.*?)" + glob, "//": "()" + glob,
	}[operator])
	if err != nil {
		return "", err
	}
	if len(pattern.FindAllStringIndex(value, -1))*len(replacement) > maxText {
		return "", fmt.Errorf("replacing %.80q gives more than %d bytes", word, maxText)
	}
	return pattern.ReplaceAllString(value, "${1}"+strings.ReplaceAll(replacement, "$", "$$")), nil
}
