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

// Recipe says how to build a template. It is either a Dockerfile, or steps that start from one of Image and Template.
type Recipe struct {
	Dockerfile *Dockerfile
	Image      *imagecache.Remote
	Template   string
	Steps      []Step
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
		return fmt.Sprintf("there is no type %.40q; use RUN, COPY, ENV, WORKDIR or USER; %s", s.Type, useDockerfile)
	}
	return ""
}

func (r Recipe) check() error {
	switch {
	case r.Dockerfile != nil && (r.Image != nil || r.Template+r.Start+r.Ready != "" || len(r.Steps) > 0):
		return fmt.Errorf("%w build: with a dockerfile it can have no fromImage, fromTemplate, steps, startCmd or readyCmd", templates.ErrInvalid)
	case r.Dockerfile != nil && r.Dockerfile.problem() != "":
		return fmt.Errorf("%w dockerfile: %s", templates.ErrInvalid, r.Dockerfile.problem())
	case r.Dockerfile != nil:
		return nil
	case r.Image != nil && (strings.Contains(r.Image.Reference, "$") || r.Image.Reference == "scratch" || strings.HasPrefix(r.Image.Reference, "--")):
		return fmt.Errorf("%w build: an SDK's build cannot start from %.200q; %s", templates.ErrInvalid, r.Image.Reference, useDockerfile)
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

// footprint estimates the memory that the recipe takes.
func (r Recipe) footprint() int {
	const perString = 32
	bytes := len(r.Start) + len(r.Ready) + len(r.Template) + r.Dockerfile.footprint()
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
