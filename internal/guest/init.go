package guest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"
)

// What a guest can start once its image is mounted. InitNone is only ever asked for; a Root has the empty string for it.
const (
	InitNone       = "none"
	InitEntrypoint = "entrypoint"
	InitSystemd    = "systemd"
)

// maxFailure bounds a guest's account of why its init has failed.
const maxFailure = 8 << 10

// ErrInit is the failure of an entrypoint or of systemd, which is the image's fault and not the server's.
var ErrInit = errors.New("the image did not start")

// CheckInit checks a user's choice of init. The empty one leaves the choice to the template.
func CheckInit(init string) error {
	switch init {
	case "", InitNone, InitEntrypoint, InitSystemd:
		return nil
	}
	return fmt.Errorf("the init must be %s, %s or %s, not %.40q", InitNone, InitEntrypoint, InitSystemd, init)
}

// WithInit applies a user's choice.
func (r Root) WithInit(init string) Root {
	switch init {
	case "":
	case InitNone:
		r.Init = ""
	default:
		r.Init = init
	}
	return r
}

// WithDockerDefaults gives an image without USER or WORKDIR what a container of it has, in place of E2B's account and its home.
func (r Root) WithDockerDefaults() Root {
	r.User, r.WorkingDir, r.DockerDefaults = cmp.Or(r.User, "root"), cmp.Or(r.WorkingDir, "/"), true
	return r
}

// WithCmd replaces the image's CMD, as the arguments of docker run do.
func (r Root) WithCmd(cmd []string) Root {
	e := *cmp.Or(r.Entrypoint, &Entrypoint{User: r.User, Dir: r.WorkingDir})
	e.Args = slices.Concat(e.Args[:e.Fixed], cmd)
	r.Entrypoint = &e
	return r
}

// Entrypoint is what Docker would start for an image. A recipe's changes of user and folder do not affect it.
type Entrypoint struct {
	// Args is ENTRYPOINT followed by CMD, and Fixed the length of the former.
	Args   []string `json:"args"`
	Fixed  int      `json:"fixed,omitempty"`
	User   string   `json:"user,omitempty"`
	Dir    string   `json:"dir,omitempty"`
	Health *Health  `json:"health,omitempty"`
}

// Words returns the arguments of the command and of its health check, for those who count a record's size.
func (e *Entrypoint) Words() []string {
	if e == nil {
		return nil
	}
	if e.Health == nil {
		return e.Args
	}
	return slices.Concat(e.Args, e.Health.Args)
}

// Health is an image's HEALTHCHECK, with Docker's defaults filled in.
type Health struct {
	Args        []string      `json:"args"`
	Interval    time.Duration `json:"interval"`
	Timeout     time.Duration `json:"timeout"`
	StartPeriod time.Duration `json:"startPeriod,omitempty"`
	Retries     int           `json:"retries"`
}

// Readiness is the answer to CallReady.
type Readiness struct {
	// Failure is empty if the init is ready.
	Failure string `json:"failure,omitempty"`
}

// AwaitReady waits for the init that Mount has started, whose name it takes for its error.
func (c *Client) AwaitReady(ctx context.Context, init string) error {
	var r Readiness
	if err := c.query(ctx, CallReady, struct{}{}, &r); err != nil || r.Failure == "" {
		return err
	}
	// The text ends up on users' terminals.
	plain := strings.Map(func(r rune) rune {
		if r != '\n' && r != '\t' && !unicode.IsPrint(r) {
			return unicode.ReplacementChar
		}
		return r
	}, r.Failure[:min(len(r.Failure), maxFailure)])
	return fmt.Errorf("%w: %s has failed: %s", ErrInit, init, plain)
}
