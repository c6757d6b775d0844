package build

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"agentenv/imagecache"
	"agentenv/internal/templates"
)

const (
	maxSteps = 1000
	// Linux passes no longer argument or variable to a program.
	maxText = 128<<10 - 2048
)

// Recipe says how to build a template. Exactly one of Image and Template is where it starts.
type Recipe struct {
	Image    *imagecache.Remote
	Template string
	Steps    []Step
	// Start runs after the steps, and the snapshot is taken once Ready succeeds.
	Start, Ready string
	// Force leaves the cache out.
	Force bool
}

// Step is one instruction, as E2B's SDKs send it.
type Step struct {
	Type string   `json:"type"`
	Args []string `json:"args"`
	// FilesHash names the upload of a COPY.
	FilesHash string `json:"filesHash"`
	// Force runs it, and so all that follow, even if it is cached.
	Force bool `json:"force"`
}

// The types of step.
const (
	stepRun     = "RUN"
	stepCopy    = "COPY"
	stepEnv     = "ENV"
	stepWorkdir = "WORKDIR"
	stepUser    = "USER"
)

func (s Step) arg(i int) string {
	if i < len(s.Args) {
		return s.Args[i]
	}
	return ""
}

// String leaves out the values of variables, which may be secrets.
func (s Step) String() string {
	words := slices.Clone(s.Args)
	for i := 1; s.Type == stepEnv && i < len(words); i += 2 {
		words[i] = ""
	}
	return fmt.Sprintf("%s %.500s", s.Type, strings.Join(strings.Fields(strings.Join(words, " ")), " "))
}

func badText(text string) bool { return len(text) > maxText || strings.Contains(text, "\x00") }

var validHash = regexp.MustCompile(`^[a-zA-Z0-9]{1,128}$`)

func (s Step) mode() (*uint32, error) {
	if s.arg(3) == "" {
		return nil, nil
	}
	mode, err := strconv.ParseUint(s.arg(3), 8, 12)
	return new(uint32(mode)), err
}

// problem says what is wrong with a step, if anything.
func (s Step) problem() string {
	n := len(s.Args)
	_, badMode := s.mode()
	switch {
	case slices.ContainsFunc(s.Args, badText):
		return fmt.Sprintf("an argument has a NUL, or more than %d bytes", maxText)
	case s.Type == stepRun && (n < 1 || n > 2):
		return "RUN takes a command, and optionally a user"
	case s.Type == stepCopy && (n > 4 || s.arg(0) == "" || s.arg(1) == "" || badMode != nil || !validHash.MatchString(s.FilesHash)):
		return "COPY takes a source, a target, optionally an owner and an octal mode, and a filesHash"
	case (s.Type == stepWorkdir || s.Type == stepUser) && (n != 1 || s.arg(0) == ""):
		return s.Type + " takes one argument"
	case s.Type == stepEnv:
		for i := 0; i < n; i += 2 {
			if i+1 == n || s.Args[i] == "" || strings.Contains(s.Args[i], "=") {
				return "ENV takes pairs of a name, without '=', and a value"
			}
		}
	case !slices.Contains([]string{stepRun, stepCopy, stepWorkdir, stepUser}, s.Type):
		return fmt.Sprintf("there is no type %.40q; use RUN, COPY, ENV, WORKDIR or USER", s.Type)
	}
	return ""
}

func (r Recipe) check() error {
	switch {
	case (r.Image == nil) == (r.Template == ""):
		return fmt.Errorf("%w build: it needs either fromImage or fromTemplate", templates.ErrInvalid)
	case len(r.Steps) > maxSteps:
		return fmt.Errorf("%w build: it has %d steps, and the limit is %d", templates.ErrInvalid, len(r.Steps), maxSteps)
	case badText(r.Start) || badText(r.Ready):
		return fmt.Errorf("%w start or ready command: it has a NUL, or more than %d bytes", templates.ErrInvalid, maxText)
	}
	for i, s := range r.Steps {
		if problem := s.problem(); problem != "" {
			return fmt.Errorf("%w step %d: %s", templates.ErrInvalid, i+1, problem)
		}
	}
	if r.Image != nil {
		_, err := imagecache.ParseReference(r.Image.Reference)
		return err
	}
	return nil
}

var variable = regexp.MustCompile(`\$(?:([a-zA-Z_]\w*)|\{([a-zA-Z_]\w*)(?:(:?[-+])((?:[^{}]|\{[^{}]*\})*))?\}|\{[^}]*\}?)`)

// expand replaces $NAME, ${NAME}, ${NAME:-other} and ${NAME:+other}. No shell sees the text.
func expand(text string, env map[string]string) (result string, err error) {
	size := len(text)
	result = variable.ReplaceAllStringFunc(text, func(whole string) string {
		m := variable.FindStringSubmatch(whole)
		value, set := env[m[1]+m[2]]
		set = set && (value != "" || !strings.HasPrefix(m[3], ":"))
		switch {
		case err != nil:
			return ""
		case m[1]+m[2] == "":
			err = fmt.Errorf("cannot expand %.80q: use $NAME, ${NAME}, ${NAME:-other} or ${NAME:+other}", whole)
		case strings.HasSuffix(m[3], "-") && !set, strings.HasSuffix(m[3], "+") && set:
			value, err = expand(m[4], env)
		case strings.HasSuffix(m[3], "+"):
			value = ""
		}
		size += len(value) - len(whole)
		if size > maxText && err == nil {
			err = fmt.Errorf("%.80q expands to more than %d bytes", text, maxText)
		}
		return value
	})
	return result, err
}

// footprint estimates the memory that the recipe takes.
func (r Recipe) footprint() int {
	const perString = 32
	bytes := len(r.Start) + len(r.Ready) + len(r.Template)
	if r.Image != nil && r.Image.Auth != nil {
		bytes += len(r.Image.Auth.Username) + len(r.Image.Auth.Password)
	}
	for _, s := range r.Steps {
		bytes += 4*perString + len(s.FilesHash)
		for _, arg := range s.Args {
			bytes += perString + len(arg)
		}
	}
	return bytes
}
