package settings

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"
)

func parse(content []byte) (Settings, error) {
	s := defaults()
	if bytes.HasPrefix(content, []byte("\xff\xfe")) || bytes.HasPrefix(content, []byte("\xfe\xff")) {
		return s, errors.New("the file is UTF-16; save it as UTF-8")
	}
	content = bytes.TrimPrefix(content, []byte("\ufeff"))
	var written map[string]any
	if err := toml.Unmarshal(content, &written); err != nil {
		return s, explainSyntax(string(content), err)
	}
	s.lines = findLines(content)
	if err := s.addLines(checkTypes(written)...); err != nil {
		return s, err
	}
	err := toml.Unmarshal(content, &s)
	return s, err
}

// explainSyntax quotes the line, and names the character at fault, of which the decoder sees only the first byte.
func explainSyntax(content string, err error) error {
	bad, ok := errors.AsType[*toml.DecodeError](err)
	if !ok {
		return err
	}
	number, column := bad.Position()
	line := strings.TrimSuffix(strings.Split(content, "\n")[number-1], "\r")
	rest := line[min(column-1, len(line)):]
	culprit, _ := utf8.DecodeRuneInString(rest)
	cause := strings.TrimPrefix(bad.Error(), "toml: ")
	curly := strings.IndexAny(line, curlyQuotes)
	switch {
	case !utf8.ValidString(line):
		cause = "it is not UTF-8; save the file as that"
	case culprit == '\r':
		cause = "a line ends in a carriage return alone; save the file with LF or CRLF"
	case rest == "" && curly >= 0: // it was meant to end the text
		culprit, _ = utf8.DecodeRuneInString(line[curly:])
		cause = explainCharacter(culprit)
	case rest != "" && culprit > unicode.MaxASCII:
		cause = explainCharacter(culprit)
	case culprit == ',':
		cause += "; a number takes a decimal point and no comma"
	}
	return fmt.Errorf("line %d (%.80q): %s", number, strings.Trim(line, " \t"), cause)
}

const curlyQuotes = "“”„‘’‚«»"

func explainCharacter(c rune) string {
	switch {
	case strings.ContainsRune(curlyQuotes, c):
		return fmt.Sprintf(`%#U is a typographic quote; type " instead`, c)
	case unicode.IsSpace(c):
		return fmt.Sprintf("%U is a no-break or other special space; type a plain one instead", c)
	case !unicode.IsGraphic(c):
		return fmt.Sprintf("%U is an invisible character; delete it", c)
	}
	return fmt.Sprintf("%#U cannot stand here", c)
}

func findLines(content []byte) map[string]int {
	lines := map[string]int{}
	var p unstable.Parser
	var table []string
	p.Reset(content)
	for p.NextExpression() {
		var key []string
		var line int
		for parts := p.Expression().Key(); parts.Next(); {
			key = append(key, strings.ToLower(string(parts.Node().Data)))
			line = p.Shape(parts.Node().Raw).Start.Line
		}
		if p.Expression().Kind != unstable.KeyValue {
			table, key = key, nil
		}
		lines[strings.Join(slices.Concat(table, key), ".")] = line
	}
	return lines
}
